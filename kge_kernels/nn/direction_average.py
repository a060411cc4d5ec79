from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..ops import chunks
from ..query.broadcast import Batch
from ..query.layers import is_dynamic
from ..query.query import Query
from ..query.rows import Rows
from ..query.summed import Summed
from .interaction import Interaction, uncalled
from .wrapper import Base, make_base


class DirectionAverageInteraction(Interaction):
    """``(base(h[0], r[0], t[0]) + base(t[1], r[1], h[1])) / 2``.

    ``base`` is the name, the class or an instance of an interaction with one tensor for an entity and one for
    a relation.
    """

    def __init__(self, base: Base, base_kwargs: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self.base = make_base(base, base_kwargs)
        entity, relation = tuple(self.base.entity_shape), tuple(self.base.relation_shape)
        if len(entity) != 1 or len(relation) != 1:
            raise ValueError(
                f"base must take one tensor for an entity and one for a relation, got {entity} and {relation}"
            )
        self.entity_shape, self.relation_shape = 2 * entity, 2 * relation
        self.fixed_sizes, self.is_complex = self.base.fixed_sizes, self.base.is_complex

    def tail_query(self, h: Sequence[Rows], r: Sequence[Rows]) -> Query:
        return self._query(False, h, r)

    def head_query(self, r: Sequence[Rows], t: Sequence[Rows]) -> Query:
        return self._query(True, t, r)

    def _query(self, heads: bool, entity: Sequence[Rows], r: Sequence[Rows]) -> Query:
        def terms(known: Sequence[Rows]) -> Iterator[Query]:
            # One at a time, so that dropout draws its masks in the directions' order.
            for i, side in _sides(heads):
                yield uncalled(self.base).query(side, [known[i]], [known[2 + i]])

        dynamic = any([is_dynamic(layer) for layer in self.modules()])
        return Summed(terms, [*entity, *r], 0.5, together=dynamic or self.base.mixes_batch)

    def shared_candidates(self, heads: bool, entities: Sequence[Rows]) -> Sequence[Tensor]:
        tables = [self.base.shared_candidates(side, [entities[i]]) for i, side in _sides(heads)]
        return [chunks.join(list(parts), 1) for parts in tables]

    def own_candidates(self, heads: bool, entities: Sequence[Rows]) -> Sequence[Rows]:
        own = [self.base.own_candidates(side, [entities[i]]) for i, side in _sides(heads)]
        return [Rows(chunks.join([rows.table for rows in parts], 1), parts[0].ids) for parts in own]

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        return (
            uncalled(self.base).triple_scores(h[:1], r[:1], t[:1])
            + self.base.triple_scores(t[1:], r[1:], h[1:])
        ) / 2

    def broadcast_scores(self, h: Sequence[Batch], r: Sequence[Batch], t: Sequence[Batch]) -> Tensor:
        forward = uncalled(self.base).broadcast_scores(h[:1], r[:1], t[:1])
        return (forward + self.base.broadcast_scores(t[1:], r[1:], h[1:])) / 2


def _sides(heads: bool) -> list[tuple[int, bool]]:
    """Each direction, and whether candidates are its heads."""
    return [(0, heads), (1, not heads)]
