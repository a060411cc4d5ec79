"""The sweep skeleton: B queries against the same N candidates.

A program holds a block of queries and walks a span of the candidates. The form makes each tile's scores and
the reduction consumes them; the two meet nowhere else. Work is split over candidates and never over columns,
so a pair's score does not depend on its tile.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..ops.forms import Form
from . import forms
from .checks import check_sets
from .constant import Constant
from .formula import Formula, Pairs, Scoring, Side, score
from .launch import SWEEP_CANDIDATES, Tile, blocks, dot_precision, launch, split, sweep_tile
from .rows import load, select
from .sets import Sets, as_mask, narrow, only, seek, take
from .tables import Table, operands, widths


class Block(NamedTuple):
    """A program's ``(queries, 1)`` positions, and which of them exist."""

    b: Any
    live: Any
    #: The number of its span, how many spans there are, the span's first candidate and the launch's.
    piece: Any
    pieces: Any
    first: Any
    begin: Any


class Scored(NamedTuple):
    """A tile. ``live`` is the word of the pairs that exist, and ``members`` that of each query's set."""

    scores: Any
    live: Any
    members: Any
    pairs: Any
    known: Any
    #: The candidate in the first lane; for a tile of targets, less than the span's first.
    position: Any


@triton.jit
def _no_state(arguments: tl.tuple, block: Block, F: tl.constexpr) -> tl.tuple:
    return ()


@triton.jit
def _no_result(state: tl.tuple, arguments: tl.tuple, block: Block, F: tl.constexpr) -> None:
    pass


class Reduction(Constant):
    """Its ``arguments`` are a record of values or a record of records.

    In one that mixes the two, Triton 3.6 loses the inner constants, such as a stride of 1.
    """

    #: ``(state, Scored, arguments, Block, F)`` to the next state.
    consume: Any
    #: ``(arguments, Block, F)`` to the first state.
    start: Any = _no_state
    #: ``(state, arguments, Block, F)`` writes the span's result.
    finish: Any = _no_result
    #: Whether tiles of the block's ``arguments.targets`` lead the span. In them a query meets only its own.
    targets: bool = False
    #: Whether ``consume`` looks at the scores.
    scores: bool = True


@triton.jit(do_not_specialize=["count", "end"])
def sweep_kernel(
    queries: tl.tuple,
    candidates: tl.tuple,
    weights: tl.tensor,
    sets: Sets,
    arguments: tl.tuple,
    count: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    span: tl.tensor,
    F: tl.constexpr,
    REDUCTION: tl.constexpr,
) -> None:
    # Neighbouring programs share their candidates, which then come from the cache.
    query_blocks = (count + (F.tile.rows - 1)) // F.tile.rows
    piece = (tl.program_id(0) // query_blocks).to(tl.int64)
    first_query = (tl.program_id(0) % query_blocks).to(tl.int64) * F.tile.rows
    b = first_query + tl.arange(0, F.tile.rows)[:, None]
    first = begin + piece * span
    last = tl.minimum(first + span, end)
    block = Block(b, b < count, piece, tl.num_programs(0) // query_blocks, first, begin)

    q = select(queries, b, block.live)
    state = REDUCTION.start(arguments, block, F)
    if sets is not None:
        cursor, cursor_end = seek(sets, b, block.live, first)
    LANES: tl.constexpr = F.tile.others
    LEAD: tl.constexpr = max(F.tile.rows, LANES) if REDUCTION.targets else 0
    if REDUCTION.targets:
        own_target = tl.load(arguments.targets + b, block.live, -1).to(tl.int64)
    position = first - LEAD
    while position < last:
        lane, filled = tl.arange(0, LANES), tl.minimum(last - position, LANES)
        ids, exists, origin = position + lane, lane < filled.to(tl.int32), position
        live = tl.where(block.live, narrow(~(tl.full((), -2, tl.int64) << (filled - 1)), LANES), 0)
        if REDUCTION.targets:
            # The very instructions that score the other candidates score the targets, so they round alike.
            leading, query = position < first, first_query + position - (first - LEAD)
            wanted = (query + lane < count) & (query + lane < first_query + F.tile.rows)
            targets = tl.load(arguments.targets + query + lane, wanted, -1).to(tl.int64)
            exists = tl.where(leading, (targets >= 0) & (targets < arguments.candidates), exists)
            ids = tl.where(leading, targets, ids)
            own_lane = tl.where((own_target >= 0) & (own_target < arguments.candidates), b - query, -1)
            live = tl.where(leading, only(own_lane, LANES), live)
            origin = tl.where(leading, own_target - own_lane, position)
        members = narrow(tl.full((1, 1), 0, tl.int32), LANES)
        if sets is not None:
            members, cursor = take(sets, cursor, cursor_end, position, LANES)
        e = select(candidates, ids[:, None], exists[:, None])
        pairs = Pairs(q, e, as_mask(live, LANES), weights, candidates, origin)
        known = F.formula.measure(pairs, F)
        scores = score(pairs, known, F) if REDUCTION.scores else None
        state = REDUCTION.consume(
            state, Scored(scores, live, members, pairs, known, position), arguments, block, F
        )
        position += LANES
    REDUCTION.finish(state, arguments, block, F)


@triton.jit
def _given(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return load(pairs.q.starts[0] + pairs.origin + tl.arange(0, F.tile.others)[None, :], pairs.live)


GIVEN = Formula(_given)


@functools.lru_cache(maxsize=1024)
def _scoring(
    form: Form, row_widths: tuple[int, ...], filters: int, dtype: torch.dtype, tile: Tile, precision: str
) -> Scoring:
    if form.name == "given":
        return Scoring(GIVEN, Side(), Side(), dtype, tile, sweep=True)
    query, candidate = forms.table_row(row_widths[:1]), forms.table_row(row_widths[1:])
    return forms.scoring(form, query, candidate, filters, dtype, tile, precision)


class Sweep:
    """The arguments that all sweeps start with, ready to launch."""

    def __init__(
        self, queries: Tensor, candidates: list[Tensor], weights: Tensor | None, *fields: Any
    ) -> None:
        form, dtype = Form(*fields), queries.dtype
        self.queries, self.candidates = Table(queries), list(map(Table, candidates))
        self.weights = None if weights is None else weights.contiguous()
        self.count = candidates[0].shape[0] if candidates else queries.shape[1]
        work = forms.work_of(form) if candidates else "light"
        self.scoring = _scoring(
            form,
            widths([self.queries, *self.candidates]) if candidates else (),
            0 if weights is None else weights.shape[0],
            dtype,
            sweep_tile(work, queries, candidates, form.name == "slices"),
            dot_precision(dtype),
        )
        self.work = work
        self.sets: tuple[Tensor, Tensor] | None = None

    def with_sets(self, spans: Tensor | None, members: Tensor | None) -> "Sweep":
        if spans is not None and members is not None:
            check_sets(spans, members, self.count)
            self.sets = spans, members
        return self

    def spans(self, queries: int, candidates: int) -> tuple[int, int]:
        """Into how many spans, and of what length, a launch cuts the candidates."""
        query_blocks = blocks(queries, self.scoring.tile.rows)
        return split(candidates, SWEEP_CANDIDATES, query_blocks, self.queries.rows.device)

    def run(
        self,
        reduction: Reduction,
        arguments: tuple[Any, ...],
        rows: slice | None = None,
        ids: slice | None = None,
    ) -> None:
        """Reduce some rows of the queries against a range of the candidates; by default, all."""
        queries = self.queries if rows is None else self.queries.part(rows)
        begin, end = (0, self.count) if ids is None else (ids.start, ids.stop)
        count, tile, sets = queries.rows.shape[0], self.scoring.tile, None
        if self.sets is not None:
            spans, members = self.sets
            sets = Sets(spans if rows is None else spans[rows], members, members.shape[0])
        query = queries.operand()
        if not self.candidates:
            # The stride of given scores is no property of the model, so it gets no kernel of its own.
            query = query._replace(stride=queries.rows.stride(0))
        pieces, span = self.spans(count, end - begin)
        tables = (query,), operands(self.candidates) or (query,), self.weights
        arguments = *tables, sets, arguments, count, begin, end, span, self.scoring, reduction
        launch(sweep_kernel, blocks(count, tile.rows) * pieces, tile, queries.rows, *arguments)
