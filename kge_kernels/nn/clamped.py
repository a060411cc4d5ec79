from collections.abc import Mapping, Sequence
from typing import Any

from class_resolver import ClassResolver
from torch import Tensor

from .broadcast import Batch
from .interaction import Interaction
from .query import Mapped, Query
from .rows import Rows

Bounds = tuple[float | None, float | None]


class ClampedInteraction(Interaction):
    """Another interaction's score, limited to ``clamp_score``: ``(low, high)``, or c for ``(-c, c)``.

    ``base`` is the name, the class or an instance of one of this package's interactions.
    """

    def __init__(
        self,
        base: str | type[Interaction] | Interaction,
        base_kwargs: Mapping[str, Any] | None = None,
        clamp_score: Bounds | float | None = None,
    ) -> None:
        super().__init__()
        self.clamp_score = _bounds(clamp_score)
        if isinstance(base, str):
            base = ClassResolver.from_subclasses(Interaction).lookup(base)  # type: ignore[type-abstract]
        self.base = base(**(base_kwargs or {})) if isinstance(base, type) else base
        if not isinstance(self.base, Interaction):
            raise TypeError(f"base must be an interaction of kge_kernels.nn, got {type(self.base)}")
        for name in ("entity_shape", "relation_shape", "is_complex", "_head_indices", "_tail_indices"):
            setattr(self, name, getattr(self.base, name))

    def _clamp(self, scores: Tensor) -> Tensor:
        return scores if self.clamp_score is None else scores.clamp(*self.clamp_score)

    def _clamped(self, query: Query) -> Query:
        return query if self.clamp_score is None else Mapped(query, self._clamp)

    def tail_query(self, h: Any, r: Any) -> Query:
        return self._clamped(self.base.tail_query(h, r))

    def head_query(self, r: Any, t: Any) -> Query:
        return self._clamped(self.base.head_query(r, t))

    def shared_candidates(self, heads: bool, entities: Sequence[Rows]) -> Sequence[Tensor]:
        return self.base.shared_candidates(heads, entities)

    def own_candidates(self, heads: bool, entities: Sequence[Rows]) -> Sequence[Rows]:
        return self.base.own_candidates(heads, entities)

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        return self._clamp(self.base.triple_scores(h, r, t))

    def broadcast_scores(self, h: Sequence[Batch], r: Sequence[Batch], t: Sequence[Batch]) -> Tensor:
        return self._clamp(self.base.broadcast_scores(h, r, t))

    def extra_repr(self) -> str:
        return f"clamp_score={self.clamp_score}"


def _bounds(clamp_score: Bounds | float | None) -> Bounds | None:
    if clamp_score is None:
        return None
    bounds = (-clamp_score, clamp_score) if isinstance(clamp_score, int | float) else tuple(clamp_score)
    given = [bound for bound in bounds if bound is not None]
    if len(bounds) != 2 or (given and not given[0] <= given[-1]):
        raise ValueError(f"clamp_score must be c >= 0 or (low, high) with low <= high, got {clamp_score}")
    return (bounds[0], bounds[1]) if given else None
