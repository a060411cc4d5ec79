import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self

from torch import Tensor

from .interaction import Interaction
from .query import Dot, row_sums
from .rows import Expression, Rows, concat, constant
from .score_ops import define_score_op

#: Which vectors of head, relation and tail are multiplied, and the sign of their product.
Block = tuple[int, int, int, int]


class AutoSFInteraction(Interaction):
    """The sum of ``sign * sum(h[i] * r[j] * t[k])`` over ``(i, j, k, sign)`` (Zhang et al., 2020).

    Entities and relations have as many vectors as the coefficients use, unless the numbers are given.
    """

    transforms_heads = transforms_tails = True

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

    def tail_query(self, h: Any, r: Any) -> Dot:
        return Dot(concat(*self._factors(False, _parts(h), _parts(r))))

    def head_query(self, r: Any, t: Any) -> Dot:
        return Dot(concat(*self._factors(True, _parts(t), _parts(r))))

    def transform_candidates(self, heads: bool, entities: Any) -> Sequence[Tensor]:
        used = [_parts(entities)[k] for k in self._used(heads)]
        if any([rows.width != used[0].width for rows in used]):
            raise ValueError(f"an entity's vectors must be equally wide, got {[rows.width for rows in used]}")
        # A kernel reads a candidate from one or two tables.
        return [rows.gather() for rows in used] if len(used) <= 2 else [concat(*used).evaluate()]

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        terms = [
            factor * t[k] for k, factor in zip(self._used(False), self._factors(False, h, r), strict=True)
        ]
        return row_sums(functools.reduce(operator.add, terms), r[0])

    def _used(self, heads: bool) -> list[int]:
        return sorted({block[0 if heads else 2] for block in self.coefficients})

    def _factors(self, heads: bool, known: Sequence[Rows], r: Sequence[Rows]) -> list[Expression]:
        """What multiplies each of a candidate's vectors that are used."""
        sums: dict[int, Expression] = {}
        for i, j, k, sign in self.coefficients:
            place, term = (i, known[k] * r[j]) if heads else (k, known[i] * r[j])
            if place in sums:
                sums[place] = sums[place] + term if sign > 0 else sums[place] - term
            else:
                sums[place] = term if sign > 0 else term * constant(-1.0, r[j].width, r[j])
        return [sums[place] for place in self._used(heads)]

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
