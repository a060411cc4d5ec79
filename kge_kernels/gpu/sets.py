"""Sets of a tile's candidates, as one *word* per query with a bit for each lane.

Words combine for the price of one lane, where masks would cost a whole tile. A cursor per query walks the
sorted members of its set.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

#: Members read at once. Most sets have none in a tile, and a hub's few rounds cost little.
_WINDOW = tl.constexpr(8)


class Sets(NamedTuple):
    spans: Any
    members: Any
    size: Any


@triton.jit
def seek(sets: Sets, b: tl.tensor, live: tl.tensor, first: tl.tensor) -> tl.tuple:
    """Each query's cursor at its first member from ``first`` on, and the end of its members."""
    low = tl.maximum(tl.load(sets.spans + 2 * b, live, 0), 0)
    end = tl.minimum(tl.load(sets.spans + 2 * b + 1, live, 0), sets.size)
    high = end
    while tl.max((low < high).to(tl.int32)) > 0:
        searching, middle = low < high, low + (high - low) // 2
        below = tl.load(sets.members + middle, searching, 0) < first
        low = tl.where(searching & below, middle + 1, low)
        high = tl.where(searching & ~below, middle, high)
    return low, end


@triton.jit
def take(sets: Sets, cursor: tl.tensor, end: tl.tensor, first: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """The word of each query's members among ``LANES`` candidates, and the cursors after them."""
    word = narrow(tl.full(cursor.shape, 0, tl.int32), LANES)
    most = tl.full((), _WINDOW, tl.int32)
    while most == _WINDOW:
        at = cursor + tl.arange(0, _WINDOW)[None, :]
        lane = tl.load(sets.members + at, at < end, 0) - first
        inside = (at < end) & (lane < LANES)
        # Members differ, so the sum of their bits is the union.
        word |= tl.sum(tl.where(inside, only(lane, LANES), 0), 1, keep_dims=True)
        taken = tl.sum(inside.to(tl.int32), 1, keep_dims=True)
        cursor += taken
        most = tl.max(taken)
    return word, cursor


@triton.jit
def narrow(bits: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Words take no more registers than their lanes need."""
    return bits.to(tl.int64 if LANES > 32 else tl.int32)


@triton.jit
def only(lane: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """The word with this lane's bit, or with none if the tile has no such lane."""
    return narrow((lane >= 0) & (lane < LANES), LANES) << narrow(lane & (LANES - 1), LANES)


@triton.jit
def as_mask(word: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    lane = tl.arange(0, LANES)[None, :]
    if LANES > 32:
        word = (word >> (lane & 32).to(tl.int64)).to(tl.int32)
    return (word >> (lane & 31)) & 1 != 0
