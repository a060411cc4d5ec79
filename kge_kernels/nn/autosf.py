import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ..query.query import Dot, Query, Reduction, row_sums
from ..query.rows import Expression, Rows, concat, constant
from ..query.score_ops import define_score_op
from .interaction import Interaction

#: Which vectors of head, relation and tail are multiplied, and the sign of their product.
Block = tuple[int, int, int, int]


class _BlockDot(Query):
    """The sum of ``<factors[k], e[k]>`` over a candidate's tables. A kernel reads two of them at a time."""

    def __init__(self, factors: dict[int, Expression]) -> None:
        self.factors = factors

    def _in_twos(self, scores: Callable[[Dot, list[int]], Tensor]) -> Tensor:
        used = list(self.factors)
        parts = [scores(self._dot(used[i : i + 2]), used[i : i + 2]) for i in range(0, len(used), 2)]
        return functools.reduce(operator.add, parts)

    def _dot(self, blocks: list[int]) -> Dot:
        return Dot(concat(*[self.factors[k] for k in blocks]))

    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        return self._in_twos(lambda dot, blocks: dot.paired([candidates[k] for k in blocks]))

    def sweep(self, candidates: Sequence[Tensor]) -> Tensor:
        return self._in_twos(lambda dot, blocks: dot.sweep([candidates[k] for k in blocks]))

    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        # A reduction needs the whole score in one kernel, which repays a copy of the tables.
        tables = [candidates[k] for k in self.factors]
        return self._dot(list(self.factors)).reduce(
            tables if len(tables) <= 2 else [torch.cat(tables, 1)], reduction
        )


class AutoSFInteraction(Interaction):
    """The sum of ``sign * sum(h[i] * r[j] * t[k])`` over ``(i, j, k, sign)`` (Zhang et al., 2020).

    Entities and relations have as many vectors as the coefficients use, unless the numbers are given.
    """

    def __init__(
        self,
        coefficients: Iterable[Block],
        *,
        num_blocks: int | None = None,
        num_entity_representations: int | None = None,
        num_relation_representations: int | None = None,
    ) -> None:
        super().__init__()
        self.coefficients = tuple(coefficients)
        _check_form(self.coefficients)
        heads, relations, tails, _ = zip(*self.coefficients, strict=True)
        self.entity_shape = ("d",) * (num_blocks or num_entity_representations or max(heads + tails) + 1)
        self.relation_shape = ("d",) * (num_blocks or num_relation_representations or max(relations) + 1)
        self.check_coefficients()

    @classmethod
    def from_searched_sf(cls, coefficients: Sequence[int], **kwargs: Any) -> Self:
        """From the paper's notation: four ``j`` for the diagonal, then ``j, i, k, sign`` for each term."""
        diagonal = [(i, j, i, 1) for i, j in enumerate(coefficients[:4])]
        return cls(diagonal + [(i, j, k, sign) for j, i, k, sign in _in_fours(coefficients[4:])], **kwargs)

    def extend(self, *new_coefficients: Block) -> "AutoSFInteraction":
        """A new interaction with these terms too."""
        return AutoSFInteraction((*self.coefficients, *new_coefficients))

    def check_coefficients(self) -> None:
        _check_form(self.coefficients)
        entities, relations = range(len(self.entity_shape)), range(len(self.relation_shape))
        if not all(i in entities and j in relations and k in entities for i, j, k, _ in self.coefficients):
            raise ValueError(
                f"coefficients must pick from {len(entities)} entity and {len(relations)} relation vectors, "
                f"got {self.coefficients}"
            )

    def tail_query(self, h: Any, r: Any) -> Query:
        return _BlockDot(self._factors(False, _parts(h), _parts(r)))

    def head_query(self, r: Any, t: Any) -> Query:
        return _BlockDot(self._factors(True, _parts(t), _parts(r)))

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        terms = [factor * t[k] for k, factor in self._factors(False, h, r).items()]
        return row_sums(functools.reduce(operator.add, terms), r[0])

    def _factors(self, heads: bool, known: Sequence[Rows], r: Sequence[Rows]) -> dict[int, Expression]:
        """What multiplies each of a candidate's vectors that are used."""
        sums: dict[int, Expression] = {}
        for i, j, k, sign in self.coefficients:
            place, term = (i, known[k] * r[j]) if heads else (k, known[i] * r[j])
            if place in sums:
                sums[place] = sums[place] + term if sign > 0 else sums[place] - term
            else:
                sums[place] = term if sign > 0 else term * constant(-1.0, r[j].width, r[j])
        return sums

    def extra_repr(self) -> str:
        return f"coefficients={self.coefficients}"


def _check_form(coefficients: Sequence[Block]) -> None:
    if not coefficients or any(len(block) != 4 or block[3] not in (1, -1) for block in coefficients):
        raise ValueError(f"coefficients must be (head, relation, tail, 1 or -1) tuples, got {coefficients}")
    if len({tuple(block[:3]) for block in coefficients}) < len(coefficients):
        raise ValueError(f"coefficients must not repeat a product, got {coefficients}")


def _in_fours(numbers: Sequence[int]) -> list[Any]:
    if len(numbers) % 4:
        raise ValueError(f"coefficients must come in fours, got {numbers}")
    return [tuple(numbers[i : i + 4]) for i in range(0, len(numbers), 4)]


def _parts(x: Rows | Sequence[Rows]) -> Sequence[Rows]:
    return [x] if isinstance(x, Rows) else x


define_score_op(
    "autosf",
    lambda coefficients: AutoSFInteraction(_in_fours(coefficients), num_blocks=4),
    h="h0 h1 h2 h3",
    r="r0 r1 r2 r3",
    t="t0 t1 t2 t3",
    scalars="int[] coefficients=[0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 2, 1, 3, 3, 3, 1]",
)
