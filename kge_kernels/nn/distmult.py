from ..query.query import Dot
from ..query.rows import Rows
from ..query.score_ops import define_score_op
from .interaction import Interaction


class DistMultInteraction(Interaction):
    """Trilinear score ``sum(h * r * t)`` (Yang et al., 2015)."""

    commutes = True

    def tail_query(self, h: Rows, r: Rows) -> Dot:
        return Dot(h * r)

    def head_query(self, r: Rows, t: Rows) -> Dot:
        return Dot(t * r)


define_score_op("distmult", DistMultInteraction)
