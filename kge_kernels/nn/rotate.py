from ..query.query import Query
from ..query.rows import Rows
from ..query.score_ops import define_score_op
from .interaction import NormBasedInteraction


class RotatEInteraction(NormBasedInteraction):
    """``-norm_p(h * r - t)`` on complex vectors (Sun et al., 2019); ``p=1`` is the paper's sum of moduli."""

    is_complex = True
    commutes = True

    def __init__(self, p: float = 2, power_norm: bool = False) -> None:
        super().__init__(p, power_norm)

    def tail_query(self, h: Rows, r: Rows) -> Query:
        return self.distance(h.complex_multiply(r), form="complex_distance")

    def head_query(self, r: Rows, t: Rows) -> Query:
        return self.distance(t, r, form="scaled_complex_distance")


class UnitRotatEInteraction(RotatEInteraction):
    """RotatE that takes only the angles of ``r``: a head query is then the tail, rotated back."""

    def tail_query(self, h: Rows, r: Rows) -> Query:
        return self.distance(h.complex_multiply(r.then("unit")), form="complex_distance")

    def head_query(self, r: Rows, t: Rows) -> Query:
        return self.distance(t.complex_multiply(r.then("unit").conjugate()), form="complex_distance")


define_score_op("rotate", RotatEInteraction, scalars="float p=2, bool power_norm=False")
