"""What the interactions that are built around another one share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from class_resolver import ClassResolver
from torch import Tensor

from ..definitions.hints import check_kwargs
from ..query.broadcast import Batch
from ..query.query import Mapped, Query
from ..query.rows import Rows
from .interaction import Interaction, check_interaction, uncalled

#: The name, the class or an instance of one of this package's interactions.
Base = str | type[Interaction] | Interaction


def make_base(base: Base, kwargs: Mapping[str, Any] | None = None) -> Interaction:
    check_kwargs("base", base, kwargs)
    if isinstance(base, str):
        base = ClassResolver.from_subclasses(Interaction).lookup(base)  # type: ignore[type-abstract]
    made = base(**(kwargs or {})) if isinstance(base, type) else base
    check_interaction("base", made)
    return made


class ScoreWrapper(Interaction, ABC):
    """Another interaction's scores, passed through an elementwise function."""

    def __init__(self, base: Interaction) -> None:
        super().__init__()
        self.base = base
        for name in (
            "entity_shape",
            "relation_shape",
            "fixed_sizes",
            "is_complex",
            "_head_indices",
            "_tail_indices",
        ):
            setattr(self, name, getattr(base, name))

    @abstractmethod
    def map_scores(self, scores: Tensor) -> Tensor: ...

    def map_query(self, query: Query) -> Query:
        return Mapped(query, self.map_scores)

    def tail_query(self, h: Any, r: Any) -> Query:
        return self.map_query(uncalled(self.base).tail_query(h, r))

    def head_query(self, r: Any, t: Any) -> Query:
        return self.map_query(uncalled(self.base).head_query(r, t))

    def shared_candidates(self, heads: bool, entities: Sequence[Rows]) -> Sequence[Tensor]:
        return self.base.shared_candidates(heads, entities)

    def own_candidates(self, heads: bool, entities: Sequence[Rows]) -> Sequence[Rows]:
        return self.base.own_candidates(heads, entities)

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        return self.map_scores(uncalled(self.base).triple_scores(h, r, t))

    def broadcast_scores(self, h: Sequence[Batch], r: Sequence[Batch], t: Sequence[Batch]) -> Tensor:
        return self.map_scores(uncalled(self.base).broadcast_scores(h, r, t))
