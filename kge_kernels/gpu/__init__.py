"""The Triton back end. Each function fills results that its op has allocated, from checked arguments."""

from .fold import fold, fold_backward
from .launch import why_unsupported
from .losses import sweep_loss, sweep_loss_backward, sweep_loss_gradients
from .paired import paired, paired_backward
from .propagate import propagate, propagate_backward
from .reductions import sweep, sweep_rank
from .relation_matmul import relation_matmul, relation_outer, relation_products, relation_products_backward
from .sampled_loss import sampled_loss
from .sweep_gradients import sweep_backward
from .topk import sweep_topk
from .updates import constrain_rows, update_rows

__all__ = [
    "constrain_rows",
    "fold",
    "fold_backward",
    "paired",
    "paired_backward",
    "propagate",
    "propagate_backward",
    "relation_matmul",
    "relation_outer",
    "relation_products",
    "relation_products_backward",
    "sampled_loss",
    "sweep",
    "sweep_backward",
    "sweep_loss",
    "sweep_loss_backward",
    "sweep_loss_gradients",
    "sweep_rank",
    "sweep_topk",
    "update_rows",
    "why_unsupported",
]
