"""Queries laid out for a thin sweep, in which each thread loads a few columns of its own rows.

In a table, a warp would touch 32 cache lines for each such load. So each block of queries is copied into
*bands* of those few columns, where neighbouring threads' loads follow each other.
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import TILES, Tile, blocks, launch
from .rows import Operand, Rows

(_TILE,) = TILES["halves"]


@triton.jit(do_not_specialize=["count"])
def band_kernel(
    out: tl.tensor,
    queries: Operand,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    BAND: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The last row repeats up to a whole block."""
    b = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    row = queries.table + tl.minimum(b, count - 1) * queries.stride
    own = out + b // BLOCK * (BLOCK * ((WIDTH + BAND - 1) // BAND * BAND)) + b % BLOCK * BAND
    for start in range(0, WIDTH, COLUMNS):
        at = start + tl.arange(0, COLUMNS)[None, :]
        tl.store(own + at // BAND * (BAND * BLOCK) + at % BAND, tl.load(row + at, at < WIDTH), at < WIDTH)


def in_bands(queries: Operand, tile: Tile) -> Tensor:
    count, width = queries.table.shape
    out = queries.table.new_empty(
        blocks(count, tile.rows) * tile.rows, blocks(width, tile.columns) * tile.columns
    )
    sizes = count, width, tile.columns, tile.rows, _TILE.rows, _TILE.columns
    launch(band_kernel, len(out) // _TILE.rows, _TILE, out, out, queries, *sizes)
    return out


@triton.jit
def block_rows(bands: Operand, first: tl.tensor, F: tl.constexpr) -> Rows:
    """The block of queries from ``first`` on."""
    row = tl.arange(0, F.tile.rows)[:, None]
    start = bands.table + first * bands.stride + row * F.tile.columns
    return Rows((first + row,), (start,), (tl.full(row.shape, 1, tl.int1),))
