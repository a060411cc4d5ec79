"""``-norm_p(q - s e)``, over reals or complex moduli, with or without the scale s."""

from typing import Any

import triton
import triton.language as tl

from .. import norms
from ..formula import Columns, Formula, Pairs
from ..steps import complex_product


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
