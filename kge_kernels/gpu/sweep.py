"""The sweep skeleton: B queries against the same N candidates.

A program holds a block of queries and walks a span of the candidates. The form makes each tile's scores and
the reduction consumes them; the two meet nowhere else. Work is split over candidates and never over columns,
so a pair's score does not depend on its tile.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..definitions.arguments import Sweep as SweepArguments
from . import halves
from .bands import block_rows, in_bands
from .constant import Constant
from .formula import Pairs, score
from .halves import Halves
from .launch import CHUNK_ELEMENTS, blocks, launch, pieces, split, whole_tiles, within
from .rows import select
from .sets import as_mask, mark, marked, narrow, only
from .sweep_plan import Use, plan_sweep
from .tables import Table, operands


class Block(NamedTuple):
    """A program's ``(queries, 1)`` positions, and which of them exist."""

    b: Any
    live: Any
    #: The number of its span, how many spans there are, the span's first candidate and the launch's.
    piece: Any
    pieces: Any
    first: Any
    begin: Any
    #: Whether this launch scores the targets.
    leading: Any


class Scored(NamedTuple):
    """A tile. ``live`` is the word of the pairs that exist, and ``members`` that of each query's set."""

    scores: Any
    live: Any
    members: Any
    pairs: Any
    known: Any
    #: The candidate in the first lane.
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
    #: Whether a launch for ``arguments.targets``, among ``arguments.candidates``, leads the others.
    targets: bool = False
    #: Whether ``consume`` looks at the scores.
    scores: bool = True


@triton.jit(do_not_specialize=["count", "end", "tiles", "leading"])
def sweep_kernel(
    queries: tl.tuple,
    candidates: tl.tuple,
    weights: tl.tensor,
    split_rows: Halves,
    words: tl.tensor,
    arguments: tl.tuple,
    count: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    tiles: tl.tensor,
    leading: tl.tensor,
    F: tl.constexpr,
    REDUCTION: tl.constexpr,
) -> None:
    """With ``leading``, the candidates are the block's own targets, and a query meets only its own.

    The very instructions that score the other candidates then score the targets, so they round alike.
    Nothing that differs between the two launches may therefore be specialised.
    """
    LANES: tl.constexpr = F.tile.others
    # Neighbouring programs share their candidates, which then come from the cache.
    query_blocks = (count + (F.tile.rows - 1)) // F.tile.rows
    piece = (tl.program_id(0) // query_blocks).to(tl.int64)
    first_query = (tl.program_id(0) % query_blocks).to(tl.int64) * F.tile.rows
    b = first_query + tl.arange(0, F.tile.rows)[:, None]
    span = tiles.to(tl.int64) * LANES
    first = begin + piece * span
    last = tl.where(leading != 0, first + span, tl.minimum(first + span, end))
    block = Block(b, b < count, piece, tl.num_programs(0) // query_blocks, first, begin, leading != 0)

    # Rows past the end repeat the last, so that no load needs a mask.
    own, lane = tl.minimum(b, count - 1), tl.arange(0, LANES)[:, None]
    q = (
        block_rows(queries[0], first_query, F)
        if F.thin
        else select(queries, own, tl.full(b.shape, 1, tl.int1))
    )
    state = REDUCTION.start(arguments, block, F)
    position = first
    while position < last:
        filled = tl.minimum(last - position, LANES)
        ids, origin = tl.minimum(position + lane, last - 1), position
        place = position - begin
        live = tl.where(block.live, narrow(~(tl.full((), -2, tl.int64) << (filled - 1)), LANES), 0)
        if REDUCTION.targets:
            leaders = tl.minimum(first_query + place + lane, count - 1)
            own_lane = b - first_query - place
            ids = tl.where(block.leading, _target(arguments, leaders), ids)
            place += tl.where(block.leading, halves.whole(end - begin, LANES) + first_query, 0)
            live = tl.where(block.leading, live & only(own_lane, LANES), live)
            origin = tl.where(block.leading, _target(arguments, own) - own_lane, position)
        members = narrow(tl.full((1, 1), 0, tl.int32), LANES)
        if words is not None:
            members = marked(words, own, position - begin, end - begin, LANES)
        e = select(candidates, ids, tl.full(lane.shape, 1, tl.int1))
        rows = None if split_rows is None else halves.at_rows(split_rows, first_query, place, F)
        pairs = Pairs(q, e, as_mask(live, LANES), weights, candidates, origin, rows)
        known = F.formula.measure(pairs, F) if REDUCTION.scores or F.formula.backward is None else ()
        scores = score(pairs, known, F) if REDUCTION.scores else None
        state = REDUCTION.consume(
            state, Scored(scores, live, members, pairs, known, position), arguments, block, F
        )
        position += LANES
    REDUCTION.finish(state, arguments, block, F)


@triton.jit
def _target(arguments: tl.tuple, b: tl.tensor) -> tl.tensor:
    """A bad id has failed an assertion by now."""
    return tl.minimum(tl.maximum(tl.load(arguments.targets + b).to(tl.int64), 0), arguments.candidates - 1)


class Matrix(NamedTuple):
    """One value for each pair of a launch."""

    start: Any
    stride: Any


@triton.jit
def pointers(matrix: Matrix, tile: Scored, block: Block) -> tl.tensor:
    """``matrix`` is any record with a start and a stride."""
    lanes = tl.arange(0, tile.pairs.live.shape[1])[None, :]
    # The shift adds zero, but keeps the compiler from holding every row's address across the sweep.
    stride = matrix.stride + (tile.position >> 62)
    return matrix.start + block.b * stride + (tile.position - block.begin) + lanes


@triton.jit
def _store(state: tl.tuple, tile: Scored, out: Matrix, block: Block, F: tl.constexpr) -> tl.tuple:
    tl.store(pointers(out, tile, block), tile.scores, tile.pairs.live)
    return state


_STORE = Reduction(_store)


class Sweep:
    """The arguments that all sweeps start with, ready to launch."""

    def __init__(self, x: SweepArguments, use: Use = "scores") -> None:
        queries, candidates, weights, _, form = x
        self.count = candidates[0].shape[0] if candidates else queries.shape[1]
        self.weights = None if weights is None else weights.contiguous()
        self.scoring, self.work = plan_sweep(form, queries, candidates, weights, use)
        self.queries, self.candidates = Table(queries), list(map(Table, candidates))
        self.sets: tuple[Tensor, Tensor] | None = None
        #: The last launch's bands and halves, each with what it covers. The next launch may take them again.
        self._banded: tuple[Any, Any] = None, None
        self._split: tuple[Any, Halves | None] = None, None

    def with_sets(self, spans: Tensor | None, members: Tensor | None) -> "Sweep":
        if spans is not None and members is not None:
            self.sets = spans, members
        return self

    def stretches(self, ids: slice) -> Iterable[slice]:
        """Parts of a range of the candidates, at least one, whose words and halves are bounded."""
        size = self.queries.rows.shape[0] // 8 if self.sets else 0
        size += halves.bytes_per_candidate(self.scoring) if self.scoring.products else 0
        length = whole_tiles(4 * CHUNK_ELEMENTS // size) if size else ids.stop
        return [ids] if ids.stop - ids.start <= length else pieces(ids, length)

    def store(self, out: Tensor, rows: slice, ids: slice) -> None:
        """The scores of a rectangle."""
        for some in self.stretches(ids):
            self.run(_STORE, Matrix(out[:, within(some, ids)], out.stride(0)), some, rows)

    def spans(self, queries: int, candidates: int) -> tuple[int, int]:
        """Into how many spans, and of what length, a launch cuts the candidates."""
        tile = self.scoring.tile
        return split(candidates, tile.others, blocks(queries, tile.rows), tile, self.queries.rows.device)

    def run(self, reduction: Reduction, arguments: Any, ids: slice, rows: slice | None = None) -> None:
        """Reduce some rows of the queries, or all, against a range of the candidates."""
        rows = rows or slice(0, len(self.queries.rows))
        queries = self.queries.part(rows)
        count, scoring, tile = queries.rows.shape[0], self.scoring, self.scoring.tile
        query, candidates = queries.operand(), operands(self.candidates)
        if not candidates:
            # The stride of given scores is no property of the model, so it gets no kernel of its own.
            query = query._replace(stride=queries.rows.stride(0))
        if scoring.thin:
            if self._banded[0] != rows:
                self._banded = rows, Table(in_bands(query, tile))
            query = self._banded[1].operand()
        leads = reduction.targets and ids.start == 0 and self.count > 0
        words = split_rows = None
        if self.sets is not None:
            spans, members = self.sets
            words = mark(spans[rows], members, self.count, ids)
        if scoring.products:
            if self._split[0] != (rows, ids):
                targets, self._split = arguments.targets if reduction.targets else None, (None, None)
                self._split = (rows, ids), halves.split(query, candidates, ids, targets, leads, scoring)
            split_rows = self._split[1]
        common = (query,), candidates or (query,), self.weights, split_rows, words, arguments, count
        launches = [(*self.spans(count, ids.stop - ids.start), 0)]
        if leads:
            launches.insert(0, (blocks(tile.rows, tile.others), tile.others, 1))
        for span_count, span, leading in launches:
            programs, sizes = (
                blocks(count, tile.rows) * span_count,
                (ids.start, ids.stop, span // tile.others, leading),
            )
            launch(sweep_kernel, programs, tile, queries.rows, *common, *sizes, scoring, reduction)
