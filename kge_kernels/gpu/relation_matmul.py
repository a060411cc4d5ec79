"""The relation matmul skeleton: rows grouped by relation, times that relation's matrices.

Rows are sorted by relation on the device. The grids depend on shapes alone, so nothing waits for the host:
programs find their runs of equal relations themselves. A matrix is ``(slices, d, e)``; the kernels see it as
``(d, slices e)``.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .constant import Constant
from .forms.dot import accumulate
from .groups import Groups, bounds_of, group, relations_at, rows_at
from .launch import Tile, blocks, choose_tile, dot_precision, launch, load_as_vectors
from .rows import Operand, load, select
from .tables import Table

#: A relation's gradient is summed in pieces of at least this many rows, and a batch has at most so many.
_PIECE_ROWS = 256
_MOST_PIECES = 128


class _Shape(Constant):
    d: int
    e: int
    #: ``slices e``.
    wide: int
    transpose: bool
    tile: Tile
    precision: str

    @property
    def dtype(self) -> Any:
        return tl.float64 if self.precision == "ieee" else tl.float32


_shape = functools.lru_cache(maxsize=1024)(_Shape)


@triton.jit
def _offsets(i: tl.tensor, column: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return (column // S.e).to(tl.int64) * (S.d * S.e) + i.to(tl.int64) * S.e + column % S.e


@triton.jit(do_not_specialize=["count", "limit", "lanes"])
def relation_matmul_kernel(
    out: tl.tensor,
    x: Operand,
    matrices: Operand,
    groups: Groups,
    count: tl.tensor,
    limit: tl.tensor,
    lanes: tl.tensor,
    S: tl.constexpr,
) -> None:
    """``lanes`` programs share a block of sorted rows and a chunk of results, and take its runs in turn."""
    PRECISION: tl.constexpr = S.precision
    INNER: tl.constexpr = S.wide if S.transpose else S.d
    OUTER: tl.constexpr = S.d if S.transpose else S.wide
    CHUNKS: tl.constexpr = (OUTER + S.tile.others - 1) // S.tile.others
    program = tl.program_id(0)
    outer = program % CHUNKS * S.tile.others + tl.arange(0, S.tile.others)[None, :]
    place = tl.arange(0, S.tile.rows)
    positions = (program // CHUNKS // lanes).to(tl.int64) * S.tile.rows + place
    live = positions < count
    relations = relations_at(groups, positions, live)
    starts = live & ((place == 0) | (relations != relations_at(groups, positions - 1, live & (place > 0))))
    runs, run_count = tl.cumsum(starts.to(tl.int32), 0) - 1, tl.sum(starts.to(tl.int32))
    b = rows_at(groups, positions, live)[:, None]

    run = program // CHUNKS % lanes
    while run < run_count:
        relation = tl.sum(tl.where(starts & (runs == run), relations, 0), 0, keep_dims=True)[:, None]
        exists, own = (relation >= 0) & (relation < limit), (live & (runs == run))[:, None]
        rows, matrix = select((x,), b, own), matrices.table + relation * matrices.stride
        sums = tl.full((S.tile.rows, S.tile.others), 0, S.dtype)
        for start in range(0, INNER, S.tile.columns):
            inner = start + tl.arange(0, S.tile.columns)
            left = load(rows.starts[0] + inner[None, :], rows.valid[0] & (inner[None, :] < INNER))
            at = _offsets(outer, inner[:, None], S) if S.transpose else _offsets(inner[:, None], outer, S)
            right = load(matrix + at, exists & (inner[:, None] < INNER) & (outer < OUTER))
            sums = accumulate(left, right, sums, PRECISION)
        tl.store(out + b * OUTER + outer, sums, own & (outer < OUTER))
        run += lanes


def relation_matmul(
    out: Tensor,
    x: Tensor,
    matrices: Tensor,
    x_ids: Tensor | None,
    relation_ids: Tensor | None,
    slices: int,
    transpose: bool,
) -> None:
    count, relations = out.shape[0], matrices.shape[0]
    if not count:
        return
    groups, _ = group(relation_ids, relations, (x_ids, x.shape[0]))
    distinct = 1 if groups.stride == 0 else max(1, min(relations, count))
    kind = "relation matmul" if load_as_vectors(x, out) else "ragged relation matmul"
    tile = choose_tile(kind, out, count // distinct)
    d, wide = (out.shape[1], x.shape[1]) if transpose else (x.shape[1], out.shape[1])
    shape = _shape(d, wide // slices, wide, transpose, tile, dot_precision(out.dtype))
    row_blocks = blocks(count, tile.rows)
    # Twice the mean number of runs in a block: rare relations crowd together.
    lanes = min(tile.rows, count, 2 * blocks(distinct, row_blocks) if distinct > 1 else 1)
    arguments = (
        out,
        Table(x, x_ids).operand(),
        Table(matrices).operand(),
        groups,
        count,
        relations,
        lanes,
        shape,
    )
    launch(
        relation_matmul_kernel, row_blocks * lanes * blocks(out.shape[1], tile.others), tile, out, *arguments
    )


@triton.jit(do_not_specialize=["count", "relations", "span"])
def relation_outer_kernel(
    out: tl.tensor,
    spill: tl.tensor,
    factors: tl.tuple,
    groups: Groups,
    bounds: tl.tensor,
    count: tl.tensor,
    relations: tl.tensor,
    span: tl.tensor,
    S: tl.constexpr,
) -> None:
    """A program sums ``x y^T`` over one piece of a relation's rows, for one tile of the matrix.

    The sorted rows are cut at each new relation and at each multiple of ``span``. Pieces that start at such
    a multiple go to ``spill`` and the others to ``out``, so every element is stored once.
    """
    PRECISION: tl.constexpr = S.precision
    CHUNKS: tl.constexpr = (S.wide + S.tile.columns - 1) // S.tile.columns
    BANDS: tl.constexpr = (S.d + S.tile.rows - 1) // S.tile.rows
    program = tl.program_id(0)
    column = program % CHUNKS * S.tile.columns + tl.arange(0, S.tile.columns)[None, :]
    i = program // CHUNKS % BANDS * S.tile.rows + tl.arange(0, S.tile.rows)
    piece = (program // (CHUNKS * BANDS)).to(tl.int64)
    result = out + piece * (S.d * S.wide)
    if bounds is None:
        position, last = piece, piece + 1
    elif piece < relations:
        position = tl.load(bounds + piece)
        last = tl.minimum(tl.load(bounds + piece + 1), tl.maximum((position + span - 1) // span, 1) * span)
    else:
        result = spill + (piece - relations) * (S.d * S.wide)
        position = (piece - relations + 1) * span
        relation = relations_at(groups, position, position < count)
        last = tl.load(bounds + relation + 1, (relation >= 0) & (relation < relations), 0)
        last = tl.minimum(last, position + span)

    sums = tl.full((S.tile.rows, S.tile.columns), 0, S.dtype)
    while position < last:
        positions = position + tl.arange(0, S.tile.others)[:, None]
        rows = select(factors, rows_at(groups, positions, positions < last), positions < last)
        x = load(rows.starts[0] + i[None, :], rows.valid[0] & (i[None, :] < S.d))
        y = load(rows.starts[1] + column, rows.valid[1] & (column < S.wide))
        sums = accumulate(tl.trans(x), y, sums, PRECISION)
        position += S.tile.others
    tl.store(result + _offsets(i[:, None], column, S), sums, (i[:, None] < S.d) & (column < S.wide))


def relation_outer(
    out: Tensor,
    x: Tensor,
    y: Tensor,
    x_ids: Tensor | None,
    y_ids: Tensor | None,
    relation_ids: Tensor | None,
    slices: int,
) -> None:
    count, relations = (x if x_ids is None else x_ids).shape[0], out.shape[0]
    if not count:
        out.zero_()
        return
    factors = Table(x, x_ids), Table(y, y_ids)
    groups, bounds = group(relation_ids, relations, (x_ids, x.shape[0]), (y_ids, y.shape[0]))
    span = spills = 0
    if groups.relations is not None:
        bounds = bounds_of(groups, relations) if bounds is None else bounds
        span = max(_PIECE_ROWS, blocks(count, _MOST_PIECES))
        spills = blocks(count, span) - 1
    spill = out.new_empty(spills, out.shape[1]) if spills else out

    tile = choose_tile("relation outer", out)
    shape = _shape(x.shape[1], y.shape[1] // slices, y.shape[1], False, tile, dot_precision(out.dtype))
    programs = (relations + spills) * blocks(shape.d, tile.rows) * blocks(shape.wide, tile.columns)
    arguments = out, spill, tuple(map(Table.operand, factors)), groups, bounds, count, relations, span, shape
    launch(relation_outer_kernel, programs, tile, out, *arguments)
    if spills:
        out.index_add_(0, groups.relations[span::span], spill)
