from ..query.query import Dot
from ..query.rows import Rows
from ..query.score_ops import define_score_op
from .interaction import Interaction


class ComplExInteraction(Interaction):
    """``Re(sum(h * r * conj(t)))`` on complex vectors (Trouillon et al., 2016)."""

    is_complex = True
    commutes = True

    def tail_query(self, h: Rows, r: Rows) -> Dot:
        return Dot(h.complex_multiply(r))

    def head_query(self, r: Rows, t: Rows) -> Dot:
        return Dot(t.complex_multiply(r.conjugate()))


define_score_op("complex", ComplExInteraction)
