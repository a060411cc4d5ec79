"""Queries whose relation changes the candidates: project the table once per relation, and sweep its group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops import Form
from . import chunks
from .distinct import has_values, merge_copies
from .grouped_ops import GPU_CHUNKS_IN_A_PIECE, grouped_scores
from .projections import Projection, groups, may_wait
from .query import Query, Reduction, candidates_each, reduce_given
from .rows import Expression, Rows

#: Up to this share of a chunk, projecting every pair takes less time than a Python loop over relations.
_SMALL = 0.25


class Grouped(Query):
    """Queries of ``form`` that meet each candidate as projected by their row of ``relations``.

    ``pairwise`` gives the same scores without projecting, where a form can; it takes per-query candidates.
    """

    def __init__(
        self,
        form: Form,
        rows: Expression,
        projection: Projection,
        relations: Rows,
        weights: Sequence[Tensor] = (),
        pairwise: Query | None = None,
    ) -> None:
        self.form, self.rows, self.projection = form, rows, projection
        self.relations, self.weights, self.pairwise = relations, list(weights), pairwise

    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        if self.pairwise is not None:
            return self.pairwise.paired(candidates)
        size = self.relations.size
        count = candidates_each(candidates, size)
        if count == 1 or self._fits(count, 1):
            return self.projection.paired(self.form, self.rows, candidates, self.relations, self.weights)
        ids = candidates[0].row_ids().reshape(size, count)
        return self._scores(self.rows.gather(), [rows.table for rows in candidates], self.relations, ids)

    def sweep(self, candidates: Sequence[Tensor]) -> Tensor:
        if self._fits(candidates[0].shape[0], _SMALL):
            ids = Rows(candidates[0]).row_ids().expand(self.relations.size, -1)
            return self.paired([Rows(table, ids) for table in candidates]).view(ids.shape)
        return self._scores(self.rows.gather(), candidates, self.relations, None)

    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        count, table, ids = candidates[0].shape[0], self.relations.table, self.relations.ids
        if self._fits(count, _SMALL):
            return reduction((self.sweep(candidates), [], None, *Form("given")), slice(None))
        queries = self.rows.gather()
        if has_values(queries) and may_wait(queries):
            return self._reduce_groups(queries, candidates, reduction)

        # A reduction is Python code, so it cannot go into the op that hides the groups from the compiler.
        def scores(chunk: slice) -> Tensor:
            relations = Rows(table[chunk]) if ids is None else Rows(table, ids[chunk])
            return self._scores(queries[chunk], candidates, relations, None)

        elements = count if queries.is_cpu else count // GPU_CHUNKS_IN_A_PIECE
        return reduce_given(queries.shape[0], elements, scores, reduction)

    def _fits(self, count: int, share: float) -> bool:
        """Never while compiling, so that one graph serves every batch size."""
        elements = self.relations.size * count * self.projection.width
        limit = share if self.relations.table.is_cpu else GPU_CHUNKS_IN_A_PIECE
        return has_values(self.relations.table) and elements <= limit * chunks.CHUNK_ELEMENTS

    def _scores(
        self, queries: Tensor, tables: Sequence[Tensor], relations: Rows, ids: Tensor | None
    ) -> Tensor:
        return grouped_scores(
            queries,
            list(tables),
            relations.table,
            self.weights,
            relations.ids,
            ids,
            *self.projection,
            *self.form,
        )

    def _reduce_groups(
        self, queries: Tensor, candidates: Sequence[Tensor], reduction: Reduction
    ) -> tuple[Tensor, ...]:
        relations = merge_copies(self.relations)
        used, order, sizes = groups(relations)
        rows = Rows(relations.table, used).gather().split(1)

        def reduce(group: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, ...]:
            relation, own, positions = group
            projected = self.projection.table(candidates, relation, self.weights)
            return reduction((own, [projected], None, *self.form), positions)

        pieces = list(zip(rows, queries[order].split(sizes), order.split(sizes), strict=True))
        parts, places = chunks.recomputed(reduce, pieces), order.argsort()
        return tuple([torch.cat(results)[places] for results in zip(*parts, strict=True)])
