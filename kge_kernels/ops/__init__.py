"""The shared custom ops, ``torch.ops.kge_kernels.*``: schemas, checks, fake tensors and autograd."""

from ..definitions.forms import Form
from .conve import conve_layers
from .core_product import core_product
from .distinct import distinct
from .fold import fold
from .library import traits
from .losses import sweep_loss, sweep_loss_sum
from .paired import paired
from .propagate import convolve_graph, propagate
from .relation_matmul import relation_matmul
from .spectrum import spectrum
from .sweep import sweep, sweep_rank, sweep_topk

__all__ = [
    "Form",
    "conve_layers",
    "convolve_graph",
    "core_product",
    "distinct",
    "fold",
    "paired",
    "propagate",
    "relation_matmul",
    "spectrum",
    "sweep",
    "sweep_loss",
    "sweep_loss_sum",
    "sweep_rank",
    "sweep_topk",
    "traits",
]
