from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..query.query import Query
from .wrapper import Base, ScoreWrapper, make_base

Bounds = tuple[float | None, float | None]


class ClampedInteraction(ScoreWrapper):
    """Another interaction's score, limited to ``clamp_score``: ``(low, high)``, or c for ``(-c, c)``.

    ``base`` is the name, the class or an instance of one of this package's interactions.
    """

    def __init__(
        self,
        base: Base,
        base_kwargs: Mapping[str, Any] | None = None,
        clamp_score: Bounds | float | None = None,
    ) -> None:
        super().__init__(make_base(base, base_kwargs))
        self.clamp_score = _bounds(clamp_score)

    def map_scores(self, scores: Tensor) -> Tensor:
        return scores if self.clamp_score is None else scores.clamp(*self.clamp_score)

    def map_query(self, query: Query) -> Query:
        return query if self.clamp_score is None else super().map_query(query)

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
