from collections.abc import Sequence

from torch import Tensor

from ..query.query import Query
from ..query.rows import Rows
from ..query.score_ops import define_score_op
from .interaction import NormBasedInteraction


class TransHInteraction(NormBasedInteraction):
    """Translation on a hyperplane, ``-norm_p(P h + d - P t)`` with ``P = I - w w^T`` (Wang et al., 2014).

    A relation is ``(w, d)``. The normal ``w`` is taken as it is; the model gives it unit length.
    """

    relation_shape = ("d", "d")

    def tail_query(self, h: Rows, r: tuple[Rows, Rows]) -> Query:
        w, d = r
        return self.distance(h.then("hyperplane", w) + d, w, form="hyperplane_distance")

    def head_query(self, r: tuple[Rows, Rows], t: Rows) -> Query:
        w, d = r
        return self.distance(t.then("hyperplane", w) - d, w, form="hyperplane_distance")

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        # One projection serves both entities.
        return self.distance((t[0] - h[0]).then("hyperplane", r[0])).paired([r[1]])


define_score_op("transh", TransHInteraction, r="w d", scalars="float p=2, bool power_norm=False")
