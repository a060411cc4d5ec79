"""``relation_matmul``: each row times its relation's matrices, which are never gathered.

A row of ``matrices`` is ``slices`` flat matrices of shape ``(d, e)``. A row of width d gives the ``slices e``
products ``x M_k``. With ``transpose`` the op is the adjoint: a row of width ``slices e`` gives the d values
``sum_k M_k x_k``. ``relation_outer`` is the gradient of the matrices.

``relation_products`` multiplies the same rows by several tables of matrices. A back end that has it groups
the rows once, and fills their gradient once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .calls import Result
from .checks import batch_size, broadcast_ids, check_like, check_tables, dense_rows
from .fold import fold_backward
from .library import allocate_gradients, backend, define, differentiable, no_second_derivative, traits


class _Product(NamedTuple):
    x: Tensor
    matrices: Tensor
    x_ids: Tensor | None
    relation_ids: Tensor | None
    slices: int
    transpose: bool

    def check(self) -> Result:
        x, matrices, x_ids, relation_ids, slices, transpose = self
        dtype, device = check_tables(x=[x], matrices=[matrices])
        width, size = x.shape[1], matrices.shape[1]
        if slices < 1 or size % width or (width if transpose else size // width) % slices:
            raise ValueError(
                f"matrices of width {size} are not {slices} matrices for rows x of width {width}"
            )
        rows = batch_size("x_ids and relation_ids", [x, matrices], [x_ids, relation_ids], device)
        return (rows, size // width), dtype

    def allocate(self) -> Tensor:
        shape, dtype = self.check()
        return self.x.new_empty(shape, dtype=dtype)

    def for_kernel(self, result: Tensor) -> tuple[Any, ...]:
        ids = broadcast_ids([self.x, self.matrices], [self.x_ids, self.relation_ids], result.shape[0])
        return dense_rows(self.x), dense_rows(self.matrices), *ids, self.slices, self.transpose

    def gradient_of_x(self, grad: Tensor) -> Tensor:
        rows = relation_matmul(grad, self.matrices, None, self.relation_ids, self.slices, not self.transpose)
        if self.x_ids is not None:
            (rows,) = fold_backward(rows, [self.x], [self.x_ids.expand(rows.shape[0])], "row", [0])
        return rows.sum_to_size(self.x.shape)

    def gradient_of_matrices(self, grad: Tensor) -> Tensor:
        factors = (grad, self.x, None, self.x_ids) if self.transpose else (self.x, grad, self.x_ids, None)
        return relation_outer(*factors, self.relation_ids, self.matrices.shape[0], self.slices)


def _products(x: Tensor, matrices: list[Tensor], *rest: Any) -> list[_Product]:
    """The products that the arguments of ``relation_products`` ask for."""
    x_ids, relation_ids, slices, transposes = rest
    shapes = [tuple(table.shape) for table in matrices]
    if not len(matrices) == len(slices) == len(transposes) > 0 or any(
        [n != shapes[0][0] for n, *_ in shapes]
    ):
        raise ValueError(
            "matrices must be tables with equally many rows, each with its slices and transposes, "
            f"got shapes {shapes}, {slices} and {transposes}"
        )
    each = zip(matrices, slices, transposes, strict=True)
    return [_Product(x, table, x_ids, relation_ids, count, transpose) for table, count, transpose in each]


def _for_kernel(products: list[_Product], result: Tensor) -> tuple[Any, ...]:
    x, _, x_ids, relation_ids, _, _ = products[0].for_kernel(result)
    matrices, slices = [dense_rows(one.matrices) for one in products], [one.slices for one in products]
    return x, matrices, x_ids, relation_ids, slices, [one.transpose for one in products]


def _one_by_one(x: Tensor, *rest: Any) -> list[Tensor] | None:
    lacking = "relation_products" in traits(x).lacks
    return [relation_matmul(*one) for one in _products(x, *rest)] if lacking else None


def _allocate_backward(grads: list[Tensor], x: Tensor, matrices: list[Tensor], *rest: Any) -> list[Tensor]:
    *arguments, slots = rest
    for grad, one in zip(grads, _products(x, matrices, *arguments), strict=True):
        check_like("grads", grad, *one.check(), x.device)
    return allocate_gradients([x, *matrices], slots, grads[0].dtype)


def _launch_backward(results: list[Tensor], grads: list[Tensor], *rest: Any) -> None:
    *arguments, slots = rest
    grads, products = list(map(dense_rows, grads)), _for_kernel(_products(*arguments), grads[0])
    backend(grads[0]).relation_products_backward(results, slots, grads, *products)


def _backward_one_by_one(grads: list[Tensor], *rest: Any) -> list[Tensor] | None:
    if "relation_products" not in traits(grads[0]).lacks:
        return None
    (*arguments, (of_x, *of_matrices)), totals = rest, dict[int, Tensor]()
    for grad, own, one in zip(grads, of_matrices, _products(*arguments), strict=True):
        for slot, gradient in ((of_x, one.gradient_of_x), (own, one.gradient_of_matrices)):
            if slot >= 0:
                totals[slot] = totals[slot].add_(gradient(grad)) if slot in totals else gradient(grad)
    return [totals[slot] for slot in range(len(totals))]


def _backward(args: Sequence[Any], _: Any, grads: Sequence[Tensor], slots: list[int]) -> list[Tensor]:
    x, matrices, x_ids, relation_ids, slices, transpose = args
    arguments = list(grads), x, [matrices], x_ids, relation_ids, [slices], [transpose], slots
    return _backward_one_by_one(*arguments) or relation_products_backward(*arguments)


def _allocate_outer(x: Tensor, y: Tensor, *rest: Any) -> Tensor:
    (*ids, relations, slices), (dtype, device) = rest, check_tables(x=[x], y=[y])
    if slices < 1 or y.shape[1] % slices or relations < 0:
        raise ValueError(f"y of width {y.shape[1]} does not fit {slices} slices of {relations} relations")
    out = x.new_empty((relations, x.shape[1] * y.shape[1]), dtype=dtype)
    batch_size("x_ids, y_ids and relation_ids", [x, y, out], ids, device)
    return out


def _launch_outer(out: Tensor, x: Tensor, y: Tensor, *rest: Any) -> None:
    *ids, _, slices = rest
    ids = broadcast_ids([x, y, out], ids, batch_size("ids", [x, y, out], ids, out.device))
    backend(out).relation_outer(out, dense_rows(x), dense_rows(y), *ids, slices)


_IDS = "Tensor? x_ids, Tensor? relation_ids"
relation_matmul = define(
    f"relation_matmul(Tensor x, Tensor matrices, {_IDS}, SymInt slices, bool transpose) -> Tensor",
    lambda *args: _Product(*args).allocate(),
    lambda out, *args: backend(out).relation_matmul(out, *_Product(*args).for_kernel(out)),
)
#: Returns ``(relations, slices d e)``: for each relation and slice k, the sum of its rows' ``x y_k^T``.
relation_outer = define(
    "relation_outer(Tensor x, Tensor y, Tensor? x_ids, Tensor? y_ids, Tensor? relation_ids, "
    "SymInt relations, SymInt slices) -> Tensor",
    _allocate_outer,
    _launch_outer,
)
_PRODUCTS = f"Tensor x, Tensor[] matrices, {_IDS}, SymInt[] slices, bool[] transposes"
relation_products = define(
    f"relation_products({_PRODUCTS}) -> Tensor[]",
    lambda *args: [one.allocate() for one in _products(*args)],
    lambda outs, *args: backend(outs[0]).relation_products(outs, *_for_kernel(_products(*args), outs[0])),
    _one_by_one,
)
relation_products_backward = define(
    f"relation_products_backward(Tensor[] grads, {_PRODUCTS}, int[] slots) -> Tensor[]",
    _allocate_backward,
    _launch_backward,
    _backward_one_by_one,
)
differentiable(relation_matmul, 2, _backward)
differentiable(
    relation_products, 2, lambda args, _, grads, slots: relation_products_backward(grads, *args, slots)
)
differentiable(relation_products_backward, 3, no_second_derivative)
differentiable(relation_outer, 2, no_second_derivative)
