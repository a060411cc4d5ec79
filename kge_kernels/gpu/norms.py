"""The p-norm of a formula's ``difference``, which has one component, or two for a complex number.

The gradient of a norm is ``slope * direction``: a value per pair times a value per column.
"""

import math
from typing import Any

import triton
import triton.language as tl

from .formula import Columns, Pairs, total

INFINITY = tl.constexpr(math.inf)


@triton.jit
def power(x: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """``x ** P`` for x that is not negative."""
    if P == 0:
        result = tl.full(x.shape, 1, x.dtype)
    elif P == 1:
        result = x
    elif P == 0.5:
        result = tl.sqrt(x)
    elif P == -1:
        result = 1 / x
    elif (P == 2 or P == 3) or P == 4:
        result = x * power(x, P - 1)
    else:
        # exp2(P log2 x) loses a digit to a large logarithm, so x's exponent is multiplied apart, exactly.
        SHORT_P: tl.constexpr = P * 256 // 1 / 256
        exponent = tl.minimum(tl.maximum(tl.floor(tl.log2(x)), -126.0), 126.0)
        whole = tl.floor(exponent * SHORT_P)
        rest = (exponent * SHORT_P - whole) + exponent * (P - SHORT_P) + P * tl.log2(x * tl.exp2(-exponent))
        result = tl.exp2(rest) * tl.exp2(whole)
    return result


@triton.jit
def _square(difference: tl.tuple) -> tl.tensor:
    square = difference[0] * difference[0]
    if len(difference) == 2:
        square = tl.fma(difference[1], difference[1], square)
    return square


@triton.jit
def _modulus(difference: tl.tuple) -> tl.tensor:
    return tl.sqrt(_square(difference)) if len(difference) == 2 else tl.abs(difference[0])


@triton.jit
def _term(x: Columns, known: tl.tuple, F: tl.constexpr) -> Any:
    difference = F.formula.difference(x, known, F)
    if F.parameter == 2 and len(difference) == 1:
        term = difference[0], difference[0]
    elif F.parameter == 2:
        term = _square(difference)
    elif F.parameter == INFINITY:
        term = _modulus(difference)
    else:
        term = power(_modulus(difference), F.parameter)
    return term


@triton.jit
def root(sums: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return sums if F.power or F.parameter == INFINITY else power(sums, 1.0 / F.parameter)


@triton.jit
def norm(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    """The norm, or with ``F.power`` its p-th power."""
    return root(total(pairs, known, _term, F, F.parameter == INFINITY), F)


@triton.jit
def _is_largest(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return (_modulus(F.formula.difference(x, known, F)) == known[len(known) - 1]).to(F.dtype)


@triton.jit
def slope(pairs: Pairs, known: tl.tuple, size: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Zero at zero distance. Under the maximum norm, tied columns share the gradient."""
    if F.power:
        result = tl.full(size.shape, F.parameter, size.dtype)
    elif F.parameter == INFINITY:
        result = 1 / total(pairs, known + (size,), _is_largest, F)  # noqa: RUF005
    else:
        result = power(size, 1.0 - F.parameter)
    return tl.where(size == 0, 0.0, result)


@triton.jit
def direction(difference: tl.tuple, size: tl.tensor, F: tl.constexpr) -> tl.tuple:
    if F.parameter == 2:
        result = difference
    else:
        modulus = _modulus(difference)
        if len(difference) == 2:
            inverse = tl.where(modulus == 0, 0.0, 1 / modulus)
            result = [component * inverse for component in difference]
        else:
            result = (tl.where(difference[0] > 0, 1.0, tl.where(difference[0] < 0, -1.0, difference[0])),)
        if F.parameter == INFINITY:
            result = [tl.where(modulus == size, sign, 0.0) for sign in result]
        elif F.parameter != 1:
            length = tl.where(modulus == 0, 0.0, power(modulus, F.parameter - 1.0))
            result = [sign * length for sign in result]
    return result
