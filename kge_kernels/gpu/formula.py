"""What a form or a whole-row step gives to a skeleton, and the loop over columns that they share.

A formula sees a tile of pairs. In ``paired`` a value per pair is ``(pairs, 1)`` and a part of a row
``(pairs, columns)``; in a sweep they are ``(queries, candidates)`` and three-dimensional. Formulas only
broadcast, so each is written once. ``F`` is always the ``Scoring``.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .constant import Constant
from .launch import THIN, Tile, blocks
from .rows import Node, Rows, join_complex, read, split_complex, write


class Pairs(NamedTuple):
    q: Any
    e: Any
    live: Any
    weights: Any
    #: In a sweep: the candidates' operands, and what a live pair adds to its lane to get their id.
    candidates: Any = None
    origin: Any = None
    #: Where the rows of both sides lie split for tensor cores, if they do.
    halves: Any = None


class Columns(NamedTuple):
    """The parts of both rows at the columns ``at``, and zeros past each part's end."""

    q: Any
    e: Any
    at: Any
    weights: Any


@triton.jit
def measure_nothing(pairs: Pairs, F: tl.constexpr) -> tl.tuple:
    return ()


@triton.jit
def _pass_gradient(pairs: Pairs, known: tl.tuple, grad: tl.tensor, F: tl.constexpr) -> tl.tuple:
    return (grad,)


class Formula(Constant):
    #: ``(pairs, known, F)`` to scores. For a step: ``(Columns, known, F)`` to its result at those columns.
    value: Any
    #: ``(Columns, coefficients, F)`` to the gradients of the query's parts and of the candidate's.
    gradient: Any = None
    #: ``(pairs, F)`` to ``known``: sums over whole rows that the other functions need.
    measure: Any = measure_nothing
    #: ``(pairs, known, grad, F)`` to all that ``gradient`` must know of each pair: ``planes`` values.
    coefficients: Any = _pass_gradient
    planes: int = 1
    #: Takes the place of ``coefficients`` and ``gradient`` where parts do not meet column by column.
    backward: Any = None
    #: How many equal parts a query and a candidate have.
    parts: tuple[int, int] = (1, 1)
    #: 2 hands each part over as two tiles, real and imaginary.
    lanes: int = 1
    #: Its row in the launch table.
    work: str = "light"
    #: A distance's ``(Columns, known, F)`` to the components of the vector whose norm it takes.
    difference: Any = None

    @property
    def passes_gradient(self) -> bool:
        return self.coefficients is _pass_gradient and self.backward is None


class Side(Constant):
    """How the query's or the candidate's row is cut up."""

    parts: tuple[Node, ...] = ()
    bias: Node | None = None
    #: The columns that are split into halves.
    vectors: Any = None

    def part(self, i: int) -> Node:
        return self.parts[i]

    def count(self) -> int:
        return len(self.parts)


def cut(row: Node, widths: Sequence[int], bias: bool) -> Side:
    parts = [row.window(sum(widths[:i]), width) for i, width in enumerate(widths)]
    return Side(tuple(parts), row.window(row.width - 1, 1) if bias else None)


class Scoring(Constant):
    """A formula, with all else that is fixed when its kernel is compiled."""

    formula: Formula
    query: Side
    candidate: Side
    compute_dtype: torch.dtype
    tile: Tile
    #: Whether all of a tile's queries meet all of its candidates.
    sweep: bool = False
    #: A norm's p, an activation's slope or a Gaussian's factor.
    parameter: float = 0.0
    power: bool = False
    activation: Any = None
    #: The norm to which a step clamps.
    limit: float = 0.0
    filters: int = 0
    precision: str = "ieee"
    #: How many products of halves make a dot; 0 multiplies the rows where they lie.
    products: int = 0
    #: For a distance on tensor cores: how to score one candidate per query without them.
    direct: Any = None
    #: For a thin sweep: the query as it lies in bands.
    banded: Any = None

    @property
    def dtype(self) -> Any:
        return tl.float64 if self.compute_dtype == torch.float64 else tl.float32

    @property
    def eps(self) -> float:
        return torch.finfo(self.compute_dtype).eps

    @property
    def q_width(self) -> int:
        return self.query.parts[0].width

    @property
    def e_width(self) -> int:
        return self.candidate.parts[0].width

    @property
    def width(self) -> int:
        return max(part.width for part in self.query.parts + self.candidate.parts)

    @property
    def q_vectors(self) -> int:
        return self.query.vectors.width // self.e_width

    @property
    def e_vectors(self) -> int:
        return self.candidate.vectors.width // self.e_width

    @property
    def padded_width(self) -> int:
        return blocks(self.e_width, self.tile.columns) * self.tile.columns

    @property
    def slices(self) -> int:
        """How many vectors of the candidate's width the query's first part holds."""
        return self.q_width // self.e_width

    @property
    def pairs(self) -> int:
        return self.tile.rows * self.tile.others

    @property
    def swept(self) -> Side:
        """The query as the skeleton reads it. Contractions read it where it lies."""
        return self.banded or self.query

    @property
    def thin(self) -> bool:
        return self.sweep and self.tile.columns <= THIN


@triton.jit
def read_parts(
    rows: Rows, at: tl.tensor, SIDE: tl.constexpr, LANES: tl.constexpr, AXIS: tl.constexpr
) -> tl.tuple:
    """The side's tiles, with a new axis for the other side's rows unless ``AXIS`` is None."""
    parts: tl.tuple = ()
    for i in tl.static_range(SIDE.count()):
        tile = read(rows, at, at < SIDE.part(i).width, SIDE.part(i))
        parts += split_complex(tile) if LANES == 2 else (tile,)
    if AXIS is not None:
        parts = [tl.expand_dims(part, AXIS) for part in parts]
    return parts


@triton.jit
def write_parts(
    rows: Rows,
    sinks: tl.tuple,
    places: tl.tensor,
    at: tl.tensor,
    grads: tl.tuple,
    SIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    for i in tl.static_range(SIDE.count()):
        grad = join_complex(grads[2 * i], grads[2 * i + 1]) if LANES == 2 else grads[i]
        write(rows, sinks, places, at, at < SIDE.part(i).width, grad, SIDE.part(i))


@triton.jit
def _expand(rows: Rows, AXIS: tl.constexpr) -> Rows:
    starts = [tl.expand_dims(start, AXIS) for start in rows.starts]
    return Rows(rows.ids, starts, [tl.expand_dims(valid, AXIS) for valid in rows.valid])


@triton.jit
def columns(pairs: Pairs, start: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """The fields of ``Columns`` for one tile from ``start`` on, except the weights, which may be None."""
    QUERY: tl.constexpr = F.swept
    CANDIDATE: tl.constexpr = F.candidate
    at = start + tl.arange(0, F.tile.columns)[None, :]
    if F.thin:
        # Loading in three dimensions gives each thread its own queries. There are fewer elements of the
        # candidates than threads, so Triton has every thread load them all, past shared memory and barriers.
        q = read_parts(_expand(pairs.q, 1), at[None, :, :], QUERY, F.formula.lanes, None)
        e = read_parts(_expand(pairs.e, 0), at[None, :, :], CANDIDATE, F.formula.lanes, None)
    else:
        q = read_parts(pairs.q, at, QUERY, F.formula.lanes, 1 if F.sweep else None)
        e = read_parts(pairs.e, at, CANDIDATE, F.formula.lanes, 0 if F.sweep else None)
    return q, e, at


@triton.jit
def _add_terms(sums: tl.tensor, factors: tl.tuple, LARGEST: tl.constexpr) -> tl.tensor:
    """Where the sums are narrower than the terms, they take one column after another."""
    if factors[0].shape[-1] > sums.shape[-1]:
        halves = [split_complex(factor) for factor in factors]
        sums = _add_terms(sums, [half[0] for half in halves], LARGEST)
        sums = _add_terms(sums, [half[1] for half in halves], LARGEST)
    elif LARGEST:
        sums = tl.maximum(sums, factors[0], tl.PropagateNan.ALL)
    elif len(factors) == 2:
        sums = tl.fma(factors[0], factors[1], sums)
    else:
        sums += factors[0]
    return sums


@triton.jit
def total(
    pairs: Pairs, known: tl.tuple, TERM: tl.constexpr, F: tl.constexpr, LARGEST: tl.constexpr = False
) -> tl.tensor:
    """Each pair's sum, or largest, of ``TERM(Columns, known, F)``, which is zero past the rows' ends.

    A term may come as two factors. Every pair adds its columns in the same order, and threads exchange
    their sums only once.
    """
    LANES: tl.constexpr = 1 if F.thin else F.tile.columns // F.formula.lanes
    if F.sweep:
        sums = tl.full((F.tile.rows, F.tile.others, LANES), 0, F.dtype)
        known = [value[:, :, None] for value in known]
    else:
        sums = tl.full((F.pairs, LANES), 0, F.dtype)
    for start in tl.range(0, F.width, F.tile.columns, loop_unroll_factor=F.tile.unroll):
        q, e, at = columns(pairs, start, F)
        term = TERM(Columns(q, e, at, pairs.weights), known, F)
        factors = (term,) if isinstance(term, tl.tensor) else tl.broadcast(term[0], term[1])
        sums = _add_terms(sums, factors, LARGEST)
    AXIS: tl.constexpr = 2 if F.sweep else 1
    if LARGEST:
        # tl.max skips NaN, which the sum then brings back.
        result = tl.max(sums, AXIS) + tl.sum(tl.where(sums == sums, 0.0, sums), AXIS)
    else:
        result = tl.sum(sums, AXIS)
    return result if F.sweep else result[:, None]


@triton.jit
def add_tuples(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    sums: tl.tuple = ()
    for i in tl.static_range(len(a)):
        sums += (a[i] + b[i],)
    return sums


@triton.jit
def read_column(rows: Rows, column: tl.tensor, NODE: tl.constexpr) -> tl.tensor:
    at = column + tl.full((1, 1), 0, tl.int32)
    return read(rows, at, at >= 0, NODE)


@triton.jit
def score(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    """The formula's value, and the biases."""
    QUERY_BIAS: tl.constexpr = F.swept.bias
    CANDIDATE_BIAS: tl.constexpr = F.candidate.bias
    scores = F.formula.value(pairs, known, F)
    if CANDIDATE_BIAS is not None:
        bias = read_column(pairs.e, 0, CANDIDATE_BIAS)
        scores += tl.trans(bias) if F.sweep else bias
    if QUERY_BIAS is not None:
        scores += read_column(pairs.q, 0, QUERY_BIAS)
    return scores
