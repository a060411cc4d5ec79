from collections.abc import Sequence

from torch import Tensor

from ..query.query import Fused, Query
from ..query.rows import Rows, relation_matmul
from ..query.score_ops import define_score_op
from .interaction import NormBasedInteraction


class SEInteraction(NormBasedInteraction):
    """Structured embedding ``-norm_p(Mh h - Mt t)`` (Bordes et al., 2011). A relation is ``(Mh, Mt)``."""

    relation_shape = ("dd", "dd")

    def tail_query(self, h: Rows, r: tuple[Rows, Rows]) -> Query:
        return self._query(h, r[0], r[1])

    def head_query(self, r: tuple[Rows, Rows], t: Rows) -> Query:
        return self._query(t, r[1], r[0])

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        head, tail = relation_matmul(h[0], r[0], transpose=True), relation_matmul(t[0], r[1], transpose=True)
        return self.distance(head).paired([tail])

    def _query(self, entity: Rows, own: Rows, other: Rows) -> Query:
        rows = relation_matmul(entity, own, transpose=True)
        return Fused(self.form("matrix_distance"), rows, other.table, other.row_ids())


define_score_op("se", SEInteraction, r="m_h m_t", scalars="float p=1, bool power_norm=False")
