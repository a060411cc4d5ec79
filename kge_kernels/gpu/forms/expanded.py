"""L2 distances in a sweep, from dot products on tensor cores. Near pairs are then recomputed directly."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .. import halves, norms, steps
from ..formula import Formula, Pairs
from ..halves import CROSS, SQUARE, candidate_fact, query_fact
from ..rows import select
from . import projected
from .distance import negative_size
from .dot import accumulate, factors

#: For a projected distance: the planes of far pairs, and the first for each side's own vectors.
FAR_PLANES, QUERY_PLANE, CANDIDATE_PLANE = map(tl.constexpr, (7, 2, 5))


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


class _Expansion(NamedTuple):
    """The squared distance from q to ``c u``, where ``u = e + a v`` for a query ``(q, v)``."""

    sums: Any
    far: Any
    a: Any
    c: Any
    #: ``<u, q>``, ``<u, v>`` and ``<u, u>``.
    uq: Any
    uv: Any
    uu: Any


@triton.jit
def _expand(pairs: Pairs, F: tl.constexpr) -> _Expansion:
    """TransD's candidates have a second vector, and a clamp."""
    DYNAMIC: tl.constexpr = F.e_vectors == 2
    ve, vv = halves.product(pairs, 1, F), query_fact(pairs, 1, SQUARE, F)
    a = candidate_fact(pairs, 1, CROSS, F) if DYNAMIC else -ve
    parts = tl.fma(a * a, vv, candidate_fact(pairs, 0, SQUARE, F))
    uu = tl.fma(2 * a, ve, parts)
    uq = tl.fma(a, query_fact(pairs, 1, CROSS, F), halves.product(pairs, 0, F))
    c = steps.clamp_factor(tl.sqrt(uu), 1.0) if DYNAMIC else tl.full(uu.shape, 1, uu.dtype)
    qq = query_fact(pairs, 0, SQUARE, F)
    sums = tl.fma(c * uq, -2.0, qq + c * c * uu)
    return _Expansion(sums, _is_far(sums, qq + c * c * parts), a, c, uq, tl.fma(a, vv, ve), uu)


@triton.jit
def _measure_projected(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    x = _expand(pairs, F)
    return (_sizes(pairs, x.sums, x.far, F),)


@triton.jit
def _projected_backward(
    pairs: Pairs, grad: tl.tensor, planes: tl.tensor, step: tl.tensor, mask: tl.tensor, F: tl.constexpr
) -> None:
    """A far pair's gradients are combinations of q, v, e and e_p, whose factors fill ``FAR_PLANES``.

    Those are: on the other side's vectors, for q and for v; a query's own, on (q, q), (q, v) and (v, v); and
    a candidate's own, on (e, e) and (e, e_p). The direct formula's coefficients for the near pairs follow.
    """
    DIRECT: tl.constexpr = F.direct
    NEAR_PLANES: tl.constexpr = DIRECT.formula.planes
    x = _expand(pairs, F)
    slope = -grad * norms.slope(pairs, (), norms.root(x.sums, F), F)
    # The gradient of u is on_q q + on_u u.
    on_q, on_u = -slope * x.c, slope * x.c * x.c
    if F.e_vectors == 2:
        on_u = tl.where(x.uu < 1, on_u, on_u * x.c * x.uq)
    a_grad = on_q * query_fact(pairs, 1, CROSS, F) + on_u * x.uv
    on_v = x.a * on_u if F.e_vectors == 2 else x.a * on_u - a_grad
    values = on_q, on_v, slope, x.a * on_q, x.a * x.a * on_u, on_u, a_grad
    for i in tl.static_range(FAR_PLANES):
        tl.store(planes, tl.where(x.far, values[i], 0.0), mask)
        planes += step
    for i in tl.static_range(NEAR_PLANES):
        tl.store(planes + i * step, 0.0, mask)

    # Each round, every query takes its next near candidate.
    lane, waiting = tl.arange(0, F.tile.others)[None, :], tl.where(pairs.live & ~x.far, grad, 0.0)
    chosen = tl.min(tl.where(waiting != 0, lane, F.tile.others), 1, keep_dims=True)
    while tl.min(chosen) < F.tile.others:
        near = select(pairs.candidates, pairs.origin + chosen, chosen < F.tile.others)
        pair = Pairs(pairs.q, near, None, None, None, None, None)
        own = tl.sum(tl.where(lane == chosen, waiting, 0.0), 1, keep_dims=True)
        coefficients = DIRECT.formula.coefficients(pair, DIRECT.formula.measure(pair, DIRECT), own, DIRECT)
        # Another thread may have stored the zero.
        tl.debug_barrier()
        for i in tl.static_range(NEAR_PLANES):
            tl.store(planes + i * step, coefficients[i], lane == chosen)
        waiting = tl.where(lane == chosen, 0.0, waiting)
        chosen = tl.min(tl.where(waiting != 0, lane, F.tile.others), 1, keep_dims=True)


def _projected(direct: Formula) -> Formula:
    return Formula(
        negative_size,
        measure=_measure_projected,
        planes=FAR_PLANES.value + direct.planes,
        backward=_projected_backward,
        parts=direct.parts,
        work="product",
    )


#: These two need halves.
HYPERPLANE, DYNAMIC = _projected(projected.HYPERPLANE), _projected(projected.DYNAMIC)
