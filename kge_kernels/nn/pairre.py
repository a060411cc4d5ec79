from collections.abc import Sequence

from torch import Tensor

from ..query.query import Query
from ..query.rows import Expression, Rows
from ..query.score_ops import define_score_op
from .interaction import NormBasedInteraction


class PairREInteraction(NormBasedInteraction):
    """``-norm_p(h * r_h - t * r_t)`` (Chao et al., 2021). A relation is ``(r_h, r_t)``."""

    relation_shape = ("d", "d")

    def tail_query(self, h: Expression, r: tuple[Rows, Rows]) -> Query:
        return self.distance(h * r[0], r[1], form="scaled_distance")

    def head_query(self, r: tuple[Rows, Rows], t: Expression) -> Query:
        return self.distance(t * r[1], r[0], form="scaled_distance")


class NormalizedPairREInteraction(PairREInteraction):
    """PairRE on heads and tails that it scales to unit length, as the paper's model does."""

    transforms_heads = transforms_tails = True

    def tail_query(self, h: Expression, r: tuple[Rows, Rows]) -> Query:
        return super().tail_query(h.then("normalize"), r)

    def head_query(self, r: tuple[Rows, Rows], t: Expression) -> Query:
        return super().head_query(r, t.then("normalize"))

    def transform_candidates(self, heads: bool, entities: Rows) -> Sequence[Tensor]:
        return [entities.then("normalize").evaluate()]

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        return self.negative_norm(h[0].then("normalize") * r[0] - t[0].then("normalize") * r[1], r[0])


define_score_op("pairre", PairREInteraction, r="r_h r_t", scalars="float p=1, bool power_norm=False")
