"""Sets of a tile's candidates, as one *word* per query with a bit for each lane.

Words combine for the price of one lane, where masks would cost a whole tile. They are marked ahead of the
sweep, which then neither searches nor asserts.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import SWEEP_CANDIDATES, TILES, blocks, launch

(_TILE,) = TILES["checks"]
_BITS = tl.constexpr(SWEEP_CANDIDATES)


@triton.jit(do_not_specialize=["size", "limit", "begin", "end"])
def mark_kernel(
    words: tl.tensor,
    spans: tl.tensor,
    members: tl.tensor,
    size: tl.tensor,
    limit: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program checks one query's members, and sets the bits of those from ``begin`` to ``end``."""
    b, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    width = (end - begin + (_BITS - 1)) // _BITS
    row, cleared = words + b * width, width * 0
    while cleared < width:
        tl.store(row + cleared + lane, 0, cleared + lane < width)
        cleared += BLOCK
    tl.debug_barrier()

    first, last = tl.load(spans + 2 * b), tl.load(spans + 2 * b + 1)
    fits = (first >= 0) & (first <= last) & (last <= size)
    tl.device_assert(fits, "kge_kernels: spans must lie within members")
    position = first
    while fits & (position < last):
        at = position + lane
        member = tl.load(members + at, at < last, -1)
        previous = tl.load(members + at - 1, (at > first) & (at < last), -1)
        in_order = (previous < member) & (member < limit)
        tl.device_assert(in_order | (at >= last), "kge_kernels: members must be increasing candidate ids")
        bit = member - begin
        inside = (member >= begin) & (member < end)
        tl.atomic_or(row + bit // _BITS, only(bit % _BITS, _BITS), inside, sem="relaxed")
        position += BLOCK


def mark(spans: Tensor, members: Tensor, candidates: int, ids: slice) -> Tensor:
    """Each query's row of words for a range of the candidates."""
    words = spans.new_empty(spans.shape[0], blocks(ids.stop - ids.start, SWEEP_CANDIDATES))
    arguments = words, spans, members, members.shape[0], candidates, ids.start, ids.stop, _TILE.rows
    launch(mark_kernel, spans.shape[0], _TILE, spans, *arguments, asserts=True)
    return words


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
