from collections.abc import Sequence

from ..query.query import Query
from ..query.rows import Expression, Rows
from ..query.score_ops import define_score_op
from .interaction import NormBasedInteraction


class LineaREInteraction(NormBasedInteraction):
    """``-norm_p(h * r_h + r_m - t * r_t)`` (Peng and Zhang, 2020). A relation is ``(r_h, r_m, r_t)``."""

    relation_shape = ("d", "d", "d")

    def tail_query(self, h: Rows, r: Sequence[Rows]) -> Query:
        return self.distance(h * self._scale(r[0]) + r[1], self._scale(r[2]), form="scaled_distance")

    def head_query(self, r: Sequence[Rows], t: Rows) -> Query:
        return self.distance(t * self._scale(r[2]) - r[1], self._scale(r[0]), form="scaled_distance")

    def _scale(self, rows: Rows) -> Expression:
        return rows


define_score_op("lineare", LineaREInteraction, r="r_h r_m r_t", scalars="float p=1, bool power_norm=False")
