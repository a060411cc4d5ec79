"""The shared custom ops, ``torch.ops.kge_kernels.*``: schemas, checks, fake tensors and autograd."""

from ..definitions.forms import Form
from .conve import conve_layers
from .core import core_matrices, core_product
from .fold import fold, gather
from .layers import dropout, dropped_product, linear
from .library import traits
from .losses import sweep_loss, sweep_loss_sum
from .paired import paired
from .propagate import convolve_graph, propagate
from .relation_matmul import relation_matmul, relation_products
from .spectrum import spectrum
from .sweep import sweep, sweep_rank, sweep_topk

__all__ = [
    "Form",
    "conve_layers",
    "convolve_graph",
    "core_matrices",
    "core_product",
    "dropout",
    "dropped_product",
    "fold",
    "gather",
    "linear",
    "paired",
    "propagate",
    "relation_matmul",
    "relation_products",
    "spectrum",
    "sweep",
    "sweep_loss",
    "sweep_loss_sum",
    "sweep_rank",
    "sweep_topk",
    "traits",
]
