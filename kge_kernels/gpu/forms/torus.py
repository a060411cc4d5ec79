"""TorusE's ``-norm_p(q - e)``, where each coordinate goes the shorter way around a circle of length 1."""

import triton
import triton.language as tl

from ..formula import Columns
from .distance import difference_gradient, norm_of


@triton.jit
def _difference(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    # Both subtractions are exact, which the fraction of a negative number would not be.
    gap = x.q[0] - x.e[0]
    fraction = tl.abs(gap) - tl.floor(tl.abs(gap))
    way = tl.where(fraction > 0.5, fraction - 1, fraction)
    return (tl.where(gap < 0, -way, way),)


@triton.jit
def _gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    grad = difference_gradient(x, (), coefficients[0], coefficients[1], F)[0]
    # Halfway around, the two ways' gradients cancel.
    grad = tl.where(tl.abs(_difference(x, (), F)[0]) == 0.5, 0.0, grad)
    return (grad,), (-grad,)


TORUS = norm_of(_difference, _gradient, work="heavy")
