"""Queries: the two known parts of B triples, folded once and ready to meet candidates."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import ops
from ..ops import Form
from . import chunks
from .rows import Expression, Rows

#: Gets the arguments that all sweep ops start with, for some of the queries, and those queries' positions.
#: Returns tensors with one row for each of them.
Reduction = Callable[[tuple[Any, ...], slice | Tensor], tuple[Tensor, ...]]


class Query(ABC):
    @abstractmethod
    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        """``(B, K)`` scores of each query's own candidates: ``(B, K)`` ids, or B K rows in order."""

    @abstractmethod
    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        """Run all queries against all rows of the tables; return the reduction's rows in query order."""

    def sweep(self, candidates: Sequence[Tensor]) -> Tensor:
        """``(B, N)`` scores."""
        return self.reduce(candidates, lambda arguments, _: (ops.sweep(*arguments),))[0]


class Fused(Query):
    """Queries that a kernel scores."""

    def __init__(self, form: Form, rows: Expression, weights: Tensor | None = None) -> None:
        self.form, self.rows, self.weights = form, rows, weights

    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        rows, tables = self.rows, [candidate.table for candidate in candidates]
        return ops.paired(
            rows.operands, tables, self.weights, rows.operand_ids, candidates[0].ids, rows.program, *self.form
        )

    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        queries = self.rows.gather() if isinstance(self.rows, Rows) else self.rows.evaluate()
        return reduction((queries, list(candidates), self.weights, *self.form), slice(None))


class Dot(Fused):
    """``<q, e>``."""

    def __init__(self, rows: Expression) -> None:
        super().__init__(Form("dot"), rows)


def reduce_given(
    queries: int, candidates: int, scores: Callable[[slice], Tensor], reduction: Reduction
) -> tuple[Tensor, ...]:
    """Reduce scores that no kernel makes, a bounded number of rows at a time."""

    def reduce(chunk: slice) -> tuple[Tensor, ...]:
        return reduction((scores(chunk), [], None, *Form("given")), chunk)

    parts = chunks.recomputed(reduce, chunks.slices(queries, candidates))
    return tuple([chunks.join([part[i] for part in parts]) for i in range(len(parts[0]))])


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
        tables, ids, size = [rows.table for rows in candidates], candidates[0].ids, self.queries.shape[0]
        count = (tables[0].shape[0] if ids is None else ids.numel()) // size if size else 1
        width = sum([rows.width for rows in candidates])

        def scores(chunk: slice) -> Tensor:
            if ids is None:
                own = [table[chunk.start * count : chunk.stop * count] for table in tables]
            else:
                own = [Rows(table, ids[chunk]).gather() for table in tables]
            queries = self.queries[chunk]
            rows = chunks.join(own, -1).to(queries.dtype).view(queries.shape[0], count, width)
            return self.formula(queries, rows).to(queries.dtype)

        return chunks.join(chunks.recomputed(scores, chunks.slices(size, count * (width + self.pair_width))))

    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        rows = chunks.join(list(candidates), -1).to(self.queries.dtype).unsqueeze(0)

        def scores(chunk: slice) -> Tensor:
            queries = self.queries[chunk]
            columns = chunks.slices(rows.shape[1], queries.shape[0] * self.pair_width)
            parts = chunks.recomputed(lambda some: self.formula(queries, rows[:, some]), columns)
            return chunks.join(parts, 1).to(queries.dtype)

        return reduce_given(self.queries.shape[0], rows.shape[1], scores, reduction)
