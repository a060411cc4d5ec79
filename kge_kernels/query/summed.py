"""Scores that are the sum of several forms, each on one of a candidate's tables."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any

from torch import Tensor

from ..definitions.arguments import Sweep
from ..ops.chunks import Piece
from .query import Query, Reduction, reduce_given
from .rows import Rows, some_rows


class Summed(Query):
    """``factor`` times the sum of the queries ``terms(known)``, one for each of a candidate's tables.

    A reduction takes a bounded number of queries at a time, and makes them from ``known`` then; or all at
    once if they must stay ``together``.
    """

    def __init__(
        self,
        terms: Callable[[Sequence[Rows]], Iterable[Query]],
        known: Sequence[Rows],
        factor: float = 1.0,
        together: bool = False,
    ) -> None:
        self.terms, self.known, self.factor, self.together = terms, known, factor, together

    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        return self._sum([term.paired([rows]) for term, rows in self._terms_with(candidates)])

    def sweep(self, candidates: Sequence[Tensor]) -> Tensor:
        return self._sum([term.sweep([table]) for term, table in self._terms_with(candidates)])

    def _terms_with(self, candidates: Sequence[Any]) -> Iterator[tuple[Query, Any]]:
        for term, table in zip_longest(self.terms(self.known), candidates):
            if term is None or table is None:
                raise ValueError(
                    f"Summed takes one term for each of a candidate's {len(candidates)} tables, got "
                    f"{'more' if table is None else 'fewer'}; transform_candidates may give a table twice"
                )
            yield term, table

    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        def scores(chunk: Piece) -> Tensor:
            return Summed(self.terms, [some_rows(x, chunk) for x in self.known], self.factor).sweep(
                candidates
            )

        if self.together:
            return reduction(Sweep.given(self.sweep(candidates)), slice(None))
        return reduce_given(self.known[0].size, candidates[0].shape[0], scores, reduction, candidates[0])

    def _sum(self, scores: list[Tensor]) -> Tensor:
        total = sum(scores[1:], scores[0])
        return total if self.factor == 1 else self.factor * total
