"""What precedes a kernel that can do neither itself: asserting that ids are in range, and zeroing its sums.

Kernels on tensor cores only mask bad ids. An assertion is a function call, and a call makes ptxas serialise
a kernel's asynchronous matrix instructions.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .launch import TILES, Tile, blocks, card, launch
from .rows import Operand, select

(_TILE,) = TILES["checks"]
#: Ids, and the number of rows that they select from.
Selection = tuple[Tensor | None, int]


class _Span(NamedTuple):
    start: Any
    size: Any


class Chores(NamedTuple):
    """The arguments of ``do_chores``, and how many programs they can keep busy."""

    arguments: tuple[Any, ...]
    programs: int


def chores(selections: Sequence[Selection], zeroed: Sequence[Tensor], tile: Tile) -> Chores:
    """All ids are equally many, and the tensors to zero are contiguous."""
    tables = [Operand(ids, 0, ids, ids.stride(0), rows) for ids, rows in selections if ids is not None]
    tensors = [*(table.ids for table in tables), *zeroed]
    most = max([tensor.numel() for tensor in tensors], default=0)
    return Chores(
        (
            tuple(tables) or None,
            len(tables[0].ids) if tables else 0,
            tuple([_Span(tensor, tensor.numel()) for tensor in zeroed]) or None,
        ),
        most and min(blocks(most, tile.rows), tile.programs * card(tensors[0].device).multiprocessors),
    )


@triton.jit
def do_chores(tables: tl.tuple, count: tl.tensor, zeroed: tl.tuple, BLOCK: tl.constexpr) -> None:
    """All programs of the launch take blocks in turn. Nothing in that launch may touch what they zero."""
    lane = tl.arange(0, BLOCK)
    if tables is not None:
        block = tl.program_id(0).to(tl.int64)
        while block * BLOCK < count:
            select(tables, block * BLOCK + lane, block * BLOCK + lane < count, True)
            block += tl.num_programs(0)
    if zeroed is not None:
        for i in tl.static_range(len(zeroed)):
            block = tl.program_id(0).to(tl.int64)
            # Without a mask, whole blocks are stored as vectors.
            while (block + 1) * BLOCK <= zeroed[i].size:
                tl.store(zeroed[i].start + block * BLOCK + lane, 0)
                block += tl.num_programs(0)
            tl.store(zeroed[i].start + block * BLOCK + lane, 0, block * BLOCK + lane < zeroed[i].size)


@triton.jit(do_not_specialize=["count"])
def prepare_kernel(tables: tl.tuple, count: tl.tensor, zeroed: tl.tuple, BLOCK: tl.constexpr) -> None:
    do_chores(tables, count, zeroed, BLOCK)


def prepare(like: Tensor, *selections: Selection, zeroed: Sequence[Tensor] = ()) -> None:
    """The chores in a launch of their own."""
    work = chores(selections, zeroed, _TILE)
    launch(prepare_kernel, work.programs, _TILE, like, *work.arguments, _TILE.rows, asserts=True)
