"""``core_product``: each row times the matrix ``sum_j r_j Z_ijk`` of its relation, on the CPU.

Row i of ``core`` is the flat matrix ``Z_i``. Forward is two calls of ``relation_matmul``. The op exists for
its backward, which never stores the gradient of the relations' matrices.
"""

from typing import Any

import torch
from torch import Tensor

from .. import cpu
from .checks import batch_size, broadcast_ids, check_like, check_tables, dense_rows
from .library import allocate_gradients, define, differentiable, no_second_derivative
from .relation_matmul import rows_gradient


def _check(
    x: Tensor,
    relations: Tensor,
    core: Tensor,
    x_ids: Tensor | None,
    relation_ids: Tensor | None,
    transpose: bool,
) -> tuple[tuple[int, int], torch.dtype]:
    dtype, device = check_tables(x=[x], relations=[relations], core=[core])
    if device.type not in ("cpu", "meta"):
        raise ValueError(f"core_product takes CPU tensors, got some on {device}")
    d, f = core.shape[0], core.shape[1] // relations.shape[1]
    if not d or core.shape[1] % relations.shape[1] or x.shape[1] != (f if transpose else d):
        raise ValueError(
            f"core of shape {tuple(core.shape)} does not fit x of width {x.shape[1]} "
            f"and relations of width {relations.shape[1]}"
        )
    rows = batch_size("x_ids and relation_ids", [x, relations], [x_ids, relation_ids], device)
    return (rows, d if transpose else f), dtype


def _allocate(x: Tensor, relations: Tensor, core: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    shape, dtype = _check(x, relations, core, *args)
    matrices = (relations.shape[0], core.numel() // relations.shape[1])
    return x.new_empty(shape, dtype=dtype), x.new_empty(matrices, dtype=dtype)


def _launch(results: tuple[Tensor, Tensor], x: Tensor, relations: Tensor, core: Tensor, *args: Any) -> None:
    (out, matrices), first = results, x.new_zeros(relations.shape[0], dtype=torch.int64)
    flat = core.contiguous().view(1, -1)
    cpu.relation_matmul(matrices, dense_rows(relations), flat, None, first, core.shape[0], False)
    ids = broadcast_ids([x, matrices], args[:2], out.shape[0])
    cpu.relation_matmul(out, dense_rows(x), matrices, *ids, 1, args[2])


def _allocate_backward(grad: Tensor, x: Tensor, *args: Any) -> list[Tensor]:
    check_like("grad", grad, *_check(x, *args[:-1]), x.device)
    if list(args[-1]) == [0, 0]:
        raise ValueError("relations and core must have gradients of their own, got slots [0, 0]")
    return allocate_gradients(args[:2], args[-1], grad.dtype)


def _launch_backward(grads: list[Tensor], grad: Tensor, *args: Any) -> None:
    *tables, x_ids, relation_ids, transpose, slots = args
    grad, x, relations, core = map(dense_rows, [grad, *tables])
    x_ids, relation_ids = broadcast_ids([x, relations], [x_ids, relation_ids], grad.shape[0])
    sides = (grad, x, None, x_ids) if transpose else (x, grad, x_ids, None)
    cpu.core_gradients(grads, slots, *sides, relations, core, relation_ids)


def _backward(
    args: tuple[Any, ...], saved: tuple[Tensor, ...], grads: tuple[Tensor, ...], slots: list[int]
) -> list[Tensor]:
    x, _, _, x_ids, relation_ids, transpose = args
    parts = [rows_gradient(grads[0], x, saved[0], x_ids, relation_ids, 1, transpose)] if slots[0] >= 0 else []
    if max(slots[1:]) >= 0:
        own = [0 if slots[1] >= 0 else -1, int(slots[1] >= 0) if slots[2] >= 0 else -1]
        parts += core_product_backward(grads[0], *args, own)
    totals: dict[int, Tensor] = {}
    for slot, part in zip([slot for slot in slots if slot >= 0], parts, strict=True):
        totals[slot] = totals[slot] + part if slot in totals else part
    return list(totals.values())


_ARGUMENTS = "Tensor x, Tensor relations, Tensor core, Tensor? x_ids, Tensor? relation_ids, bool transpose"
#: Returns ``x M``, or ``M x`` with ``transpose``; and, for backward, the M of each row of ``relations``.
core_product = define(f"core_product({_ARGUMENTS}) -> (Tensor, Tensor)", _allocate, _launch)
#: Its ``slots`` are those of ``relations`` and ``core``.
core_product_backward = define(
    f"core_product_backward(Tensor grad, {_ARGUMENTS}, int[] slots) -> Tensor[]",
    _allocate_backward,
    _launch_backward,
)
differentiable(core_product, 3, _backward, statistics=True)
differentiable(core_product_backward, 4, no_second_derivative)
