"""``paired``: each of B queries against its own K candidates. Gather, fold and form are one kernel."""

from typing import Any

import torch
from torch import Tensor

from ..definitions.folds import fold_width
from ..definitions.forms import SCHEMA, Form, check_form
from .checks import batch_size, broadcast_ids, check_ids, check_like, check_tables, dense_rows
from .library import allocate_gradients, backend, define, differentiable, no_second_derivative, optional


def _check(
    operands: list[Tensor],
    candidates: list[Tensor],
    weights: Tensor | None,
    operand_ids: list[Tensor | None],
    candidate_ids: Tensor | None,
    fold: str,
    *form: Any,
) -> tuple[tuple[int, int], torch.dtype]:
    dtype, device = check_tables(operands=operands, candidates=candidates, weights=optional(weights))
    check_form(Form(*form), fold_width(fold, [table.shape[1] for table in operands]), candidates, weights)
    queries = batch_size("operand_ids", operands, operand_ids, device)
    if candidate_ids is None:
        rows = candidates[0].shape[0]
        count = rows // queries if queries else 1
        if count * queries != rows:
            raise ValueError(
                f"candidates must have the same number of rows for {queries} queries, got {rows}"
            )
        return (queries, count), dtype
    check_ids("candidate_ids", candidate_ids, device, ndims=(1, 2))
    if candidate_ids.shape[0] != queries:
        raise ValueError(f"candidate_ids must have {queries} rows, got shape {tuple(candidate_ids.shape)}")
    return (queries, candidate_ids.shape[1] if candidate_ids.ndim == 2 else 1), dtype


def _kernel_arguments(
    queries: int,
    operands: list[Tensor],
    candidates: list[Tensor],
    weights: Tensor | None,
    operand_ids: list[Tensor | None],
    candidate_ids: Tensor | None,
    fold: str,
    *form: Any,
) -> tuple[Any, ...]:
    return (
        list(map(dense_rows, operands)),
        list(map(dense_rows, candidates)),
        None if weights is None else dense_rows(weights),
        broadcast_ids(operands, operand_ids, queries),
        candidate_ids,
        fold,
        *form,
    )


def _allocate(*args: Any) -> Tensor:
    shape, dtype = _check(*args)
    return args[0][0].new_empty(shape, dtype=dtype)


def _launch(out: Tensor, *args: Any) -> None:
    backend(out).paired(out, *_kernel_arguments(out.shape[0], *args))


def _allocate_backward(grad: Tensor, *args: Any) -> list[Tensor]:
    shape, dtype = _check(*args[:-1])
    operands, candidates, weights = args[:3]
    check_like("grad", grad, shape, dtype, operands[0].device)
    return allocate_gradients(operands + candidates + optional(weights), args[-1], dtype)


def _launch_backward(grads: list[Tensor], grad: Tensor, *args: Any) -> None:
    arguments = _kernel_arguments(grad.shape[0], *args[:-1])
    backend(grad).paired_backward(grads, args[-1], grad.contiguous(), *arguments)


_ARGUMENTS = (
    "Tensor[] operands, Tensor[] candidates, Tensor? weights, Tensor?[] operand_ids, "
    f"Tensor? candidate_ids, str fold, {SCHEMA}"
)
#: Returns ``(B, K)``. The operands fold into B queries; a candidate is one row of each of ``candidates``,
#: concatenated. ``candidate_ids`` is ``(B, K)`` or ``(B,)``; without it the tables hold B K rows in order.
paired = define(f"paired({_ARGUMENTS}) -> Tensor", _allocate, _launch)
paired_backward = define(
    f"paired_backward(Tensor grad, {_ARGUMENTS}, int[] slots) -> Tensor[]",
    _allocate_backward,
    _launch_backward,
)
differentiable(paired, 3, lambda args, _, grads, slots: paired_backward(grads[0], *args, slots))
differentiable(paired_backward, 4, no_second_derivative)
