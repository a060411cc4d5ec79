"""float32 products at the float16 rate of tensor cores.

A vector is scaled by a power of two and written as ``high + low / 2^11`` in float16, which keeps 22 bits of
every element down to 2^-28 of its largest. Three products of such halves then make a dot. Splitting ahead of
a large sweep leaves its loop nothing to do but multiply, whatever the dtype and alignment of the tables.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .formula import Pairs, Scoring
from .launch import TILES, blocks, launch
from .rows import Operand, read, select

(_TILE,) = TILES["halves"]
_LOW_SCALE = tl.constexpr(2048.0)
#: What is known of each vector: the factor that undoes its scaling, its square, and its dot with the first.
SCALE, SQUARE, CROSS, _FACTS = map(tl.constexpr, range(4))


class Halves(NamedTuple):
    """Vectors, as alternating tiles of high and low halves, and facts. Targets follow the candidates."""

    q: Any
    e: Any
    q_facts: Any
    e_facts: Any


@triton.jit
def _split_rows(
    halves: tl.tensor,
    facts: tl.tensor,
    tables: tl.tuple,
    ids: tl.tensor,
    places: tl.tensor,
    live: tl.tensor,
    ROW: tl.constexpr,
    F: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    VECTORS: tl.constexpr = ROW.width // F.e_width
    STEP: tl.constexpr = F.tile.columns
    rows, column = select(tables, ids, live), tl.arange(0, COLUMNS)[None, :]
    for k in range(VECTORS):
        largest = tl.full((ids.shape[0], COLUMNS), 0, tl.float32)
        squares, crosses = largest, largest
        for start in range(0, F.e_width, COLUMNS):
            at = start + column
            x = read(rows, k * F.e_width + at, at < F.e_width, ROW)
            largest, squares = tl.maximum(largest, tl.abs(x)), tl.fma(x, x, squares)
            if VECTORS == 2:
                crosses = tl.fma(x, read(rows, at, at < F.e_width, ROW), crosses)
        # The largest element lands between 2^14 and 2^15.
        exponent = tl.max(largest, 1, keep_dims=True).to(tl.int32, bitcast=True) >> 23
        exponent = tl.minimum(tl.maximum(exponent, 15), 254)
        scale = ((268 - exponent) << 23).to(tl.float32, bitcast=True)
        vector = places * VECTORS + k
        tl.store(facts + vector * _FACTS + SCALE, ((exponent - 14) << 23).to(tl.float32, bitcast=True), live)
        tl.store(facts + vector * _FACTS + SQUARE, tl.sum(squares, 1, keep_dims=True), live)
        tl.store(facts + vector * _FACTS + CROSS, tl.sum(crosses, 1, keep_dims=True), live)
        for start in range(0, F.padded_width, COLUMNS):
            at = start + column
            x = read(rows, k * F.e_width + at, at < F.e_width, ROW) * scale
            high = x.to(tl.float16)
            place = halves + vector * (2 * F.padded_width) + (at // STEP * (2 * STEP) + at % STEP)
            inside = live & (at < F.padded_width)
            tl.store(place, high, inside)
            tl.store(place + STEP, ((x - high.to(tl.float32)) * _LOW_SCALE).to(tl.float16), inside)


@triton.jit(do_not_specialize=["count", "begin", "end", "limit", "leaders"])
def split_kernel(
    out: Halves,
    queries: tl.tuple,
    candidates: tl.tuple,
    targets: tl.tensor,
    count: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    limit: tl.tensor,
    leaders: tl.tensor,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    QUERY: tl.constexpr = F.query.vectors
    CANDIDATE: tl.constexpr = F.candidate.vectors
    first, row = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None]
    if first < count:
        b = first + row
        _split_rows(out.q, out.q_facts, queries, b, b, b < count, QUERY, F, COLUMNS)
    else:
        places = first - (count + (ROWS - 1)) // ROWS * ROWS + row
        ids, live = begin + places, places < end - begin + leaders
        if targets is not None:
            target = tl.load(targets + (ids - end), live & (ids >= end), 0).to(tl.int64)
            ids = tl.where(ids < end, ids, tl.minimum(tl.maximum(target, 0), limit - 1))
        _split_rows(out.e, out.e_facts, candidates, ids, places, live, CANDIDATE, F, COLUMNS)


def bytes_per_candidate(scoring: Scoring) -> int:
    return 4 * scoring.padded_width * (scoring.candidate.vectors.width // scoring.e_width)


def split(
    query: Operand,
    candidates: tuple[Operand, ...],
    ids: slice,
    targets: Tensor | None,
    leaders: int,
    scoring: Scoring,
) -> Halves:
    """Split the queries, a range of the candidates, and the first ``leaders`` of the targets."""
    like, width = query.table, scoring.padded_width
    count, others = like.shape[0], ids.stop - ids.start + leaders
    q = count * (scoring.query.vectors.width // scoring.e_width)
    e = others * (scoring.candidate.vectors.width // scoring.e_width)
    out = Halves(
        like.new_empty(q, 2 * width, dtype=torch.float16),
        like.new_empty(e, 2 * width, dtype=torch.float16),
        like.new_empty(q, _FACTS.value),
        like.new_empty(e, _FACTS.value),
    )
    sizes = count, ids.start, ids.stop, candidates[0].table.shape[0], leaders
    arguments = out, (query,), candidates, targets, *sizes, scoring, _TILE.rows, _TILE.columns
    launch(split_kernel, blocks(count, _TILE.rows) + blocks(others, _TILE.rows), _TILE, like, *arguments)
    return out


@triton.jit
def at_rows(halves: Halves, b: tl.tensor, places: tl.tensor, F: tl.constexpr) -> Halves:
    """Pointers to the first vectors of ``(queries, 1)`` and of ``(candidates, 1)`` rows."""
    q, e = b * (F.query.vectors.width // F.e_width), places * (F.candidate.vectors.width // F.e_width)
    WIDTH: tl.constexpr = 2 * F.padded_width
    return Halves(
        halves.q + q * WIDTH, halves.e + e * WIDTH, halves.q_facts + q * _FACTS, halves.e_facts + e * _FACTS
    )


@triton.jit
def query_fact(pairs: Pairs, k: tl.tensor, FACT: tl.constexpr) -> tl.tensor:
    return tl.load(pairs.halves.q_facts + (k * _FACTS + FACT))


@triton.jit
def candidate_fact(pairs: Pairs, k: tl.tensor, FACT: tl.constexpr) -> tl.tensor:
    return tl.load(tl.trans(pairs.halves.e_facts) + (k * _FACTS + FACT))


@triton.jit
def product(pairs: Pairs, k: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The k-th vector of each query times the first of each candidate."""
    STEP: tl.constexpr = F.tile.columns
    scales = query_fact(pairs, k, SCALE), candidate_fact(pairs, 0, SCALE)
    large = tl.full((F.tile.rows, F.tile.others), 0, tl.float32)
    # Tensor cores round their sums toward zero, so the small terms keep to a sum of their own.
    small = large
    for start in range(0, 2 * F.padded_width, 2 * STEP):
        at = start + tl.arange(0, STEP)[None, :]
        q, e = pairs.halves.q + (k * (2 * F.padded_width) + at), pairs.halves.e + at
        q_high, e_high = tl.load(q), tl.trans(tl.load(e))
        if F.products > 1:
            small = tl.dot(tl.load(q + STEP), e_high, small)
        if F.products > 2:
            small = tl.dot(q_high, tl.trans(tl.load(e + STEP)), small)
        large = tl.dot(q_high, e_high, large)
    if F.products > 1:
        # The low half of an infinity is NaN, and the high half then says all.
        large = tl.where(tl.abs(small) < float("inf"), tl.fma(small, 1 / _LOW_SCALE, large), large)
    return large * scales[0] * scales[1]
