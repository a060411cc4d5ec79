"""``fold``: gather rows and combine them into queries. The program ``"row"`` is a plain gather."""

from typing import Any

import torch
from torch import Tensor

from ..definitions.folds import fold_width
from .checks import batch_size, broadcast_ids, check_like, check_tables, dense_rows
from .library import allocate_gradients, backend, define, differentiable, no_second_derivative

_Ids = list[Tensor | None]


def _check(operands: list[Tensor], ids: _Ids, fold: str) -> tuple[tuple[int, int], torch.dtype]:
    dtype, device = check_tables(operands=operands)
    width = fold_width(fold, [table.shape[1] for table in operands])
    return (batch_size("ids", operands, ids, device), width), dtype


def _allocate(operands: list[Tensor], ids: _Ids, fold: str) -> Tensor:
    shape, dtype = _check(operands, ids, fold)
    return operands[0].new_empty(shape, dtype=dtype)


def _kernel_arguments(queries: int, operands: list[Tensor], ids: _Ids, fold: str) -> tuple[Any, ...]:
    return list(map(dense_rows, operands)), broadcast_ids(operands, ids, queries), fold


def _launch(out: Tensor, *args: Any) -> None:
    backend(out).fold(out, *_kernel_arguments(out.shape[0], *args))


def _allocate_backward(
    grad: Tensor, operands: list[Tensor], ids: _Ids, fold: str, slots: list[int]
) -> list[Tensor]:
    shape, dtype = _check(operands, ids, fold)
    check_like("grad", grad, shape, dtype, operands[0].device)
    return allocate_gradients(operands, slots, dtype)


def _launch_backward(grads: list[Tensor], grad: Tensor, *args: Any) -> None:
    arguments = _kernel_arguments(grad.shape[0], *args[:-1])
    backend(grad).fold_backward(grads, args[-1], dense_rows(grad), *arguments)


_ARGUMENTS = "Tensor[] operands, Tensor?[] ids, str fold"
#: Returns ``(B, width)``: row b is the fold of ``operands[i][ids[i][b]]``, or of row b where ids are None.
fold = define(f"fold({_ARGUMENTS}) -> Tensor", _allocate, _launch)
fold_backward = define(
    f"fold_backward(Tensor grad, {_ARGUMENTS}, int[] slots) -> Tensor[]", _allocate_backward, _launch_backward
)
differentiable(fold, 1, lambda args, _, grads, slots: fold_backward(grads[0], *args, slots))
differentiable(fold_backward, 2, no_second_derivative)
