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


def selections(*pairs: tuple[Tensor | None, int]) -> tuple[Operand, ...]:
    """Each pair is ids, all equally many, and the number of rows that they select from."""
    return tuple([Operand(ids, 0, ids, ids.stride(0), rows) for ids, rows in pairs if ids is not None])


def check_ids(*pairs: tuple[Tensor | None, int]) -> None:
    tables = selections(*pairs)
    if tables:
        ids = tables[0].ids
        count = ids.shape[0]
        launch(
            check_ids_kernel, blocks(count, _TILE.rows), _TILE, ids, tables, count, _TILE.rows, asserts=True
        )
