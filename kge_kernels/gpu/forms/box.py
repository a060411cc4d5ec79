"""BoxE's ``-norm_p`` of the distances from the point ``F.activation(q + e)`` to a box.

The query is (q, low, high). With ``w = high - low + 1``, a distance grows by ``1 / w`` from the centre to the
box's edge, and by ``w`` beyond it.
"""

import triton
import triton.language as tl

from ..formula import Columns
from .distance import difference_gradient, norm_of


@triton.jit
def _locate(x: Columns, F: tl.constexpr) -> tl.tuple:
    """The point's derivative, its offset from the centre, how far outside the box it is, and w."""
    point, derivative = F.activation(x.q[0] + x.e[0], 0.0)
    outside = tl.maximum(tl.maximum(point - x.q[2], x.q[1] - point), 0.0)
    return derivative, point - 0.5 * (x.q[1] + x.q[2]), outside, x.q[2] - x.q[1] + 1


@triton.jit
def _difference(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    _, from_centre, outside, steep = _locate(x, F)
    gentle = 1 / steep
    return (tl.fma(outside, steep - gentle, tl.abs(from_centre) * gentle),)


@triton.jit
def _gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    grad = difference_gradient(x, (), coefficients[0], coefficients[1], F)[0]
    derivative, from_centre, outside, steep = _locate(x, F)
    gentle = 1 / steep
    square = gentle * gentle
    sign = tl.where(from_centre > 0, 1.0, tl.where(from_centre < 0, -1.0, from_centre))
    on_point = grad * sign * tl.where(outside > 0, steep, gentle)
    on_width = grad * tl.where(outside > 0, outside + 0.5 * (square - steep), -tl.abs(from_centre) * square)
    on_sum = on_point * derivative
    return (on_sum, -0.5 * on_point - on_width, on_width - 0.5 * on_point), (on_sum,)


BOX = norm_of(_difference, _gradient, parts=3, work="heavy")
