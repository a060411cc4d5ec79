"""The reduction that keeps each query's k best candidates.

Each span keeps its own best in registers, and a stable sort merges the spans. Where k is too large for that,
bounded chunks of scores are sorted into the best so far. What is sorted are *keys*: the negated score, or
NaN, which sorts last, for a place that holds no candidate.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..definitions.arguments import Sweep as SweepArguments
from .constant import fixed
from .launch import CHUNK_ELEMENTS, chunks
from .reductions import has_nan, pointers, raise_flag
from .sets import as_mask
from .sweep import Block, Reduction, Scored, Sweep
from .sweep_plan import Use

_MOST_SLOTS = 32
_INFINITY = tl.constexpr(math.inf)


class _Best(NamedTuple):
    #: Both ``(B, spans, k)``, each span's in order.
    keys: Any
    ids: Any
    nan: Any
    floor: Any
    #: ``(B, k)``, the best keys of earlier launches, or None.
    earlier: Any
    k: Any
    slots: Any


class _Chunk(NamedTuple):
    start: Any
    stride: Any
    nan: Any
    floor: Any


@triton.jit
def _eligible(tile: Scored, floor: tl.tensor) -> tl.tensor:
    lowest = -_INFINITY if floor is None else tl.load(floor)
    return as_mask(tile.live & ~tile.members, tile.scores.shape[1]) & (tile.scores >= lowest)


@triton.jit
def _start_best(best: _Best, block: Block, F: tl.constexpr) -> tl.tuple:
    """Slots never move: each holds a key, its id within the span, and its place in the order."""
    ids = tl.full((F.tile.rows, best.slots), 0, tl.int32)
    places = ids + tl.arange(0, best.slots)[None, :]
    keys, worst = tl.full(ids.shape, float("nan"), F.dtype), tl.full(block.b.shape, float("nan"), F.dtype)
    if best.earlier is not None:
        worst = tl.load(best.earlier + (block.b + 1) * best.k - 1, block.live, float("nan"))
    return keys, ids, places, worst, tl.full(block.b.shape, 0, tl.int32)


@triton.jit
def _keep_best(state: tl.tuple, tile: Scored, best: _Best, block: Block, F: tl.constexpr) -> tl.tuple:
    keys, ids, places, worst, nans = state
    lane, offered = tl.arange(0, F.tile.others)[None, :], 0.0 - tile.scores
    # Ids only grow, so an equal key comes later and does not enter.
    waiting = _eligible(tile, best.floor) & ~(offered >= worst)
    while tl.max(waiting.to(tl.int32)) > 0:
        key = tl.min(tl.where(waiting, offered, _INFINITY), 1, keep_dims=True)
        chosen = tl.min(tl.where(waiting & (offered == key), lane, F.tile.others), 1, keep_dims=True)
        enters = chosen < F.tile.others
        place = tl.sum((keys <= key).to(tl.int32), 1, keep_dims=True)
        evicted = enters & (places == best.k - 1)
        places = tl.where(evicted, place, places + (enters & (places >= place)).to(tl.int32))
        keys = tl.where(evicted, key, keys)
        ids = tl.where(evicted, (tile.position - block.first).to(tl.int32) + chosen, ids)
        last = tl.sum(tl.where(places == best.k - 1, keys, 0.0), 1, keep_dims=True)
        worst = tl.where(last == last, last, worst)
        waiting &= (lane != chosen) & ~(offered >= worst)
    return keys, ids, places, worst, nans | has_nan(tile)


@triton.jit
def _finish_best(state: tl.tuple, best: _Best, block: Block, F: tl.constexpr) -> None:
    keys, ids, places, _, nans = state
    at, used = (block.b * block.pieces + block.piece) * best.k + places, block.live & (places < best.k)
    tl.store(best.keys + at, keys, used)
    tl.store(best.ids + at, tl.where(keys == keys, block.first + ids, -1), used)
    raise_flag(best.nan, nans)


@triton.jit
def _store_keys(state: tl.tuple, tile: Scored, chunk: _Chunk, block: Block, F: tl.constexpr) -> tl.tuple:
    keys = tl.where(_eligible(tile, chunk.floor), 0.0 - tile.scores, float("nan"))
    tl.store(pointers(chunk, tile, block), keys, tile.pairs.live)
    raise_flag(chunk.nan, has_nan(tile))
    return state


_BEST = Reduction(_keep_best, _start_best, _finish_best)
_KEYS = Reduction(_store_keys)


def _offers(
    problem: Sweep, best: Tensor, nan: Tensor, floor: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Rows of queries, with the keys and ids of candidates for them; equal keys come in order of id.

    The caller merges each offer into ``best``, which later ones must then beat.
    """
    like = problem.queries.rows
    queries, k = best.shape
    if 0 < k <= _MOST_SLOTS:
        slots = fixed(max(_MOST_SLOTS // 2, triton.next_power_of_2(k)))
        for some in problem.stretches():
            keys = like.new_empty(queries, problem.spans(queries, some.stop - some.start)[0] * k)
            ids = torch.empty_like(keys, dtype=torch.int64)
            problem.run(_BEST, _Best(keys, ids, nan, floor, best if some.start else None, k, slots), some)
            yield slice(0, queries), keys, ids
        return
    # The sort takes several times the memory of its keys.
    for rows, some in chunks(queries, problem.count, CHUNK_ELEMENTS // 8):
        keys = like.new_empty(rows.stop - rows.start, some.stop - some.start)
        problem.run(_KEYS, _Chunk(keys, keys.stride(0), nan, floor), some, rows)
        yield rows, keys, torch.arange(some.start, some.stop, device=like.device).where(keys == keys, -1)


def sweep_topk(
    values: Tensor,
    ids: Tensor,
    nan: Tensor,
    x: SweepArguments,
    spans: Tensor | None,
    members: Tensor | None,
    floor: Tensor | None,
) -> None:
    k = values.shape[1]
    use: Use = "long top-k" if _MOST_SLOTS // 2 < k <= _MOST_SLOTS else "top-k"
    problem = Sweep(x, use=use).with_sets(spans, members)
    nan.zero_()
    # Slots fill all k places at once, and chunks may not.
    started = not 0 < k <= _MOST_SLOTS
    if started:
        values.fill_(math.nan)
        ids.fill_(-1)
    for rows, keys, found in _offers(problem, values, nan, floor):
        if started:
            keys, found = torch.cat([values[rows], keys], 1), torch.cat([ids[rows], found], 1)
        keys, order = keys.sort(dim=1, stable=True)
        values[rows], started = keys[:, :k], True
        torch.gather(found, 1, order[:, :k], out=ids[rows])
    torch.nan_to_num(0 - values, -math.inf, math.inf, -math.inf, out=values)
