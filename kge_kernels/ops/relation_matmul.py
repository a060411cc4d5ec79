"""``relation_matmul``: each row times its relation's matrices, which are never gathered.

A row of ``matrices`` is ``slices`` flat matrices of shape ``(d, e)``. A row of width d gives the ``slices e``
products ``x M_k``. With ``transpose`` the op is the adjoint: a row of width ``slices e`` gives the d values
``sum_k M_k x_k``. ``relation_outer`` is the gradient of the matrices.

``relation_products`` multiplies the same rows by several tables of matrices. A back end that has it groups
the rows once, and fills their gradient once.
"""

from typing import Any

import torch
from torch import Tensor

from .checks import batch_size, broadcast_ids, check_like, check_tables, dense_rows
from .fold import fold_backward
from .library import allocate_gradients, backend, define, differentiable, no_second_derivative, traits


def _products_like(
    x: Tensor,
    matrices: Tensor,
    x_ids: Tensor | None,
    relation_ids: Tensor | None,
    slices: int,
    transpose: bool,
) -> tuple[tuple[int, int], torch.dtype, torch.device]:
    dtype, device = check_tables(x=[x], matrices=[matrices])
    width, size = x.shape[1], matrices.shape[1]
    if slices < 1 or size % width or (width if transpose else size // width) % slices:
        raise ValueError(f"matrices of width {size} are not {slices} matrices for rows x of width {width}")
    rows = batch_size("x_ids and relation_ids", [x, matrices], [x_ids, relation_ids], device)
    return (rows, size // width), dtype, device


def _allocate(*args: Any) -> Tensor:
    shape, dtype, _ = _products_like(*args)
    return args[0].new_empty(shape, dtype=dtype)


def _launch(
    out: Tensor, x: Tensor, matrices: Tensor, x_ids: Tensor | None, relation_ids: Tensor | None, *scalars: Any
) -> None:
    ids = broadcast_ids([x, matrices], [x_ids, relation_ids], out.shape[0])
    backend(out).relation_matmul(out, dense_rows(x), dense_rows(matrices), *ids, *scalars)


def _allocate_outer(
    x: Tensor,
    y: Tensor,
    x_ids: Tensor | None,
    y_ids: Tensor | None,
    relation_ids: Tensor | None,
    relations: int,
    slices: int,
) -> Tensor:
    dtype, device = check_tables(x=[x], y=[y])
    if slices < 1 or y.shape[1] % slices or relations < 0:
        raise ValueError(f"y of width {y.shape[1]} does not fit {slices} slices of {relations} relations")
    out = x.new_empty((relations, x.shape[1] * y.shape[1]), dtype=dtype)
    batch_size("x_ids, y_ids and relation_ids", [x, y, out], [x_ids, y_ids, relation_ids], device)
    return out


def _launch_outer(out: Tensor, x: Tensor, y: Tensor, *args: Any) -> None:
    tables, ids, slices = [x, y, out], args[:3], args[-1]
    rows = batch_size("ids", tables, ids, out.device)
    backend(out).relation_outer(out, dense_rows(x), dense_rows(y), *broadcast_ids(tables, ids, rows), slices)


def rows_gradient(grad: Tensor, *args: Any) -> Tensor:
    """The gradient of ``x``, given the arguments of ``relation_matmul``."""
    x, matrices, x_ids, relation_ids, slices, transpose = args
    rows = relation_matmul(grad, matrices, None, relation_ids, slices, not transpose)
    if x_ids is not None:
        (rows,) = fold_backward(rows, [x], [x_ids.expand(rows.shape[0])], "row", [0])
    return rows.sum_to_size(x.shape)


def _each(x: Tensor, matrices: list[Tensor], *args: Any) -> list[tuple[Any, ...]]:
    """The arguments of ``relation_matmul`` for each of the products."""
    x_ids, relation_ids, slices, transposes = args
    if not len(matrices) == len(slices) == len(transposes) > 0 or any(
        table.shape[0] != matrices[0].shape[0] for table in matrices
    ):
        raise ValueError(
            "matrices must be tables with equally many rows, each with its slices and transposes, "
            f"got shapes {[tuple(table.shape) for table in matrices]}, {slices} and {transposes}"
        )
    return [
        (x, table, x_ids, relation_ids, *own)
        for table, *own in zip(matrices, slices, transposes, strict=True)
    ]


def _portable_products(*args: Any) -> list[Tensor] | None:
    if "relation_products" not in traits(args[0]).lacks:
        return None
    return [relation_matmul(*own) for own in _each(*args)]


def _for_kernels(count: int, x: Tensor, matrices: list[Tensor], *args: Any) -> tuple[Any, ...]:
    ids = broadcast_ids([x, matrices[0]], args[:2], count)
    return dense_rows(x), list(map(dense_rows, matrices)), *ids, *args[2:]


def _allocate_backward(grads: list[Tensor], *args: Any) -> list[Tensor]:
    for grad, own in zip(grads, _each(*args[:-1]), strict=True):
        check_like("grads", grad, *_products_like(*own))
    return allocate_gradients([args[0], *args[1]], args[-1], grads[0].dtype)


def _launch_backward(results: list[Tensor], grads: list[Tensor], *args: Any) -> None:
    arguments = _for_kernels(grads[0].shape[0], *args[:-1])
    backend(grads[0]).relation_products_backward(results, args[-1], list(map(dense_rows, grads)), *arguments)


def _portable_backward(grads: list[Tensor], *args: Any) -> list[Tensor] | None:
    if "relation_products" not in traits(args[0]).lacks:
        return None
    slots, totals = args[-1], dict[int, Tensor]()

    def add(slot: int, share: Tensor) -> None:
        totals[slot] = totals[slot].add_(share) if slot in totals else share

    for grad, slot, own in zip(grads, slots[1:], _each(*args[:-1]), strict=True):
        x, matrices, x_ids, relation_ids, slices, transpose = own
        if slots[0] >= 0:
            add(slots[0], rows_gradient(grad, *own))
        if slot >= 0:
            factors = (grad, x, None, x_ids) if transpose else (x, grad, x_ids, None)
            add(slot, relation_outer(*factors, relation_ids, matrices.shape[0], slices))
    return [totals[slot] for slot in range(len(totals))]


def _backward(args: tuple[Any, ...], _: Any, grads: tuple[Tensor, ...], slots: list[int]) -> list[Tensor]:
    x, matrices, x_ids, relation_ids, slices, transpose = args
    arguments = list(grads), x, [matrices], x_ids, relation_ids, [slices], [transpose], slots
    return _portable_backward(*arguments) or relation_products_backward(*arguments)


relation_matmul = define(
    "relation_matmul(Tensor x, Tensor matrices, Tensor? x_ids, Tensor? relation_ids, SymInt slices, "
    "bool transpose) -> Tensor",
    _allocate,
    _launch,
)
#: Returns ``(relations, slices d e)``: for each relation and slice k, the sum of its rows' ``x y_k^T``.
relation_outer = define(
    "relation_outer(Tensor x, Tensor y, Tensor? x_ids, Tensor? y_ids, Tensor? relation_ids, "
    "SymInt relations, SymInt slices) -> Tensor",
    _allocate_outer,
    _launch_outer,
)
_PRODUCTS = (
    "Tensor x, Tensor[] matrices, Tensor? x_ids, Tensor? relation_ids, SymInt[] slices, bool[] transposes"
)
relation_products = define(
    f"relation_products({_PRODUCTS}) -> Tensor[]",
    lambda *args: [_allocate(*own) for own in _each(*args)],
    lambda outs, *args: backend(outs[0]).relation_products(outs, *_for_kernels(outs[0].shape[0], *args)),
    _portable_products,
)
relation_products_backward = define(
    f"relation_products_backward(Tensor[] grads, {_PRODUCTS}, int[] slots) -> Tensor[]",
    _allocate_backward,
    _launch_backward,
    _portable_backward,
)
differentiable(relation_matmul, 2, _backward)
differentiable(
    relation_products, 2, lambda args, _, grads, slots: relation_products_backward(grads, *args, slots)
)
differentiable(relation_products_backward, 3, no_second_derivative)
differentiable(relation_outer, 2, no_second_derivative)
