from collections.abc import Sequence

from torch import Tensor

from ..ops import Form
from ..query.query import Fused, row_sums
from ..query.rows import Rows, concat
from ..query.score_ops import define_score_op
from .interaction import Interaction

_BIASED_DOT = Form("dot", query_bias=True)


class TransFInteraction(Interaction):
    """Flexible translation ``<h + r, t> + <h, t - r>`` (Feng et al., 2016)."""

    def tail_query(self, h: Rows, r: Rows) -> Fused:
        return Fused(_BIASED_DOT, concat(h + h + r, Rows(-row_sums(h * r, r))))

    def head_query(self, r: Rows, t: Rows) -> Fused:
        return Fused(_BIASED_DOT, concat(t + t - r, Rows(row_sums(t * r, r))))

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        return row_sums((h[0] + r[0]) * t[0] + h[0] * (t[0] - r[0]), r[0])


define_score_op("transf", TransFInteraction)
