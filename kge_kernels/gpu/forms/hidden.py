"""``sum_j w_j act(q_j + e_j)``."""

import triton
import triton.language as tl

from ..formula import Columns, Formula, Pairs, total


@triton.jit
def _term(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return x.q[1], F.activation(x.q[0] + x.e[0], F.parameter)[0]


@triton.jit
def _value(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return total(pairs, known, _term, F)


@triton.jit
def _gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    value, derivative = F.activation(x.q[0] + x.e[0], F.parameter)
    grad = coefficients[0] * x.q[1] * derivative
    return (grad, coefficients[0] * value), (grad,)


HIDDEN = Formula(_value, _gradient, parts=(2, 1))
