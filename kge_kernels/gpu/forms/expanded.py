"""L2 distances in a sweep, from dot products on tensor cores. Near pairs are then recomputed directly."""

import triton
import triton.language as tl

from .. import halves, norms, steps
from ..formula import Formula, Pairs
from ..halves import CROSS, SQUARE, candidate_fact, query_fact
from ..rows import select
from .distance import negative_size
from .dot import accumulate, factors


@triton.jit
def _is_far(sums: tl.tensor, squares: tl.tensor) -> tl.tensor:
    """Whether the expanded square loses at most two bits. Overflow and NaN count as near."""
    return sums > 0.25 * squares


@triton.jit
def _sizes(pairs: Pairs, sums: tl.tensor, far: tl.tensor, F: tl.constexpr) -> tl.tensor:
    DIRECT: tl.constexpr = F.direct
    # A negative size is still to be found. Each round, every query takes its next such candidate.
    size = tl.where(far, norms.root(sums, F), -1.0)
    if tl.min(tl.min(size, 1)) < 0:
        size = tl.where(pairs.live, size, 0.0)
        lane = tl.arange(0, F.tile.others)[None, :]
        chosen = tl.min(tl.where(size < 0, lane, F.tile.others), 1, keep_dims=True)
        while tl.min(chosen) < F.tile.others:
            near = select(pairs.candidates, pairs.origin + chosen, chosen < F.tile.others)
            known = DIRECT.formula.measure(Pairs(pairs.q, near, None, None, None, None, None), DIRECT)
            size = tl.where(lane == chosen, known[len(known) - 1], size)
            chosen = tl.min(tl.where(size < 0, lane, F.tile.others), 1, keep_dims=True)
    return size


@triton.jit
def _measure(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    """``|q|^2``, ``|e|^2`` and the norm."""
    PRECISION: tl.constexpr = F.precision
    if F.products > 0:
        q_squares, e_squares = query_fact(pairs, 0, SQUARE, F), candidate_fact(pairs, 0, SQUARE, F)
        products = halves.product(pairs, 0, F)
    else:
        products = tl.full((F.tile.rows, F.tile.others), 0, F.dtype)
        q_sums, e_sums = tl.full((F.tile.rows,), 0, F.dtype), tl.full((F.tile.others,), 0, F.dtype)
        for start in range(0, F.e_width, F.tile.columns):
            q, e = factors(pairs, 0, start, F)
            products = accumulate(q, tl.trans(e), products, PRECISION)
            q_sums += tl.sum(q * q, 1)
            e_sums += tl.sum(e * e, 1)
        q_squares, e_squares = q_sums[:, None], e_sums[None, :]
    squares = q_squares + e_squares
    sums = tl.fma(products, -2.0, squares)
    return q_squares, e_squares, _sizes(pairs, sums, _is_far(sums, squares), F)


@triton.jit
def _coefficients(pairs: Pairs, known: tl.tuple, grad: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """The slopes of the far pairs, for tensor cores, and of the near ones, for the direct formula."""
    q_squares, e_squares, size = known
    far = _is_far(size if F.power else size * size, q_squares + e_squares)
    slope = -grad * norms.slope(pairs, (), size, F)
    return tl.where(far, slope, 0.0), tl.where(far, 0.0, slope)


PLAIN = Formula(negative_size, measure=_measure, coefficients=_coefficients, planes=2, work="product")


@triton.jit
def _projected(pairs: Pairs, F: tl.constexpr, DYNAMIC: tl.constexpr) -> tl.tuple:
    """The distance from q to ``c (e + a v)``, for a query ``(q, v)``."""
    ve = halves.product(pairs, 1, F)
    a = candidate_fact(pairs, 1, CROSS, F) if DYNAMIC else -ve
    parts = tl.fma(a * a, query_fact(pairs, 1, SQUARE, F), candidate_fact(pairs, 0, SQUARE, F))
    image = tl.fma(2 * a, ve, parts)
    dot = tl.fma(a, query_fact(pairs, 1, CROSS, F), halves.product(pairs, 0, F))
    if DYNAMIC:
        c = steps.clamp_factor(tl.sqrt(image), 1.0)
        dot, image, parts = c * dot, c * c * image, c * c * parts
    qq = query_fact(pairs, 0, SQUARE, F)
    sums = tl.fma(dot, -2.0, qq + image)
    return (_sizes(pairs, sums, _is_far(sums, qq + parts), F),)


@triton.jit
def _measure_hyperplane(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    return _projected(pairs, F, False)


@triton.jit
def _measure_dynamic(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    return _projected(pairs, F, True)


#: These two need halves, and have no gradient.
HYPERPLANE = Formula(negative_size, measure=_measure_hyperplane, parts=(2, 1), work="product")
DYNAMIC = Formula(negative_size, measure=_measure_dynamic, parts=(2, 2), work="product")
