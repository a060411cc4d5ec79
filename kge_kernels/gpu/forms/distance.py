"""``-norm_p(q - s e)``, over reals or complex moduli, with or without the scale s."""

from typing import Any

import triton
import triton.language as tl

from .. import norms
from ..formula import Columns, Formula, Pairs
from ..rows import select
from ..steps import complex_product
from .dot import accumulate, factors


@triton.jit
def _measure(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    return (norms.norm(pairs, (), F),)


@triton.jit
def negative_size(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    """Every distance has its norm last in ``known``."""
    return -known[len(known) - 1]


@triton.jit
def _coefficients(pairs: Pairs, known: tl.tuple, grad: tl.tensor, F: tl.constexpr) -> tl.tuple:
    return -grad * norms.slope(pairs, (), known[0], F), known[0]


@triton.jit
def difference_gradient(
    x: Columns, known: tl.tuple, slope: tl.tensor, size: tl.tensor, F: tl.constexpr
) -> tl.tuple:
    return [slope * component for component in norms.direction(F.formula.difference(x, known, F), size, F)]


@triton.jit
def _difference(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    difference: tl.tuple = ()
    for i in tl.static_range(len(x.e)):
        difference += (x.q[i] - x.e[i],)
    return difference


@triton.jit
def _gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    grad = difference_gradient(x, (), coefficients[0], coefficients[1], F)
    return grad, [-component for component in grad]


@triton.jit
def _scaled_difference(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return (tl.fma(-x.q[1], x.e[0], x.q[0]),)


@triton.jit
def _scaled_gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    grad = difference_gradient(x, (), coefficients[0], coefficients[1], F)[0]
    return (grad, -grad * x.e[0]), (-grad * x.q[1],)


@triton.jit
def _scaled_complex_difference(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    real, imaginary = complex_product((x.q[2], x.q[3]), x.e)
    return x.q[0] - real, x.q[1] - imaginary


@triton.jit
def _scaled_complex_gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    grad = difference_gradient(x, (), coefficients[0], coefficients[1], F)
    # Each factor gets the gradient times minus the other's conjugate.
    s_grad = complex_product(grad, (-x.e[0], x.e[1]))
    return (grad[0], grad[1], s_grad[0], s_grad[1]), complex_product(grad, (-x.q[2], x.q[3]))


def norm_of(difference: Any, gradient: Any, parts: int = 1, lanes: int = 1, work: str = "light") -> Formula:
    return Formula(
        negative_size,
        gradient,
        _measure,
        _coefficients,
        planes=2,
        parts=(parts, 1),
        lanes=lanes,
        work=work,
        difference=difference,
    )


PLAIN = norm_of(_difference, _gradient)
SCALED = norm_of(_scaled_difference, _scaled_gradient, parts=2)
COMPLEX = norm_of(_difference, _gradient, lanes=2)
SCALED_COMPLEX = norm_of(_scaled_complex_difference, _scaled_complex_gradient, parts=2, lanes=2, work="heavy")


@triton.jit
def _is_far(sums: tl.tensor, squares: tl.tensor) -> tl.tensor:
    """Whether the expanded square loses at most two bits. Overflow and NaN count as near."""
    return sums > 0.25 * squares


@triton.jit
def _measure_expanded(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    """``|q|^2``, ``|e|^2`` and the L2 norm: from those and ``<q, e>``, but directly for near pairs."""
    PRECISION: tl.constexpr = F.precision
    DIRECT: tl.constexpr = F.direct
    products = tl.full((F.tile.rows, F.tile.others), 0, F.dtype)
    q_squares, e_squares = tl.full((F.tile.rows,), 0, F.dtype), tl.full((F.tile.others,), 0, F.dtype)
    for start in range(0, F.e_width, F.tile.columns):
        q, e = factors(pairs, 0, start, F)
        products = accumulate(q, tl.trans(e), products, PRECISION)
        q_squares += tl.sum(q * q, 1)
        e_squares += tl.sum(e * e, 1)
    squares = q_squares[:, None] + e_squares[None, :]
    sums = squares - 2 * products
    size = tl.where(pairs.live, tl.where(_is_far(sums, squares), norms.root(sums, F), -1.0), 0.0)

    # A negative size is still to be found. Each round, every query takes its next such candidate.
    lane = tl.arange(0, F.tile.others)[None, :]
    chosen = tl.min(tl.where(size < 0, lane, F.tile.others), 1, keep_dims=True)
    while tl.min(chosen) < F.tile.others:
        near = select(pairs.candidates, pairs.origin + chosen, chosen < F.tile.others)
        direct = norms.norm(Pairs(pairs.q, near, None, None, None, None), (), DIRECT)
        size = tl.where(lane == chosen, direct, size)
        chosen = tl.min(tl.where(size < 0, lane, F.tile.others), 1, keep_dims=True)
    return q_squares[:, None], e_squares[None, :], size


@triton.jit
def _expanded_coefficients(pairs: Pairs, known: tl.tuple, grad: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """The slopes of the far pairs, for tensor cores, and of the near ones, for ``PLAIN``."""
    q_squares, e_squares, size = known
    far = _is_far(size if F.power else size * size, q_squares + e_squares)
    slope = -grad * norms.slope(pairs, (), size, F)
    return tl.where(far, slope, 0.0), tl.where(far, 0.0, slope)


EXPANDED = Formula(
    negative_size,
    measure=_measure_expanded,
    coefficients=_expanded_coefficients,
    planes=2,
    work="product",
)
