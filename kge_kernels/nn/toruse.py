from ..query.query import Query
from ..query.rows import Rows
from ..query.score_ops import define_score_op
from .interaction import NormBasedInteraction


class TorusEInteraction(NormBasedInteraction):
    """``-norm_p(h + r - t)`` on a torus: each coordinate counts modulo 1 (Ebisu and Ichise, 2018)."""

    commutes = True

    def __init__(self, p: float = 2, power_norm: bool = False) -> None:
        super().__init__(p, power_norm)

    def tail_query(self, h: Rows, r: Rows) -> Query:
        return self.distance(h + r, form="torus_distance")

    def head_query(self, r: Rows, t: Rows) -> Query:
        return self.distance(t - r, form="torus_distance")


define_score_op("toruse", TorusEInteraction, scalars="float p=2, bool power_norm=False")
