"""Sets of a tile's candidates, as one *word* per query with a bit for each lane.

Words combine for the price of one lane, where masks would cost a whole tile. They are marked ahead of the
sweep, which then neither searches nor asserts.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import SWEEP_CANDIDATES, TILES, blocks, launch

(_TILE,) = TILES["checks"]
_BITS = tl.constexpr(SWEEP_CANDIDATES)


class Sets(NamedTuple):
    """Query b's members are those from ``spans[b, 0]`` up to ``spans[b, 1]``."""

    spans: Any
    row_stride: Any
    column_stride: Any
    members: Any
    stride: Any


@triton.jit
def mark_row(
    row: tl.tensor,
    sets: Sets,
    b: tl.tensor,
    size: tl.tensor,
    limit: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Check one query's members, and set the bits of those from ``begin`` to ``end`` in its row of words."""
    lane, width = tl.arange(0, BLOCK), (end - begin + (_BITS - 1)) // _BITS
    cleared = width * 0
    while cleared < width:
        tl.store(row + cleared + lane, 0, cleared + lane < width)
        cleared += BLOCK
    tl.debug_barrier()

    span = sets.spans + b * sets.row_stride
    first, last = tl.load(span), tl.load(span + sets.column_stride)
    fits = (first >= 0) & (first <= last) & (last <= size)
    tl.device_assert(fits, "kge_kernels: spans must lie within members")
    position = first
    while fits & (position < last):
        at = position + lane
        member = tl.load(sets.members + at * sets.stride, at < last, -1)
        previous = tl.load(sets.members + (at - 1) * sets.stride, (at > first) & (at < last), -1)
        in_order = (previous < member) & (member < limit)
        tl.device_assert(in_order | (at >= last), "kge_kernels: members must be increasing candidate ids")
        bit = member - begin
        inside = (member >= begin) & (member < end)
        tl.atomic_or(row + bit // _BITS, only(bit % _BITS, _BITS), inside, sem="relaxed")
        position += BLOCK


@triton.jit(do_not_specialize=["size", "limit", "begin", "end"])
def mark_kernel(
    words: tl.tensor,
    sets: Sets,
    size: tl.tensor,
    limit: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    mark_row(words + b * ((end - begin + (_BITS - 1)) // _BITS), sets, b, size, limit, begin, end, BLOCK)


def marking(spans: Tensor, members: Tensor, candidates: int, ids: slice) -> tuple[Any, ...]:
    """Empty words for a range of the candidates, and the other arguments that mark them."""
    words = spans.new_empty(spans.shape[0], blocks(ids.stop - ids.start, SWEEP_CANDIDATES))
    sets = Sets(spans, spans.stride(0), spans.stride(1), members, members.stride(0))
    return words, sets, members.shape[0], candidates, ids.start, ids.stop


def mark(spans: Tensor, members: Tensor, candidates: int, ids: slice) -> Tensor:
    """Each query's row of words for a range of the candidates."""
    arguments = marking(spans, members, candidates, ids)
    launch(mark_kernel, spans.shape[0], _TILE, spans, *arguments, _TILE.rows, asserts=True)
    return arguments[0]


@triton.jit
def marked(
    words: tl.tensor, b: tl.tensor, lane: tl.tensor, lanes: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """The word of ``LANES`` from ``lane`` on, in rows that cover ``lanes``."""
    row = words + b * ((lanes + (_BITS - 1)) // _BITS)
    exists = tl.broadcast_to(lane, b.shape) < lanes
    return narrow(tl.load(row + lane // _BITS, exists, 0) >> (lane % _BITS), LANES)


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
    return word & (1 << (lane & 31)) != 0
