"""Rows times the matrices ``sum_j r_j core_ijk`` that a core tensor makes of their relations."""

from typing import Any

import torch
from torch import Tensor

from .checks import broadcast_ids, dense_rows, widen
from .fold import gather
from .layers import no_autocast
from .library import allocate_gradients, as_now, backend, final, traits
from .relation_matmul import relation_matmul
from .tracing import has_values


def core_matrices(relations: Tensor, ids: Tensor | None, core: Tensor) -> Tensor:
    """The flat matrix of each row of ``relations[ids]``."""
    if not traits(core).prefers_torch:
        return relation_matmul(relations, core.reshape(1, -1), ids, None, core.shape[0], False)
    # Backward sums over a whole matrix for a few rows, which cuBLAS spreads over the card.
    with no_autocast(core):
        return (widen(gather(relations, ids)) @ widen(core)).transpose(0, 1).flatten(1)


def core_product(
    x: Tensor, relations: Tensor, core: Tensor, x_ids: Tensor | None, ids: Tensor | None, transpose: bool
) -> Tensor:
    """``x[x_ids] M[ids]``, or ``M x`` with ``transpose``, for the matrices M of ``relations``."""
    trains = torch.is_grad_enabled() and core.requires_grad
    if not (trains and has_values(core)) or "core_gradients" in traits(core).lacks:
        return relation_matmul(x, core_matrices(relations, None, core), x_ids, ids, 1, transpose)
    matrices = core_matrices(relations.detach(), None, core.detach())
    product = relation_matmul(x, matrices, x_ids, ids, 1, transpose)
    return _CoreGradients.apply(product, x, relations, core.flatten(1), x_ids, ids, transpose)


class _CoreGradients(torch.autograd.Function):
    """Passes a product on, and gives the relations and the core their gradients without storing M's."""

    @staticmethod
    def forward(ctx: Any, product: Tensor, *inputs: Any) -> Tensor:
        *tensors, ctx.transpose = inputs
        ctx.save_for_backward(*[None if x is None else as_now(x) for x in tensors], *tensors[:3])
        return product.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, relations, core, x_ids, ids, *sources = ctx.saved_tensors
        rows, x, relations, core = map(dense_rows, (grad, x, relations, core))
        x_ids, ids = broadcast_ids([x, relations], [x_ids, ids], len(rows))
        grads = allocate_gradients([relations, core], [0, 1], grad.dtype)
        sides = (rows, x, None, x_ids) if ctx.transpose else (x, rows, x_ids, None)
        backend(grad).core_gradients(grads, [0, 1], *sides, relations, core, ids)
        return grad, None, *final(grads, [grad, *sources]), None, None, None
