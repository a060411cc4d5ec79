"""The relation matmul skeleton: rows grouped by relation, times that relation's matrices.

Rows are sorted by relation on the device. The grids depend on shapes alone, so nothing waits for the host:
programs find their runs of equal relations themselves. A matrix is ``(slices, d, e)``; the kernels see it as
``(d, slices e)``.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .checks import prepare
from .constant import Constant
from .forms.dot import accumulate
from .groups import Groups, group, relations_at, rows_at
from .launch import Tile, blocks, choose_tile, dot_precision, launch, load_as_vectors
from .rows import Node, Operand, load, select, write
from .tables import Table, sinks, sums_of, with_gradients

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
    double: bool

    @property
    def dtype(self) -> Any:
        return tl.float64 if self.double else tl.float32

    def result(self) -> Node:
        return Node(self.d if self.transpose else self.wide, operand=0)


_shapes = functools.lru_cache(maxsize=1024)(_Shape)


def _shape(d: int, wide: int, slices: int, transpose: bool, tile: Tile, like: Tensor) -> _Shape:
    return _shapes(d, wide // slices, wide, transpose, tile, dot_precision(like), like.dtype == torch.float64)


@triton.jit
def _offsets(i: tl.tensor, column: tl.tensor, S: tl.constexpr) -> tl.tensor:
    return (column // S.e).to(tl.int64) * (S.d * S.e) + i.to(tl.int64) * S.e + column % S.e


@triton.jit(do_not_specialize=["count", "limit", "lanes"])
def relation_matmul_kernel(
    out: tl.tuple,
    out_sinks: tl.tuple,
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
        write(select(out, b, own), out_sinks, b, outer, outer < OUTER, sums, S.result())
        run += lanes


def _multiply(
    out: Table, x: Table, matrices: Tensor, groups: Groups, count: int, slices: int, transpose: bool
) -> None:
    """The products go the way of the gradient of ``out``."""
    if out.grad is None:
        return
    relations, width = matrices.shape[0], out.rows.shape[1]
    distinct = 1 if groups.stride == 0 else max(1, min(relations, count))
    kind = "relation matmul" if load_as_vectors(x.rows, out.grad) else "ragged relation matmul"
    tile = choose_tile(kind, out.grad, count // distinct)
    d, wide = (width, x.rows.shape[1]) if transpose else (x.rows.shape[1], width)
    row_blocks = blocks(count, tile.rows)
    # Twice the mean number of runs in a block: rare relations crowd together.
    lanes = min(tile.rows, count, 2 * blocks(distinct, row_blocks) if distinct > 1 else 1)
    sizes = count, relations, lanes, _shape(d, wide, slices, transpose, tile, out.grad)
    with sinks([out], count) as (sink,):
        # Finding a hub would compare all of a tile's rows with each other.
        tables = (out.operand(),), (sink._replace(hubs=None),), x.operand(), Table(matrices).operand()
        programs = row_blocks * lanes * blocks(width, tile.others)
        launch(relation_matmul_kernel, programs, tile, matrices, *tables, groups, *sizes)


def relation_products(
    outs: Sequence[Tensor],
    x: Tensor,
    matrices: Sequence[Tensor],
    x_ids: Tensor | None,
    relation_ids: Tensor | None,
    slices: Sequence[int],
    transposes: Sequence[bool],
) -> None:
    if count := outs[0].shape[0]:
        groups, _ = group(x, relation_ids, matrices[0].shape[0], (x_ids, x.shape[0]))
        for out, table, own, flip in zip(outs, matrices, slices, transposes, strict=True):
            _multiply(Table(out, grad=out, blank=True), Table(x, x_ids), table, groups, count, own, flip)


def relation_matmul(out: Tensor, x: Tensor, matrices: Tensor, *arguments: Any) -> None:
    x_ids, relation_ids, slices, transpose = arguments
    relation_products([out], x, [matrices], x_ids, relation_ids, [slices], [transpose])


@triton.jit(do_not_specialize=["count", "relations", "span", "shared"])
def relation_outer_kernel(
    out: tl.tensor,
    spill: tl.tensor,
    factors: tl.tuple,
    groups: Groups,
    bounds: tl.tensor,
    count: tl.tensor,
    relations: tl.tensor,
    span: tl.tensor,
    shared: tl.tensor,
    S: tl.constexpr,
) -> None:
    """A program adds ``x y^T`` over one piece of a relation's rows to one tile of the zeroed matrix.

    The sorted rows are cut at each new relation and at each multiple of ``span``. Pieces that start at such
    a multiple go to ``spill``, if there is one. A relation's only piece is stored, unless ``out`` is
    ``shared`` with another launch.
    """
    PRECISION: tl.constexpr = S.precision
    CHUNKS: tl.constexpr = (S.wide + S.tile.columns - 1) // S.tile.columns
    BANDS: tl.constexpr = (S.d + S.tile.rows - 1) // S.tile.rows
    program = tl.program_id(0)
    column = program % CHUNKS * S.tile.columns + tl.arange(0, S.tile.columns)[None, :]
    i = program // CHUNKS % BANDS * S.tile.rows + tl.arange(0, S.tile.rows)
    piece = (program // (CHUNKS * BANDS)).to(tl.int64)
    result, alone = out + piece * (S.d * S.wide), shared == 0
    if bounds is None:
        position, last = piece, piece + 1
    elif piece < relations:
        position, end = tl.load(bounds + piece), tl.load(bounds + piece + 1)
        last = tl.minimum(end, tl.maximum((position + span - 1) // span, 1) * span)
        alone &= last == end
    else:
        position = (piece - relations + 1) * span
        relation = relations_at(groups, position, position < count)
        last = tl.load(bounds + relation + 1, (relation >= 0) & (relation < relations), 0)
        last, alone = tl.minimum(last, position + span), piece < relations
        if spill is None:
            result = out + relation * (S.d * S.wide)
        else:
            result = spill + (piece - relations) * (S.d * S.wide)

    if position < last:
        sums = tl.full((S.tile.rows, S.tile.columns), 0, S.dtype)
        while position < last:
            positions = position + tl.arange(0, S.tile.others)[:, None]
            rows = select(factors, rows_at(groups, positions, positions < last), positions < last)
            x = load(rows.starts[0] + i[None, :], rows.valid[0] & (i[None, :] < S.d))
            y = load(rows.starts[1] + column, rows.valid[1] & (column < S.wide))
            sums = accumulate(tl.trans(x), y, sums, PRECISION)
            position += S.tile.others
        at, inside = result + _offsets(i[:, None], column, S), (i[:, None] < S.d) & (column < S.wide)
        if alone:
            tl.store(at, sums, inside)
        else:
            tl.atomic_add(at, sums, inside, sem="relaxed")


def _add_outer(
    out: Tensor, x: Table, y: Table, grouping: tuple[Groups, Tensor | None], slices: int, shared: bool
) -> None:
    (groups, bounds), relations = grouping, out.shape[0]
    count = (x.rows if x.ids is None else x.ids).shape[0]
    span = max(_PIECE_ROWS, blocks(count, _MOST_PIECES))
    more = 0 if bounds is None else blocks(count, span) - 1
    spill = (
        out.new_zeros(more, out.shape[1]) if more and torch.are_deterministic_algorithms_enabled() else None
    )
    tile = choose_tile("relation outer", out)
    shape = _shape(x.rows.shape[1], y.rows.shape[1], slices, False, tile, out)
    programs = (relations + more) * blocks(shape.d, tile.rows) * blocks(shape.wide, tile.columns)
    arguments = out, spill, (x.operand(), y.operand()), groups, bounds, count, relations, span, int(shared)
    launch(relation_outer_kernel, programs, tile, out, *arguments, shape)
    if spill is not None:
        out.index_add_(0, groups.relations[span::span], spill)


def relation_outer(
    out: Tensor,
    x: Tensor,
    y: Tensor,
    x_ids: Tensor | None,
    y_ids: Tensor | None,
    relation_ids: Tensor | None,
    slices: int,
) -> None:
    if not (x if x_ids is None else x_ids).shape[0]:
        return prepare(out, zeroed=[out])
    others, zeroed = [(x_ids, x.shape[0]), (y_ids, y.shape[0])], [] if relation_ids is None else [out]
    grouping = group(out, relation_ids, out.shape[0], *others, zeroed=zeroed, bounded=True)
    _add_outer(out, Table(x, x_ids), Table(y, y_ids), grouping, slices, shared=False)


def relation_products_backward(
    grads: Sequence[Tensor],
    slots: list[int],
    out_grads: Sequence[Tensor],
    x: Tensor,
    matrices: Sequence[Tensor],
    x_ids: Tensor | None,
    relation_ids: Tensor | None,
    slices: Sequence[int],
    transposes: Sequence[bool],
) -> None:
    count = out_grads[0].shape[0]
    if not count:
        return prepare(x, zeroed=grads)
    # The rows get a share of gradient from each product.
    tables = [Table(table, relation_ids) for table in matrices] + [Table(x, x_ids)] * len(matrices)
    tables = with_gradients(tables, grads, slots[1:] + slots[:1] * len(matrices))
    rows, relations = tables[-1], matrices[0].shape[0]
    grouping = group(x, relation_ids, relations, (x_ids, x.shape[0]), zeroed=sums_of(tables), bounded=True)
    for i, grad in enumerate(map(Table, out_grads)):
        if (total := tables[i].grad) is not None:
            left, right = (grad, rows) if transposes[i] else (rows, grad)
            _add_outer(total, left, right, grouping, slices[i], shared=slots.count(slots[1 + i]) > 1)
        _multiply(rows, grad, matrices[i], grouping[0], count, slices[i], not transposes[i])
