"""Device-side assertions for kernels on tensor cores, which only mask what is out of range.

An assertion is a function call, and a call makes ptxas serialise a kernel's asynchronous matrix instructions.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import TILES, blocks, launch
from .rows import Operand, select

(_TILE,) = TILES["checks"]


@triton.jit(do_not_specialize=["count"])
def check_ids_kernel(tables: tl.tuple, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    select(tables, positions, positions < count, True)


@triton.jit(do_not_specialize=["size", "limit"])
def check_sets_kernel(
    spans: tl.tensor, members: tl.tensor, size: tl.tensor, limit: tl.tensor, BLOCK: tl.constexpr
) -> None:
    span = spans + 2 * tl.program_id(0).to(tl.int64)
    first, last = tl.load(span), tl.load(span + 1)
    fits = (first >= 0) & (first <= last) & (last <= size)
    tl.device_assert(fits, "kge_kernels: spans must lie within members")
    position = first
    while fits & (position < last):
        at = position + tl.arange(0, BLOCK)
        member = tl.load(members + at, at < last, 0)
        previous = tl.load(members + at - 1, (at > first) & (at < last), -1)
        in_order = (previous < member) & (member < limit)
        tl.device_assert(in_order | (at >= last), "kge_kernels: members must be increasing candidate ids")
        position += BLOCK


def check_ids(*selections: tuple[Tensor | None, int]) -> None:
    """Each selection is ids, all equally many, and the number of rows that they select from."""
    tables = tuple([Operand(ids, 0, ids, ids.stride(0), rows) for ids, rows in selections if ids is not None])
    if tables:
        ids = tables[0].ids
        count = ids.shape[0]
        launch(
            check_ids_kernel, blocks(count, _TILE.rows), _TILE, ids, tables, count, _TILE.rows, asserts=True
        )


def check_sets(spans: Tensor, members: Tensor, candidates: int) -> None:
    arguments = spans, members, members.shape[0], candidates, _TILE.rows
    launch(check_sets_kernel, spans.shape[0], _TILE, spans, *arguments, asserts=True)
