"""``paired``: each of B queries against its own K candidates. Gather, fold and form are one kernel."""

from typing import Any

import torch
from torch import Tensor

from ..definitions.arguments import Pairs
from ..definitions.folds import fold_width
from ..definitions.forms import SCHEMA, check_form
from .checks import (
    batch_size,
    broadcast_ids,
    check_ids,
    check_like,
    check_relation_ids,
    check_tables,
    dense_rows,
)
from .fold import Fold
from .library import allocate_gradients, backend, define, differentiable, no_second_derivative, optional


def _check(x: Pairs) -> tuple[tuple[int, int], torch.dtype]:
    dtype, device = check_tables(operands=x.operands, candidates=x.candidates, weights=optional(x.weights))
    check_form(
        x.form, fold_width(x.program, [table.shape[1] for table in x.operands]), x.candidates, x.weights
    )
    queries, ids = batch_size("operand_ids", x.operands, x.operand_ids, device), x.candidate_ids
    check_relation_ids(x.form, x.relation_ids, queries, device)
    if ids is None:
        rows = x.candidates[0].shape[0]
        count = rows // queries if queries else 1
        if count * queries != rows:
            raise ValueError(
                f"candidates must have the same number of rows for {queries} queries, got {rows}"
            )
        return (queries, count), dtype
    check_ids("candidate_ids", ids, device, ndims=(1, 2))
    if ids.shape[0] != queries:
        raise ValueError(f"candidate_ids must have {queries} rows, got shape {tuple(ids.shape)}")
    return (queries, ids.shape[1] if ids.ndim == 2 else 1), dtype


def _for_kernels(x: Pairs, queries: int) -> Pairs:
    return x._replace(
        operands=list(map(dense_rows, x.operands)),
        candidates=list(map(dense_rows, x.candidates)),
        weights=None if x.weights is None else dense_rows(x.weights),
        operand_ids=broadcast_ids(x.operands, x.operand_ids, queries),
    )


def _allocate(*args: Any) -> Tensor:
    x = Pairs.of(args)
    shape, dtype = _check(x)
    return x.operands[0].new_empty(shape, dtype=dtype)


def _launch(out: Tensor, *args: Any) -> None:
    backend(out).paired(out, _for_kernels(Pairs.of(args), out.shape[0]))


def _allocate_backward(grad: Tensor, *args: Any) -> list[Tensor]:
    x, slots = Pairs.of(args), args[-2]
    shape, dtype = _check(x)
    check_like("grad", grad, shape, dtype, x.operands[0].device)
    return allocate_gradients(x.operands + x.candidates + optional(x.weights), slots, dtype)


def _launch_backward(grads: list[Tensor], grad: Tensor, *args: Any) -> None:
    x, slots = Pairs.of(args), args[-2]
    backend(grad).paired_backward(grads, slots, grad.contiguous(), _for_kernels(x, grad.shape[0]))


def _lowered(operands: Any, candidates: Any, weights: Any, ids: Any, own: Any, fold: str, *form: Any) -> Any:
    x = Fold(operands, ids, fold)
    if not x.lacks_steps():
        return None
    x = x.lowered()
    return paired(x.operands, candidates, weights, x.ids, own, x.program, *form)


_ARGUMENTS = (
    "Tensor[] operands, Tensor[] candidates, Tensor? weights, Tensor?[] operand_ids, "
    f"Tensor? candidate_ids, str fold, {SCHEMA}"
)
#: Returns the ``(B, K)`` scores of ``Pairs``.
paired = define(f"paired({_ARGUMENTS}, Tensor? relation_ids=None) -> Tensor", _allocate, _launch, _lowered)
paired_backward = define(
    f"paired_backward(Tensor grad, {_ARGUMENTS}, int[] slots, Tensor? relation_ids=None) -> Tensor[]",
    _allocate_backward,
    _launch_backward,
)
differentiable(
    paired, 3, lambda args, _, grads, slots: paired_backward(grads[0], *args[:-1], slots, args[-1])
)
differentiable(paired_backward, 4, no_second_derivative)
