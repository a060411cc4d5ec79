"""The arguments of the ops that score, by name. Only an op's schema lays them out flat."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor

from .forms import Form


class Sweep(NamedTuple):
    """B queries against the same N candidates."""

    queries: Tensor
    #: One or two tables. A candidate is one row of each, concatenated.
    candidates: list[Tensor]
    weights: Tensor | None
    #: For a projecting form, each query's row of ``weights``.
    relation_ids: Tensor | None
    form: Form

    @staticmethod
    def given(scores: Tensor) -> "Sweep":
        """``(B, N)`` scores that were made some other way, for the reductions."""
        return Sweep(scores, [], None, None, Form("given"))

    def part(self, piece: slice | Tensor) -> "Sweep":
        """Some of the queries."""
        ids = None if self.relation_ids is None else self.relation_ids[piece]
        return Sweep(self.queries[piece], self.candidates, self.weights, ids, self.form)

    def flat(self, *own: Any) -> tuple[Any, ...]:
        """A sweep op's arguments, of which ``own`` are those that the other sweep ops do not take."""
        return self.queries, self.candidates, self.weights, *self.form, *own, self.relation_ids

    @staticmethod
    def of(flat: Sequence[Any]) -> list[Any]:
        """Undo ``flat``: the sweep, and then the op's own arguments."""
        return [Sweep(flat[0], flat[1], flat[2], flat[-1], Form._make(flat[3:8])), *flat[8:-1]]


class Pairs(NamedTuple):
    """B queries, which ``program`` folds from ``operands``, each against its own K candidates."""

    operands: list[Tensor]
    candidates: list[Tensor]
    weights: Tensor | None
    operand_ids: list[Tensor | None]
    #: ``(B, K)`` or ``(B,)``. Without it the tables hold B K rows in order.
    candidate_ids: Tensor | None
    relation_ids: Tensor | None
    program: str
    form: Form

    @classmethod
    def of(cls, *flat: Any) -> Self:
        operands, candidates, weights, ids, candidate_ids, program, *form, relation_ids = flat
        return cls(operands, candidates, weights, ids, candidate_ids, relation_ids, program, Form._make(form))
