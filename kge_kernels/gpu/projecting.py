"""The sweep of the forms that project each candidate by the query's relation.

A program projects one tile of candidates for one relation, keeps the whole projected rows in registers, and
scores all of that relation's queries against them, as the paired skeleton would. So no projected table
exists. Backward stores the gradient of a bounded chunk of projected rows, from which a dot's contraction
makes those of the candidates and the matrices.

The grid follows from shapes alone. It has a *slot* for each relation, or for each query if those are fewer.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..definitions.arguments import Sweep as SweepArguments
from ..definitions.forms import Form
from . import forms
from .constant import Constant
from .contractions import contract
from .forms.dot import PRODUCT, accumulate
from .formula import Columns, Pairs, Scoring, Side, columns, score
from .groups import Groups, group, relations_at, rows_at
from .launch import (
    CHUNK_ELEMENTS,
    Tile,
    blocks,
    choose_tile,
    dot_precision,
    launch,
    padded,
    pieces,
    whole_tiles,
    within,
)
from .pairs import write_query_bias, write_query_parts
from .rows import Node, Operand, Rows, load, read, select
from .steps import WHOLE_ROW_STEPS
from .sweep import Matrix, Sweep
from .sweep_plan import Use
from .tables import Table, operands, sinks, widths, with_gradients

#: The most elements of the projected rows' gradient at a time.
_GRADIENT_ELEMENTS = 8 * CHUNK_ELEMENTS
_MOST_PROGRAMS = 1 << 30


class _Projection(Constant):
    #: The candidate's row, and the ordinary form that scores its projection.
    row: Node
    scoring: Scoring
    #: Whether the relation's row is a shift, which the activation follows.
    shifts: bool
    #: The steps in the weights from one of a matrix's inputs to the next, and likewise for its outputs.
    steps: tuple[int, int] | None
    #: The step that limits the projection's norm, if there is one.
    clamp: Any
    #: How many columns of the candidate are multiplied at once.
    inner: int


@functools.lru_cache(maxsize=1024)
def _projection(
    form: Form, table_widths: tuple[int, ...], width: int, dtype: torch.dtype, tile: Tile, precision: str
) -> _Projection:
    (name, _, limit), query = form.name.partition(":"), forms.table_row(table_widths[:1])
    row, ordinary = forms.table_row(table_widths[1:]), form._replace(name=name.split("_")[1])
    whole = tile._replace(rows=1, columns=max(16, triton.next_power_of_2(width)))
    held = Side((Node(width, held=True),))
    scoring = forms.scoring(ordinary, query, Node(width, operand=0), 0, dtype, whole)
    scoring = dataclasses.replace(scoring, candidate=held, precision=precision)
    clamp = None
    if limit:
        formula, _ = WHOLE_ROW_STEPS["clamp_norm"]
        clamp = Scoring(formula, held, held, dtype, whole, parameter=scoring.parameter, limit=float(limit))
    steps = None if name == "activated_dot" else (width, 1) if limit else (1, row.width)
    return _Projection(row, scoring, not name.endswith("distance"), steps, clamp, tile.columns)


@triton.jit
def _slot(groups: Groups, bounds: tl.tensor, slot: tl.tensor, count: tl.tensor, limit: tl.tensor) -> tl.tuple:
    """Its relation, and the range of its sorted queries. An idle slot names a relation that is in use."""
    first = tl.where(limit <= count, tl.load(bounds + slot, limit <= count, 0), slot)
    relation = tl.minimum(
        tl.maximum(relations_at(groups, tl.minimum(first, count - 1), count > 0), 0), limit - 1
    )
    leads = tl.where(limit <= count, relation, tl.load(bounds + relation)) == slot
    return relation, first, tl.where(leads, tl.load(bounds + relation + 1), first)


@triton.jit
def _inputs(e: Rows, own: tl.tensor, at: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """What the matrix multiplies, or else the projection itself, and its derivative."""
    ROW: tl.constexpr = P.row
    x, derivative = read(e, at, at < ROW.width, ROW), 1.0
    if P.shifts:
        x, derivative = P.scoring.activation(x + load(own + at, at < ROW.width), P.scoring.parameter)
        x = tl.where(at < ROW.width, x, 0.0)
    return x, derivative


@triton.jit
def _project(e: Rows, weights: Operand, relation: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The projection, before any clamp."""
    F: tl.constexpr = P.scoring
    PRECISION: tl.constexpr = F.precision
    own, at = weights.table + relation * weights.stride, tl.arange(0, F.tile.columns)[None, :]
    if P.steps is None:
        projected = _inputs(e, own, at, P)[0]
    else:
        projected = tl.full((F.tile.others, F.tile.columns), 0, F.dtype)
        for start in range(0, P.row.width, P.inner):
            inner = start + tl.arange(0, P.inner)
            offsets = inner[:, None] * P.steps[0] + at * P.steps[1]
            inside = (inner[:, None] < P.row.width) & (at < F.e_width)
            matrix = load((weights.table if P.shifts else own) + offsets, inside)
            projected = accumulate(_inputs(e, own, inner[None, :], P)[0], matrix, projected, PRECISION)
        # An infinite input times the zeros past the end is NaN.
        projected = tl.where(at < F.e_width, projected, 0.0)
    return projected


@triton.jit
def _held(tile: tl.tensor) -> Rows:
    return Rows((), (tile,), ())


@triton.jit(do_not_specialize=["count", "limit", "width"])
def projecting_kernel(
    scores: Matrix,
    queries: tl.tuple,
    candidates: tl.tuple,
    weights: Operand,
    groups: Groups,
    bounds: tl.tensor,
    q_sinks: tl.tuple,
    planes: Matrix,
    plane_ids: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    width: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Stores the ``scores``. With ``planes`` those are the scores' gradient, and it runs backward.

    The planes have a row for each slot and each column of the projection, which ``plane_ids`` then names
    by relation and column.
    """
    F: tl.constexpr = P.scoring
    CLAMP: tl.constexpr = P.clamp
    tiles = (width + (F.tile.others - 1)) // F.tile.others
    slot, tile = (tl.program_id(0) // tiles).to(tl.int64), (tl.program_id(0) % tiles).to(tl.int64)
    relation, position, last = _slot(groups, bounds, slot, count, limit)
    n, at = tile * F.tile.others + tl.arange(0, F.tile.others)[:, None], tl.arange(0, F.tile.columns)[None, :]
    total = tl.full((F.tile.others, F.tile.columns), 0, F.dtype)
    if position < last:
        # Rows past the end repeat the last.
        e, live = select(candidates, tl.minimum(n, width - 1), tl.full(n.shape, 1, tl.int1)), n < width
        raw = _project(e, weights, relation, P)
        projected = raw
        if CLAMP is not None:
            clamped = CLAMP.formula.measure(
                Pairs(_held(raw), _held(raw), live, None, None, None, None), CLAMP
            )
            projected = CLAMP.formula.value(Columns((raw,), (), at, None), clamped, CLAMP)
        while position < last:
            b = rows_at(groups, position, position < last) + tl.full((1, 1), 0, tl.int64)
            pairs = Pairs(select(queries, b, b >= 0), _held(projected), live, None, None, None, None)
            known, place = F.formula.measure(pairs, F), scores.start + b * scores.stride + n
            if planes is None:
                tl.store(place, score(pairs, known, F), live)
            else:
                grad = tl.load(place, live, 0.0)
                q_parts, e_parts, _ = columns(pairs, 0, F)
                coefficients = F.formula.coefficients(pairs, known, grad, F)
                q_grads, e_grads = F.formula.gradient(Columns(q_parts, e_parts, at, None), coefficients, F)
                total += e_grads[0]
                write_query_parts(pairs, q_sinks, b * tiles + tile, at, q_grads, F)
                write_query_bias(pairs, q_sinks, b * tiles + tile, grad, F)
            position += 1
        if planes is not None and CLAMP is not None:
            step = Pairs(_held(raw), _held(total), live, None, None, None, None)
            factors = CLAMP.formula.coefficients(step, clamped, None, CLAMP)
            total = CLAMP.formula.gradient(Columns((raw,), (total,), at, None), factors, CLAMP)[0][0]
        if planes is not None and P.shifts:
            tl.static_assert(P.steps is None, "a layer after the shift has no backward here")
            total *= _inputs(e, weights.table + relation * weights.stride, at, P)[1]
    if planes is not None:
        # The rows are padded to whole tiles.
        tl.store(planes.start + (slot * F.e_width + at) * planes.stride + n, total, at < F.e_width)
        if tile == 0:
            tl.store(plane_ids + slot * F.e_width + at, relation * F.e_width + at, at < F.e_width)


class ProjectingSweep:
    """It only stores scores, which the reductions then take as ``given``."""

    def __init__(self, x: SweepArguments) -> None:
        assert x.weights is not None and x.relation_ids is not None
        self.queries, self.candidates = Table(x.queries), list(map(Table, x.candidates))
        self.form, self.weights, self.relation_ids = x.form, x.weights.contiguous(), x.relation_ids
        self.count = x.candidates[0].shape[0]
        self.width = (x.queries.shape[1] - x.form.query_bias) // (2 if x.form.name == "layer_hidden" else 1)
        #: The last rows that were grouped. A loss's backward takes them again.
        self._grouped: tuple[slice | None, Any] = None, None

    def _slots(self, rows: slice) -> int:
        return min(rows.stop - rows.start, len(self.weights))

    def _launch(self, tile: Tile, scores: Tensor, rows: slice, ids: slice, *backward: Any) -> None:
        if self._grouped[0] != rows:
            self._grouped = rows, group(scores, self.relation_ids[rows], len(self.weights), bounded=True)
        tables = [self.queries.part(rows), *[table.part(ids) for table in self.candidates]]
        plan = _projection(self.form, widths(tables), self.width, scores.dtype, tile, dot_precision(scores))
        sources = operands(tables[:1]), operands(tables[1:]), Table(self.weights).operand(), *self._grouped[1]
        sizes = scores.shape[0], len(self.weights), scores.shape[1]
        arguments = Matrix(scores, scores.stride(0)), *sources, *backward, *sizes, plan
        launch(projecting_kernel, self._slots(rows) * blocks(sizes[2], tile.others), tile, scores, *arguments)

    def store(self, out: Tensor, rows: slice, ids: slice) -> None:
        """The scores of a rectangle."""
        tile = choose_tile("projecting", out, self.width)
        for some in pieces(ids, whole_tiles(_MOST_PROGRAMS // max(1, self._slots(rows)))):
            self._launch(tile, out[:, within(some, ids)], rows, some, None, None, None)

    def add_gradients(
        self, grads: list[Tensor], slots: list[int], grad: Tensor, rows: slice, ids: slice
    ) -> None:
        """Add to the zeroed ``grads``, given the gradient of a rectangle's scores."""
        if not grad.numel() or not len(self.weights):
            return
        tables = with_gradients(
            [self.queries, *self.candidates, Table(self.weights)], grads, slots, blank=False
        )
        (queries, *candidates, weights), k = tables, self.width
        # A contraction takes each output's weights as a row, and TransR stores them as a column.
        turned = self.form.name.startswith("clamped_distance")
        matrices = weights.rows.unflatten(1, (-1, k)).mT.contiguous() if turned else weights.rows
        sums = (
            matrices.new_zeros(matrices.shape, dtype=grad.dtype)
            if turned and weights.grad is not None
            else weights.grad
        )

        tile, height = choose_tile("projecting gradient", grad, k), self._slots(rows) * k
        # In deterministic mode each tile also keeps a share for each query.
        room = _GRADIENT_ELEMENTS // max(height, len(grad) * k // tile.others)
        plane_ids = self.relation_ids.new_empty(height, dtype=torch.int64)
        for some in pieces(ids, whole_tiles(room)):
            own, planes = grad[:, within(some, ids)], padded(grad, slice(0, height), some)
            with sinks(
                [queries.part(rows)], len(own), blocks(own.shape[1], tile.others), spread=False
            ) as q_sinks:
                self._launch(tile, own, rows, some, q_sinks, Matrix(planes, planes.stride(0)), plane_ids)
            parts = [table.part(some) for table in candidates]
            if self.form.name == "activated_dot":
                _add_shift_gradients(planes, plane_ids, parts, sums)
            else:
                d = sum(widths(parts))
                outputs = Table(matrices.view(-1, d), plane_ids, None if sums is None else sums.view(-1, d))
                dot = _dot(widths(parts), grad.dtype, dot_precision(grad))
                contract(planes[None], [outputs], parts, None, dot, "product")
            # The next chunk must find these freed.
            del planes
        if turned and weights.grad is not None and sums is not None:
            weights.grad.unflatten(1, (-1, k)).add_(sums.mT)


@functools.lru_cache(maxsize=1024)
def _dot(table_widths: tuple[int, ...], dtype: torch.dtype, precision: str) -> Scoring:
    sides = [
        Side((row,), vectors=row)
        for row in (Node(sum(table_widths), operand=0), forms.table_row(table_widths))
    ]
    return Scoring(PRODUCT, sides[0], sides[1], dtype, Tile(1, 1, 1), precision=precision)


def _add_shift_gradients(
    planes: Tensor, plane_ids: Tensor, candidates: list[Table], shifts: Tensor | None
) -> None:
    if shifts is not None:
        shifts.view(-1).index_add_(0, plane_ids, planes.sum(1))
    sums = planes.unflatten(0, (-1, sum(widths(candidates)))).sum(0)
    for table, own in zip(candidates, sums.split(widths(candidates)), strict=True):
        if table.grad is not None:
            table.grad.add_(own.T)


def any_sweep(x: SweepArguments, use: Use) -> Sweep | ProjectingSweep:
    return Sweep(x, use) if x.relation_ids is None else ProjectingSweep(x)


def reduce_ordinarily(
    reduce: Callable[..., None], x: SweepArguments, results: list[Tensor], *each: Tensor | None
) -> None:
    """Call ``reduce(x, *results, *each)``, where all tensors have a row for each query.

    For a projecting form it gets ``given`` scores instead, some of the queries at a time.
    """
    if x.relation_ids is None:
        return reduce(x, *results, *each)
    ids, count = slice(0, x.candidates[0].shape[0]), len(x.queries)
    height, order = max(1, 2 * CHUNK_ELEMENTS // whole_tiles(ids.stop)), None
    tensors: list[Any] = [*results, *each]
    if count > height:
        # Then few relations have to project the table again.
        order = x.relation_ids.argsort(stable=True)
        x, tensors = x.part(order), [None if tensor is None else tensor[order] for tensor in tensors]
    problem, room = ProjectingSweep(x), padded(x.queries, slice(0, min(height, count)), ids)
    for rows in pieces(count, height):
        scores = room[: rows.stop - rows.start]
        problem.store(scores, rows, ids)
        reduce(
            SweepArguments.given(scores), *[None if tensor is None else tensor[rows] for tensor in tensors]
        )
    for result, in_order in zip(results, tensors if order is not None else (), strict=False):
        result[order] = in_order
