from ..query.query import Dot
from ..query.rows import Rows, relation_matmul
from ..query.score_ops import define_score_op
from .interaction import Interaction


class RESCALInteraction(Interaction):
    """Bilinear score ``h^T R t`` (Nickel et al., 2011)."""

    relation_shape = ("dd",)

    def tail_query(self, h: Rows, r: Rows) -> Dot:
        return Dot(relation_matmul(h, r))

    def head_query(self, r: Rows, t: Rows) -> Dot:
        return Dot(relation_matmul(t, r, transpose=True))


define_score_op("rescal", RESCALInteraction)
