from ..query.query import Query
from ..query.rows import Rows
from ..query.score_ops import define_score_op
from .interaction import NormBasedInteraction


class TransEInteraction(NormBasedInteraction):
    """Translation ``-norm_p(h + r - t)`` (Bordes et al., 2013)."""

    commutes = True

    def tail_query(self, h: Rows, r: Rows) -> Query:
        return self.distance(h + r)

    def head_query(self, r: Rows, t: Rows) -> Query:
        return self.distance(t - r)


define_score_op("transe", TransEInteraction, scalars="float p=1, bool power_norm=False")
