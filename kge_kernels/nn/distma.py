from collections.abc import Sequence

from torch import Tensor

from ..ops import Form
from ..query.query import Fused, row_sums
from ..query.rows import Rows, concat
from ..query.score_ops import define_score_op
from .interaction import Interaction


class DistMAInteraction(Interaction):
    """The sum of the pairwise products, ``<h, r> + <r, t> + <h, t>`` (Shi and Xiao, 2019)."""

    commutes = True

    def tail_query(self, h: Rows, r: Rows) -> Fused:
        return Fused(Form("dot", query_bias=True), concat(h + r, Rows(row_sums(h * r, r))))

    def head_query(self, r: Rows, t: Rows) -> Fused:
        return self.tail_query(t, r)

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        return row_sums((h[0] + t[0]) * r[0] + h[0] * t[0], r[0])


define_score_op("distma", DistMAInteraction)
