"""The reduction that keeps each query's k best candidates.

Each span keeps its own best in registers, and a second kernel merges the spans. Where k is too large for
that, bounded chunks of scores are sorted into the best so far. Slots and sorts hold *keys*: the negated
score, or NaN, which sorts last, for a place that holds no candidate.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..definitions.arguments import Sweep as SweepArguments
from .checks import prepare
from .constant import fixed
from .launch import CHUNK_ELEMENTS, TILES, chunks, launch
from .projecting import reduce_ordinarily
from .reductions import has_nan, raise_flag
from .sets import as_mask
from .sweep import Block, Reduction, Scored, Sweep, pointers
from .sweep_plan import Use

(_MERGE,) = TILES["merge"]
_MOST_SLOTS = 32
_INFINITY = tl.constexpr(math.inf)


class _Best(NamedTuple):
    #: Both ``(B, spans, k)``, each span's in order.
    scores: Any
    ids: Any
    nan: Any
    floor: Any
    #: ``(B, k)``, the best scores of earlier launches, or None.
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
        last = tl.load(best.earlier + (block.b + 1) * best.k - 1, block.live, -_INFINITY)
        worst = tl.where(last > -_INFINITY, 0.0 - last, worst)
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
    tl.store(best.scores + at, tl.where(keys == keys, 0.0 - keys, -_INFINITY), used)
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


@triton.jit(do_not_specialize=["lists", "k"])
def merge_kernel(
    values: tl.tensor,
    ids: tl.tensor,
    offered: tl.tensor,
    offered_ids: tl.tensor,
    lists: tl.tensor,
    k: tl.tensor,
    LISTS: tl.constexpr,
) -> None:
    """A program merges one query's sorted lists of k. Earlier lists have lower ids, and so win ties."""
    b, end = tl.program_id(0).to(tl.int64), lists * k
    offered, offered_ids, next_places = offered + b * end, offered_ids + b * end, tl.arange(0, LISTS) * k
    live = tl.load(offered_ids + next_places, next_places < end, -1) >= 0
    heads, place = tl.load(offered + next_places, live, -_INFINITY), k * 0
    while place < k:
        best = tl.max(heads)
        chosen = tl.min(tl.where(live & (heads == best), next_places, end))
        tl.store(values + b * k + place, best)
        tl.store(ids + b * k + place, tl.load(offered_ids + chosen, chosen < end, -1))
        place += 1
        # A list is used up only when all k places are filled.
        follows = tl.load(offered_ids + chosen + 1, (chosen < end) & (place < k), -1) >= 0
        taken = next_places == chosen
        heads = tl.where(taken, tl.load(offered + chosen + 1, follows, -_INFINITY), heads)
        live, next_places = tl.where(taken, follows, live), next_places + taken.to(tl.int32)


def _keep_in_slots(problem: Sweep, values: Tensor, ids: Tensor, nan: Tensor, floor: Tensor | None) -> None:
    queries, k = values.shape
    slots = fixed(max(_MOST_SLOTS // 2, triton.next_power_of_2(k)))
    for some in problem.stretches(slice(0, problem.count)):
        width = problem.spans(queries, some.stop - some.start)[0] * k
        offers = values.new_empty(queries, width), ids.new_empty(queries, width)
        problem.run(_BEST, _Best(*offers, nan, floor, values if some.start else None, k, slots), some)
        if some.start:
            offers = torch.cat([values, offers[0]], 1), torch.cat([ids, offers[1]], 1)
        lists = offers[0].shape[1] // k
        lanes = max(_MERGE.rows, triton.next_power_of_2(lists))
        launch(merge_kernel, queries, _MERGE, values, values, ids, *offers, lists, k, lanes)


def _sort_chunks(problem: Sweep, values: Tensor, ids: Tensor, nan: Tensor, floor: Tensor | None) -> None:
    values.fill_(math.nan)
    ids.fill_(-1)
    # The sort takes several times the memory of its keys.
    for rows, some in chunks(slice(0, len(values)), slice(0, problem.count), CHUNK_ELEMENTS // 8):
        keys = values.new_empty(rows.stop - rows.start, some.stop - some.start)
        problem.run(_KEYS, _Chunk(keys, keys.stride(0), nan, floor), some, rows)
        found = torch.arange(some.start, some.stop, device=keys.device).where(keys == keys, -1)
        keys, order = torch.cat([values[rows], keys], 1).sort(dim=1, stable=True)
        values[rows] = keys[:, : values.shape[1]]
        torch.gather(torch.cat([ids[rows], found], 1), 1, order[:, : values.shape[1]], out=ids[rows])
    torch.nan_to_num(0 - values, -math.inf, math.inf, -math.inf, out=values)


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
    prepare(nan, zeroed=[nan])

    def select(x: SweepArguments, values: Tensor, ids: Tensor, spans: Tensor | None) -> None:
        problem = Sweep(x, use).with_sets(spans, members)
        (_keep_in_slots if 0 < k <= _MOST_SLOTS else _sort_chunks)(problem, values, ids, nan, floor)

    reduce_ordinarily(select, x, [values, ids], spans)
