"""``<q, e>``."""

import triton
import triton.language as tl

from .. import halves
from ..formula import Columns, Formula, Pairs, total
from ..rows import read


@triton.jit
def _term(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return x.q[0], x.e[0]


@triton.jit
def _value(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return total(pairs, known, _term, F)


@triton.jit
def _gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    return (coefficients[0] * x.e[0],), (coefficients[0] * x.q[0],)


DOT = Formula(_value, _gradient)


@triton.jit
def factors(pairs: Pairs, k: tl.tensor, start: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """Some columns of the query's k-th vector, and of the candidate."""
    at = start + tl.arange(0, F.tile.columns)[None, :]
    inside = at < F.e_width
    return read(pairs.q, k * F.e_width + at, inside, F.query.part(0)), read(
        pairs.e, at, inside, F.candidate.part(0)
    )


@triton.jit
def accumulate(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """``sums + a b`` on tensor cores."""
    return tl.dot(a, b, sums, input_precision=PRECISION, out_dtype=sums.dtype)


@triton.jit
def product(pairs: Pairs, k: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The k-th vector of each of a sweep's queries times each of its candidates."""
    PRECISION: tl.constexpr = F.precision
    if F.products > 0:
        sums = halves.product(pairs, k, F)
    else:
        sums = tl.full((F.tile.rows, F.tile.others), 0, F.dtype)
        for start in range(0, F.e_width, F.tile.columns):
            q, e = factors(pairs, k, start, F)
            sums = accumulate(q, tl.trans(e), sums, PRECISION)
    return sums


@triton.jit
def _product_value(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return product(pairs, 0, F)


PRODUCT = Formula(_product_value, work="product")
