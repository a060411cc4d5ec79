"""``relation_matmul``: each row times its relation's matrices, which are never gathered.

A row of ``matrices`` is ``slices`` flat matrices of shape ``(d, e)``. A row of width d gives the ``slices e``
products ``x M_k``. With ``transpose`` the op is the adjoint: a row of width ``slices e`` gives the d values
``sum_k M_k x_k``. ``relation_outer`` is the gradient of the matrices.
"""

from typing import Any

from torch import Tensor

from .checks import batch_size, broadcast_ids, check_tables, dense_rows
from .fold import fold_backward
from .library import backend, define, differentiable, no_second_derivative


def _allocate(
    x: Tensor,
    matrices: Tensor,
    x_ids: Tensor | None,
    relation_ids: Tensor | None,
    slices: int,
    transpose: bool,
) -> Tensor:
    dtype, device = check_tables(x=[x], matrices=[matrices])
    width, size = x.shape[1], matrices.shape[1]
    if slices < 1 or size % width or (width if transpose else size // width) % slices:
        raise ValueError(f"matrices of width {size} are not {slices} matrices for rows x of width {width}")
    rows = batch_size("x_ids and relation_ids", [x, matrices], [x_ids, relation_ids], device)
    return x.new_empty((rows, size // width), dtype=dtype)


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


def _backward(args: tuple[Any, ...], _: Any, grads: tuple[Tensor, ...], slots: list[int]) -> list[Tensor]:
    x, matrices, x_ids, relation_ids, slices, transpose = args
    (grad,), results = grads, []
    if slots[0] >= 0:
        results.append(rows_gradient(grad, *args))
    if slots[1] >= 0:
        factors = (grad, x, None, x_ids) if transpose else (x, grad, x_ids, None)
        results.append(relation_outer(*factors, relation_ids, matrices.shape[0], slices))
    return [results[0] + results[1]] if slots == [0, 0] else results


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
differentiable(relation_matmul, 2, _backward)
differentiable(relation_outer, 2, no_second_derivative)
