from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..query.distinct import distinct_parts
from ..query.query import Query
from ..query.rows import Rows
from ..query.score_ops import define_score_op
from ..query.summed import Summed
from .interaction import NormBasedInteraction


class BoxEInteraction(NormBasedInteraction):
    """Minus the distances of the head from its box and of the tail from its box (Abboud et al., 2020).

    An entity is ``(position, bump)``, and stands at its position plus the other entity's bump. A relation is
    ``(centre, shape, size)`` for the head's box, and again for the tail's. ``tanh_map`` squashes the space.
    """

    entity_shape = ("d", "d")
    relation_shape = ("d", "d", "s", "d", "d", "s")
    joins_relation = True

    def __init__(self, tanh_map: bool = True, p: float = 2, power_norm: bool = False) -> None:
        super().__init__(p, power_norm)
        self.tanh_map = tanh_map

    def tail_query(self, h: Sequence[Rows], r: Sequence[Rows]) -> Query:
        return self._query(h, r[:3], r[3:])

    def head_query(self, r: Sequence[Rows], t: Sequence[Rows]) -> Query:
        return self._query(t, r[3:], r[:3])

    def _query(self, entity: Sequence[Rows], own_box: Sequence[Rows], other_box: Sequence[Rows]) -> Query:
        form = "tanh_box_distance" if self.tanh_map else "box_distance"

        def terms(known: Sequence[Rows]) -> list[Query]:
            position, bump, own, other = known
            return [self.distance(bump, other, form=form), self.distance(position, own, form=form)]

        return Summed(terms, [*entity, self._corners(own_box), self._corners(other_box)])

    def _corners(self, box: Sequence[Rows]) -> Rows:
        """The lowest and the highest corner, side by side. The shape is scaled to a volume of 1."""
        used, ids = distinct_parts(box)
        centre, shape, size = [rows.evaluate() for rows in used]
        if shape.shape[1] != centre.shape[1] or size.shape[1] not in (1, centre.shape[1]):
            raise ValueError(f"a box must have the widths d, d and 1, got {[rows.width for rows in box]}")
        sides = shape.abs()
        mean = _at_least_eps(sides).log().mean(1, keepdim=True).exp()
        half = sides * ((functional.elu(size) + 1) / (2 * _at_least_eps(mean)))
        corners = torch.cat([centre - half, centre + half], 1)
        return Rows(corners.tanh() if self.tanh_map else corners, ids)

    def extra_repr(self) -> str:
        return f"tanh_map={self.tanh_map}, {super().extra_repr()}"


def _at_least_eps(x: Tensor) -> Tensor:
    return x.clamp(min=torch.finfo(x.dtype).eps)


define_score_op(
    "boxe",
    BoxEInteraction,
    h="h h_bump",
    r="head_centre head_shape head_size tail_centre tail_shape tail_size",
    t="t t_bump",
    scalars="bool tanh_map=True, float p=2, bool power_norm=False",
)
