"""From a chunk's planes of coefficients to the gradients of its queries and of its candidates.

A program owns some rows of one side and some of their columns, and sums over a span of the other side. One
launch has the programs of both sides.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .constant import Constant
from .forms import expanded
from .forms.dot import accumulate
from .formula import Columns, Scoring, add_tuples, read_parts, write_parts
from .launch import Tile, blocks, choose_tile, launch, split
from .rows import read, select, write
from .tables import Table, operands, sinks

#: How many of the other side's rows are taken between two looks at the loop's end, or at a sparse plane.
_STRETCH = tl.constexpr(128)


class _Chunk(NamedTuple):
    planes: Any
    plane_step: Any
    own_step: Any
    other_step: Any


class _Owner(Constant):
    """Which side gets its gradient, and in what tiles."""

    queries: bool
    tile: Tile
    #: Where most pairs have no coefficients: a plane that is zero just for those.
    sparse: int | None
    #: ``_columns`` or ``_products``.
    contraction: Any


_owner = functools.cache(_Owner)


@triton.jit
def _share(
    number: tl.tensor,
    count: tl.tensor,
    others: tl.tensor,
    span: tl.tensor,
    CHUNKS: tl.constexpr,
    OWNER: tl.constexpr,
) -> tl.tuple:
    """The program's rows, their places in a sink, the number of its columns' chunk, and its span."""
    program = number.to(tl.int64)
    pieces = (others + span - 1) // span
    piece = program // CHUNKS % pieces
    own = program // CHUNKS // pieces * OWNER.tile.rows + tl.arange(0, OWNER.tile.rows)[:, None]
    chunk = number % CHUNKS
    return own, own < count, own * pieces + piece, chunk, piece * span, tl.minimum((piece + 1) * span, others)


@triton.jit
def _columns(
    program: tl.tensor,
    chunk: _Chunk,
    own_tables: tl.tuple,
    other_tables: tl.tuple,
    weights: tl.tensor,
    own_sinks: tl.tuple,
    count: tl.tensor,
    others: tl.tensor,
    span: tl.tensor,
    F: tl.constexpr,
    OWNER: tl.constexpr,
) -> None:
    """Tiles are ``(others, own, columns)``, which leaves the sum over the first axis within threads."""
    OWN: tl.constexpr = F.query if OWNER.queries else F.candidate
    OTHER: tl.constexpr = F.candidate if OWNER.queries else F.query
    COLUMNS: tl.constexpr = OWNER.tile.columns
    PLANES: tl.constexpr = F.formula.planes
    own, live, places, number, position, last = _share(
        program, count, others, span, (F.width + COLUMNS - 1) // COLUMNS, OWNER
    )
    at = number * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    rows = select(own_tables, own, live)
    mine = read_parts(rows, at, OWN, F.formula.lanes, 0)
    planes = chunk.planes + tl.trans(own) * chunk.own_step
    zeros = [tl.full((OWNER.tile.rows, COLUMNS // F.formula.lanes), 0, F.dtype) for part in mine]
    sums = zeros
    while position < last:
        stop = tl.minimum(position + _STRETCH, last)
        if OWNER.sparse is not None:
            ahead = position + tl.arange(0, _STRETCH)[:, None]
            telling = planes + tl.full((), OWNER.sparse, tl.int64) * chunk.plane_step
            coefficient = tl.load(telling + ahead * chunk.other_step, (ahead < stop) & tl.trans(live), 0.0)
            position = tl.min(tl.where(coefficient != 0, ahead, stop))
            stop = tl.minimum(position + OWNER.tile.others, stop)
        # Adding each stretch on its own keeps the rounding of a long sum small.
        stretch = zeros
        while position < stop:
            other = position + tl.arange(0, OWNER.tile.others)[:, None]
            # Past the end the last row repeats, with coefficients of zero.
            repeated = select(other_tables, tl.minimum(other, stop - 1), tl.full(other.shape, 1, tl.int1))
            theirs = read_parts(repeated, at, OTHER, F.formula.lanes, 1)
            pointers, mask = planes + other * chunk.other_step, (other < stop) & tl.trans(live)
            coefficients: tl.tuple = ()
            for _ in tl.static_range(PLANES):
                coefficients += (tl.load(pointers, mask, 0.0)[:, :, None],)
                pointers += chunk.plane_step
            if OWNER.queries:
                grads = F.formula.gradient(Columns(mine, theirs, at, weights), coefficients, F)[0]
            else:
                grads = F.formula.gradient(Columns(theirs, mine, at, weights), coefficients, F)[1]
            stretch = add_tuples(stretch, [tl.sum(grad, 0) for grad in grads])
            position += OWNER.tile.others
        sums = add_tuples(sums, stretch)
        position = stop
    write_parts(rows, own_sinks, places, at, sums, OWN, F.formula.lanes)


@triton.jit
def _products(
    program: tl.tensor,
    chunk: _Chunk,
    own_tables: tl.tuple,
    other_tables: tl.tuple,
    weights: tl.tensor,
    own_sinks: tl.tuple,
    count: tl.tensor,
    others: tl.tensor,
    span: tl.tensor,
    F: tl.constexpr,
    OWNER: tl.constexpr,
) -> None:
    """Plane k times the other side's rows. It belongs to the query's k-th vector; a candidate sums all k."""
    OWN: tl.constexpr = (F.query if OWNER.queries else F.candidate).vectors
    OTHER: tl.constexpr = F.candidate.part(0) if OWNER.queries else F.query.vectors
    VECTORS: tl.constexpr = OWN.width // F.e_width
    PROJECTED: tl.constexpr = F.direct is not None and F.q_vectors == 2
    PRECISION: tl.constexpr = F.precision
    COLUMNS: tl.constexpr = OWNER.tile.columns
    CHUNKS: tl.constexpr = (F.e_width + COLUMNS - 1) // COLUMNS
    own, live, places, number, position, last = _share(program, count, others, span, VECTORS * CHUNKS, OWNER)
    own_slice, at = number // CHUNKS, number % CHUNKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = at < F.e_width
    sums = tl.full((OWNER.tile.rows, COLUMNS), 0, F.dtype)
    row_sums = tl.full((OWNER.tile.rows, 1), 0, F.dtype)
    second_sums = row_sums
    # A candidate's second vector is in no product.
    multiplies = live if OWNER.queries or VECTORS == 1 else live & (own * 0 + own_slice == 0)
    STEPS: tl.constexpr = _STRETCH.value // OWNER.tile.others
    while position < last:
        # Triton pipelines this loop, but not a while loop.
        for step in range(OTHER.width // F.e_width * STEPS):
            other = position + step % STEPS * OWNER.tile.others + tl.arange(0, OWNER.tile.others)
            plane = chunk.planes + (own_slice + step // STEPS).to(tl.int64) * chunk.plane_step
            pointers = plane + own * chunk.own_step + other[None, :] * chunk.other_step
            coefficients = tl.load(pointers, multiplies & (other < last)[None, :], 0.0)
            theirs = select(other_tables, other[:, None], (other < last)[:, None])
            sums = accumulate(
                coefficients, read(theirs, step // STEPS * F.e_width + at, inside, OTHER), sums, PRECISION
            )
            if F.direct is not None and not PROJECTED:
                row_sums += tl.sum(coefficients, 1, keep_dims=True)
        if PROJECTED:
            # Own vectors i and j mix by the plane i + j after the side's first.
            first = own_slice + (expanded.QUERY_PLANE if OWNER.queries else expanded.CANDIDATE_PLANE)
            mixing = chunk.planes + first.to(tl.int64) * chunk.plane_step + own * chunk.own_step
            for step in range(STEPS):
                some = position + step * OWNER.tile.others + tl.arange(0, OWNER.tile.others)[None, :]
                factors = mixing + some * chunk.other_step
                row_sums += tl.sum(tl.load(factors, live & (some < last), 0.0), 1, keep_dims=True)
                if VECTORS == 2:
                    second = tl.load(factors + chunk.plane_step, multiplies & (some < last), 0.0)
                    second_sums += tl.sum(second, 1, keep_dims=True)
        position += _STRETCH
    rows = select(own_tables, own, live)
    if PROJECTED:
        sums += row_sums * read(rows, at, inside, OWN)
        if VECTORS == 2:
            sums += second_sums * read(rows, F.e_width + at, inside, OWN)
    elif F.direct is not None:
        # The L2 distance: the sum of c (own - other).
        sums = row_sums * read(rows, at, inside, OWN) - sums
    write(rows, own_sinks, places, own_slice * F.e_width + at, inside, sums, OWN)


@triton.jit(do_not_specialize=["count", "others", "q_programs"])
def contract_kernel(
    chunk: _Chunk,
    queries: tl.tuple,
    candidates: tl.tuple,
    weights: tl.tensor,
    q_sinks: tl.tuple,
    e_sinks: tl.tuple,
    count: tl.tensor,
    others: tl.tensor,
    q_span: tl.tensor,
    e_span: tl.tensor,
    q_programs: tl.tensor,
    F: tl.constexpr,
    QUERIES: tl.constexpr,
    CANDIDATES: tl.constexpr,
) -> None:
    """A side without gradients has neither an owner nor programs."""
    program = tl.program_id(0)
    if program < q_programs:
        if QUERIES is not None:
            QUERIES.contraction(
                program, chunk, queries, candidates, weights, q_sinks, count, others, q_span, F, QUERIES
            )
    elif CANDIDATES is not None:
        turned = _Chunk(chunk.planes, chunk.plane_step, chunk.other_step, chunk.own_step)
        program -= q_programs
        CANDIDATES.contraction(
            program, turned, candidates, queries, weights, e_sinks, others, count, e_span, F, CANDIDATES
        )


def _contract(
    planes: Tensor,
    queries: Sequence[Table],
    candidates: Sequence[Table],
    weights: Tensor | None,
    scoring: Scoring,
    work: str,
    sparse: int | None = None,
) -> None:
    tile, (_, count, others) = choose_tile(f"contraction {work}", planes), planes.shape
    products = work == "product"
    chunks = blocks(scoring.e_width if products else scoring.width, tile.columns)
    with contextlib.ExitStack() as stack:

        def side(own: Sequence[Table], rows: int, length: int, vectors: int) -> tuple[Any, Any, int, int]:
            """Its owner and sinks, the length of its spans, and its programs."""
            if all(table.grad is None for table in own):
                return None, None, 0, 0
            programs = blocks(rows, tile.rows) * chunks * vectors
            pieces, span = split(length, _STRETCH.value, programs, tile, planes.device)
            owner = _owner(own is queries, tile, sparse, _products if products else _columns)
            return owner, stack.enter_context(sinks(own, rows, pieces)), span, programs * pieces

        q_owner, q_sinks, q_span, q_programs = side(
            queries, count, others, scoring.q_vectors if products else 1
        )
        e_owner, e_sinks, e_span, e_programs = side(
            candidates, others, count, scoring.e_vectors if products else 1
        )
        tables = _Chunk(planes, *planes.stride()), operands(queries), operands(candidates), weights
        arguments = *tables, q_sinks, e_sinks, count, others, q_span, e_span, q_programs
        launch(contract_kernel, q_programs + e_programs, tile, planes, *arguments, scoring, q_owner, e_owner)


def contract(
    planes: Tensor,
    queries: list[Table],
    candidates: list[Table],
    weights: Tensor | None,
    scoring: Scoring,
    work: str,
) -> None:
    """``planes`` are ``(coefficients, queries, candidates)``. Adds to the tables' gradients."""
    _contract(planes, queries, candidates, weights, scoring, work)
    if scoring.formula is expanded.PLAIN:
        # At p = 2 only the first of the two coefficients matters, so the near pairs' plane is both.
        _contract(planes[1:].expand(2, -1, -1), queries, candidates, None, scoring.direct, "sparse", 0)
    elif scoring.direct is not None:
        near, slope = planes[expanded.FAR_PLANES.value :], 2 if scoring.formula is expanded.HYPERPLANE else 3
        _contract(near, queries, candidates, None, scoring.direct, "heavy sparse", slope)
