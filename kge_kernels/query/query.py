"""Queries: the two known parts of B triples, combined once and ready to meet candidates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import ops
from ..definitions.arguments import Sweep
from ..ops import Form, chunks
from ..ops.checks import widen
from ..ops.chunks import Piece
from .rows import Expression, Rows, concat, constant, split_rows

#: Gets the sweep of some of the queries, and those queries' positions.
#: Returns tensors with one row for each of them.
Reduction = Callable[[Sweep, Piece], tuple[Tensor, ...]]


class Query(ABC):
    @abstractmethod
    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        """``(B, K)`` scores of each query's own candidates: ``(B, K)`` ids, or B K rows in order."""

    @abstractmethod
    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        """Run all queries against all rows of the tables; return the reduction's rows in query order."""

    def sweep(self, candidates: Sequence[Tensor]) -> Tensor:
        """``(B, N)`` scores."""

        def scores(x: Sweep, _: Piece) -> tuple[Tensor]:
            return (x.queries if x.form.name == "given" else ops.sweep(*x.flat()),)

        return self.reduce(candidates, scores)[0]


class Fused(Query):
    """Queries that an op scores. A projecting form takes each query's row of ``weights``, by its id."""

    def __init__(
        self, form: Form, rows: Expression, weights: Tensor | None = None, relation_ids: Tensor | None = None
    ) -> None:
        if relation_ids is not None and relation_ids.shape[0] == 1:
            relation_ids = relation_ids.expand(rows.size)
        self.form, self.rows, self.weights, self.relation_ids = form, rows, weights, relation_ids

    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        rows, tables = self.rows, [candidate.table for candidate in candidates]
        return ops.paired(
            rows.operands,
            tables,
            self.weights,
            rows.operand_ids,
            candidates[0].ids,
            rows.program,
            *self.form,
            self.relation_ids,
        )

    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        return reduction(self.arguments(candidates), slice(None))

    def arguments(self, candidates: Sequence[Tensor]) -> Sweep:
        return Sweep(self.rows.gather(), list(candidates), self.weights, self.relation_ids, self.form)


class Dot(Fused):
    """``<q, e>``."""

    def __init__(self, rows: Expression) -> None:
        super().__init__(Form("dot"), rows)


def row_sums(x: Expression, like: Rows) -> Tensor:
    """The ``(B, 1)`` sums of rows that are as wide as ``like``, in one kernel."""
    ones = constant(1.0, like.width, like).table
    return Dot(x).paired([Rows(ones, ones.new_zeros(1, dtype=torch.int64).expand(x.size))])


def reduce_given(
    queries: int,
    candidates: int,
    scores: Callable[[Piece], Tensor],
    reduction: Reduction,
    like: Tensor,
) -> tuple[Tensor, ...]:
    """Reduce scores that no kernel makes, a bounded number of rows at a time."""

    def reduce(chunk: Piece) -> tuple[Tensor, ...]:
        return reduction(Sweep.given(scores(chunk)), chunk)

    parts = chunks.recomputed(reduce, chunks.cut(queries, candidates, like))
    return tuple([chunks.rejoin([part[i] for part in parts], queries) for i in range(len(parts[0]))])


def candidates_each(candidates: Sequence[Rows], queries: int) -> int:
    ids = candidates[0].ids
    if ids is not None:
        return ids.shape[1] if ids.ndim == 2 else 1
    return candidates[0].table.shape[0] // queries if queries else 1


class Unfused(Query):
    """Queries that a PyTorch formula scores, in bounded chunks: the way of activations without a kernel.

    ``formula(q, e)`` maps ``(b, width)`` queries and ``(b or 1, n, width)`` candidates to ``(b, n)`` scores,
    and holds about ``pair_width`` elements for each pair.
    """

    def __init__(
        self, rows: Expression, formula: Callable[[Tensor, Tensor], Tensor], pair_width: int
    ) -> None:
        self.queries, self.formula, self.pair_width = rows.evaluate(), formula, pair_width

    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        count, width = candidates_each(candidates, self.queries.shape[0]), sum([c.width for c in candidates])
        pieces = chunks.cut(self.queries.shape[0], count * (width + self.pair_width), self.queries)
        queries, own = chunks.split(self.queries, pieces), []
        # The compiler would fix the batch size of slices that a comprehension captures.
        for rows in candidates:
            own.append(split_rows(rows, pieces, count))

        def scores(i: int) -> Tensor:
            rows = widen(concat(*[parts[i] for parts in own]).gather())
            rows = rows.view(queries[i].shape[0], count, width)
            return self.formula(queries[i], rows).to(self.queries.dtype)

        return chunks.rejoin(chunks.recomputed(scores, list(range(len(pieces)))), self.queries.shape[0])

    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        rows = chunks.join(list(candidates), -1).to(self.queries.dtype).unsqueeze(0)

        def scores(chunk: Piece) -> Tensor:
            queries = self.queries[chunk]
            columns = chunks.columns(rows.shape[1], queries.shape[0], self.pair_width, rows)
            parts = chunks.recomputed(lambda some: self.formula(queries, rows[:, some]), columns)
            return chunks.join(parts, 1).to(queries.dtype)

        return reduce_given(self.queries.shape[0], rows.shape[1], scores, reduction, rows)


class Mapped(Query):
    """Another query's scores, passed through an elementwise function."""

    def __init__(self, base: Query, function: Callable[[Tensor], Tensor]) -> None:
        self.base, self.function = base, function

    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        return self.function(self.base.paired(candidates))

    def sweep(self, candidates: Sequence[Tensor]) -> Tensor:
        return self.function(self.base.sweep(candidates))

    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        def reduce(sweep: Sweep, positions: Piece) -> tuple[Tensor, ...]:
            queries = sweep.queries
            if not sweep.candidates:
                # These are scores, and so a chunk already.
                return reduction(Sweep.given(self.function(queries)), positions)

            def scores(chunk: Piece) -> Tensor:
                return self.function(ops.sweep(*sweep.part(chunk).flat()))

            return reduce_given(queries.shape[0], candidates[0].shape[0], scores, reduction, queries)

        return self.base.reduce(candidates, reduce)
