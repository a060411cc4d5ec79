"""Distances to a candidate that the query's relation projects: TransH and TransD.

The projection needs sums over the row before the norm can start, so these take several passes over a tile's
columns; they never hold a projected row.
"""

import triton
import triton.language as tl

from .. import norms, steps
from ..formula import Columns, Formula, Pairs, total
from .distance import difference_gradient, negative_size


@triton.jit
def _height(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return x.e[0], x.q[1]


@triton.jit
def _hyperplane_difference(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return (x.q[0] - steps.hyperplane(x.e[0], x.q[1], known[0]),)


@triton.jit
def _measure_hyperplane(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    height = total(pairs, (), _height, F)
    return height, norms.norm(pairs, (height,), F)


@triton.jit
def _grad_height(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return -difference_gradient(x, known, known[2], known[1], F)[0] * x.q[1]


@triton.jit
def _hyperplane_coefficients(pairs: Pairs, known: tl.tuple, grad: tl.tensor, F: tl.constexpr) -> tl.tuple:
    height, size = known
    slope = -grad * norms.slope(pairs, (height,), size, F)
    return height, size, slope, total(pairs, (height, size, slope), _grad_height, F)


@triton.jit
def _hyperplane_gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    height, size, slope, grad_height = coefficients
    grad = difference_gradient(x, coefficients, slope, size, F)[0]
    e_grad, w_grad = steps.derive_hyperplane(x.e[0], x.q[1], height, -grad, grad_height)
    return (grad, w_grad), (e_grad,)


HYPERPLANE = Formula(
    negative_size,
    _hyperplane_gradient,
    _measure_hyperplane,
    _hyperplane_coefficients,
    planes=4,
    parts=(2, 1),
    work="heavy",
    difference=_hyperplane_difference,
)


@triton.jit
def _weight(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return x.e[0] * x.e[1]


@triton.jit
def _projection(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return steps.dynamic(x.e[0], x.q[1], known[0], x.at < F.q_width)


@triton.jit
def _projection_square(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    projection = _projection(x, known, F)
    return projection * projection


@triton.jit
def _dynamic_difference(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return (x.q[0] - known[1] * _projection(x, known, F),)


@triton.jit
def _measure_dynamic(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    weight = total(pairs, (), _weight, F)
    length = tl.sqrt(total(pairs, (weight,), _projection_square, F))
    factor = steps.clamp_factor(length, 1.0)
    return weight, factor, length, norms.norm(pairs, (weight, factor), F)


@triton.jit
def _grad_factor(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return -difference_gradient(x, known, known[3], known[2], F)[0] * _projection(x, known, F)


@triton.jit
def _dynamic_grads(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    """The gradients of the difference, and of the projection before its clamp."""
    grad = difference_gradient(x, known, known[3], known[2], F)[0]
    return grad, known[4] * _projection(x, known, F) - known[1] * grad


@triton.jit
def _grad_weight(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return _dynamic_grads(x, known, F)[1] * x.q[1]


@triton.jit
def _dynamic_coefficients(pairs: Pairs, known: tl.tuple, grad: tl.tensor, F: tl.constexpr) -> tl.tuple:
    weight, factor, length, size = known
    slope = -grad * norms.slope(pairs, (weight, factor), size, F)
    grad_factor = total(pairs, (weight, factor, size, slope), _grad_factor, F)
    on_length = tl.where(length < 1, 0.0, -grad_factor * factor * factor * factor)
    coefficients = weight, factor, size, slope, on_length
    return weight, factor, size, slope, on_length, total(pairs, coefficients, _grad_weight, F)


@triton.jit
def _dynamic_gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    grad, projection_grad = _dynamic_grads(x, coefficients, F)
    grads = steps.derive_dynamic(x.e[0], x.e[1], coefficients[0], projection_grad, coefficients[5])
    return (grad, grads[2]), (grads[0], grads[1])


DYNAMIC = Formula(
    negative_size,
    _dynamic_gradient,
    _measure_dynamic,
    _dynamic_coefficients,
    planes=6,
    parts=(2, 2),
    work="heavy",
    difference=_dynamic_difference,
)
