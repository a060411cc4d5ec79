"""Queries whose relation changes the candidates: project the table once per relation, and sweep its group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..definitions.arguments import Sweep
from ..ops import Form, chunks
from ..ops.library import runs_in_cpp
from ..ops.tracing import has_values
from .distinct import merge_copies
from .grouped_ops import grouped_scores
from .projections import Projection, groups, may_wait
from .query import Fused, Projecting, Query, Reduction, candidates_each, reduce_given
from .rows import Expression, Rows, some_rows

#: Up to this share of a chunk, projecting every pair takes less time than a Python loop over relations.
_SMALL = 0.25


def _joins_groups(table: Tensor) -> bool:
    """On a GPU, a small group takes less time than its launches."""
    return not table.is_cpu


class Grouped(Query):
    """Queries of ``form`` that meet each candidate as projected by their row of ``relations``."""

    def __init__(
        self,
        form: Form,
        rows: Expression,
        projection: Projection,
        relations: Rows,
        weights: Sequence[Tensor] = (),
    ) -> None:
        self.form, self.rows, self.projection = form, rows, projection
        self.relations, self.weights = relations, list(weights)

    def fused(self, name: str) -> Query:
        """The same queries as the form ``name``, which projects inside the kernels, where they have it."""
        if not runs_in_cpp(self.relations.table):
            return self
        return Projecting(Form(name, *self.form[1:]), self.rows, self.relations, self.weights)

    def paired(self, candidates: Sequence[Rows]) -> Tensor:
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
        count = candidates[0].shape[0]
        if self._fits(count, _SMALL):
            return reduction(Sweep.given(self.sweep(candidates)), slice(None))
        queries = self.rows.gather()
        if has_values(queries) and may_wait(queries):
            return self._reduce_groups(queries, candidates, reduction)

        # A reduction is Python code, so it cannot go into the op that hides the groups from the compiler.
        def scores(chunk: chunks.Piece) -> Tensor:
            return self._scores(queries[chunk], candidates, some_rows(self.relations, chunk), None)

        if not queries.is_cpu:
            return reduce_given(queries.shape[0], count, scores, reduction, queries)
        # Sorted, few relations are in more than one chunk and have to project the table again.
        order = self.relations.row_ids().argsort(stable=True)
        results = reduce_given(
            queries.shape[0],
            count,
            lambda chunk: scores(order[chunk]),
            lambda given, chunk: reduction(given, order[chunk]),
            queries,
        )
        return tuple([x[order.argsort()] for x in results])

    def _fits(self, count: int, share: float) -> bool:
        """Never while compiling, so that one graph serves every batch size."""
        elements = self.relations.size * count * self.projection.width
        return has_values(self.relations.table) and elements <= share * chunks.elements(self.relations.table)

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
        batches, rows = self._batches(sizes, candidates[0]), Rows(relations.table, used).gather()

        def reduce(batch: tuple[list[int], Tensor, Tensor, Tensor]) -> tuple[Tensor, ...]:
            own_sizes, some, own, positions = batch
            if len(own_sizes) == 1:
                projected = self.projection.table(candidates, some, self.weights)
                return reduction(Sweep(own, [projected], None, None, self.form), positions)
            numbers = torch.searchsorted(used, relations.row_ids()[positions], out_int32=True).unsqueeze(1)
            ids = torch.arange(len(candidates[0]), device=own.device, dtype=torch.int32)
            projected = self.projection.tables(candidates, some, self.weights)
            scores = Fused(self.form, Rows(own)).paired(
                [Rows(projected, ids.add(numbers - numbers[0], alpha=len(ids)))]
            )
            return reduction(Sweep.given(scores), positions)

        by_query = [x.split([sum(batch) for batch in batches]) for x in (queries[order], order)]
        pieces = list(zip(batches, rows.split([len(batch) for batch in batches]), *by_query, strict=True))
        parts, back = chunks.recomputed(reduce, pieces), order.argsort()
        return tuple([torch.cat(results)[back] for results in zip(*parts, strict=True)])

    def _batches(self, sizes: list[int], table: Tensor) -> list[list[int]]:
        """The groups that are projected together."""
        room = chunks.elements(table) // max(1, table.shape[0]) if _joins_groups(table) else 0
        batches: list[list[int]] = []
        for size in sizes:
            last = batches[-1] if batches else None
            # Each pair of a batch takes an id and a score, and reads its candidate from the cache.
            if last and (len(last) + 1) * self.projection.width <= room and 2 * (sum(last) + size) <= room:
                last.append(size)
            else:
                batches.append([size])
        return batches
