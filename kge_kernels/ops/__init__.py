"""The shared custom ops, ``torch.ops.kge_kernels.*``: schemas, checks, fake tensors and autograd."""

from . import cpu
from .fold import fold
from .forms import Form
from .losses import sweep_loss, sweep_loss_sum
from .paired import paired
from .propagate import convolve_graph, propagate
from .relation_matmul import relation_matmul
from .sweep import sweep, sweep_rank, sweep_topk

__all__ = [
    "Form",
    "convolve_graph",
    "cpu",
    "fold",
    "paired",
    "propagate",
    "relation_matmul",
    "sweep",
    "sweep_loss",
    "sweep_loss_sum",
    "sweep_rank",
    "sweep_topk",
]
