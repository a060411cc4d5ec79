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
    """Vectors, as alternating tiles of high and low halves, and facts about them.

    Targets follow the candidates. The last row of each kind repeats up to a whole tile.
    """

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
    ROW: tl.constexpr,
    F: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    VECTORS: tl.constexpr = ROW.width // F.e_width
    STEP: tl.constexpr = F.tile.columns
    rows, column = select(tables, ids, tl.full(ids.shape, 1, tl.int1)), tl.arange(0, COLUMNS)[None, :]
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
        tl.store(facts + vector * _FACTS + SCALE, ((exponent - 14) << 23).to(tl.float32, bitcast=True))
        tl.store(facts + vector * _FACTS + SQUARE, tl.sum(squares, 1, keep_dims=True))
        tl.store(facts + vector * _FACTS + CROSS, tl.sum(crosses, 1, keep_dims=True))
        for start in range(0, F.padded_width, COLUMNS):
            at = start + column
            x = read(rows, k * F.e_width + at, at < F.e_width, ROW) * scale
            high = x.to(tl.float16)
            place = halves + vector * (2 * F.padded_width) + (at // STEP * (2 * STEP) + at % STEP)
            inside = at < F.padded_width
            tl.store(place, high, inside)
            tl.store(place + STEP, ((x - high.to(tl.float32)) * _LOW_SCALE).to(tl.float16), inside)


@triton.jit(do_not_specialize=["count", "begin", "end", "limit"])
def split_kernel(
    out: Halves,
    queries: tl.tuple,
    candidates: tl.tuple,
    targets: tl.tensor,
    count: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    limit: tl.tensor,
    F: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    QUERY: tl.constexpr = F.query.vectors
    CANDIDATE: tl.constexpr = F.candidate.vectors
    first, row = tl.program_id(0).to(tl.int64) * ROWS, tl.arange(0, ROWS)[:, None]
    q_rows = whole(count, F.tile.rows)
    if first < q_rows:
        _split_rows(
            out.q, out.q_facts, queries, tl.minimum(first + row, count - 1), first + row, QUERY, F, COLUMNS
        )
    else:
        places = first - q_rows + row
        ids = tl.minimum(begin + places, end - 1)
        if targets is not None:
            b = places - whole(end - begin, F.tile.others)
            target = tl.load(targets + tl.minimum(b, count - 1), b >= 0, 0).to(tl.int64)
            ids = tl.where(b < 0, ids, tl.minimum(tl.maximum(target, 0), limit - 1))
        _split_rows(out.e, out.e_facts, candidates, ids, places, CANDIDATE, F, COLUMNS)


@triton.jit
def whole(count: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    return (count + (SIZE - 1)) // SIZE * SIZE


def bytes_per_candidate(scoring: Scoring) -> int:
    return 4 * scoring.padded_width * scoring.e_vectors


def split(
    query: Operand,
    candidates: tuple[Operand, ...],
    ids: slice,
    targets: Tensor | None,
    leads: bool,
    scoring: Scoring,
) -> Halves:
    """Split the queries, a range of the candidates, and with ``leads`` the targets."""
    like, width, tile = query.table, scoring.padded_width, scoring.tile
    count = blocks(len(like), tile.rows) * tile.rows
    others = (blocks(ids.stop - ids.start, tile.others) + leads * blocks(count, tile.others)) * tile.others
    q, e = count * scoring.q_vectors, others * scoring.e_vectors
    out = Halves(
        like.new_empty(q, 2 * width, dtype=torch.float16),
        like.new_empty(e, 2 * width, dtype=torch.float16),
        like.new_empty(q, _FACTS.value),
        like.new_empty(e, _FACTS.value),
    )
    sizes = len(like), ids.start, ids.stop, len(candidates[0].table)
    arguments = out, (query,), candidates, targets, *sizes, scoring, _TILE.rows, _TILE.columns
    launch(split_kernel, (count + others) // _TILE.rows, _TILE, like, *arguments)
    return out


@triton.jit
def at_rows(halves: Halves, b: tl.tensor, place: tl.tensor, F: tl.constexpr) -> Halves:
    """Pointers to a tile's first query and first candidate. The others are at constant offsets."""
    q, e = b * F.q_vectors, place * F.e_vectors
    WIDTH: tl.constexpr = 2 * F.padded_width
    return Halves(
        halves.q + q * WIDTH, halves.e + e * WIDTH, halves.q_facts + q * _FACTS, halves.e_facts + e * _FACTS
    )


@triton.jit
def query_fact(pairs: Pairs, k: tl.tensor, FACT: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    vectors = tl.arange(0, F.tile.rows)[:, None] * F.q_vectors + k
    return tl.load(pairs.halves.q_facts + (vectors * _FACTS + FACT))


@triton.jit
def candidate_fact(pairs: Pairs, k: tl.tensor, FACT: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    vectors = tl.arange(0, F.tile.others)[None, :] * F.e_vectors + k
    return tl.load(pairs.halves.e_facts + (vectors * _FACTS + FACT))


@triton.jit
def product(pairs: Pairs, k: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The k-th vector of each query times the first of each candidate."""
    STEP: tl.constexpr = F.tile.columns
    WIDTH: tl.constexpr = 2 * F.padded_width
    q_offsets = tl.arange(0, F.tile.rows)[:, None] * (F.q_vectors * WIDTH) + tl.arange(0, STEP)[None, :]
    e_offsets = tl.arange(0, F.tile.others)[:, None] * (F.e_vectors * WIDTH) + tl.arange(0, STEP)[None, :]
    large = tl.full((F.tile.rows, F.tile.others), 0, tl.float32)
    # Tensor cores round their sums toward zero, so the small terms keep to a sum of their own.
    small = large
    for start in range(0, WIDTH, 2 * STEP):
        q, e = pairs.halves.q + (k * WIDTH + start) + q_offsets, pairs.halves.e + start + e_offsets
        q_high, e_high = tl.load(q), tl.trans(tl.load(e))
        if F.products > 1:
            small = tl.dot(tl.load(q + STEP), e_high, small)
        if F.products > 2:
            small = tl.dot(q_high, tl.trans(tl.load(e + STEP)), small)
        large = tl.dot(q_high, e_high, large)
    if F.products > 1:
        # The low half of an infinity is NaN, and the high half then says all.
        large = tl.where(tl.abs(small) < float("inf"), tl.fma(small, 1 / _LOW_SCALE, large), large)
    return large * query_fact(pairs, k, SCALE, F) * candidate_fact(pairs, 0, SCALE, F)
