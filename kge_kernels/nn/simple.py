from collections.abc import Sequence

from torch import Tensor

from ..ops.library import runs_in_cpp
from ..query.query import Dot
from ..query.rows import Rows, concat, constant
from ..query.score_ops import define_score_op
from .distmult import DistMultInteraction
from .interaction import Interaction

Pair = tuple[Rows, Rows]


class SimplEInteraction(Interaction):
    """The mean of two DistMult scores, one for each part of the pairs (Kazemi and Poole, 2018).

    As in PyKEEN, the first parts of ``h``, ``r`` and ``t`` meet one another, and so do the second.
    """

    entity_shape = ("d", "d")
    relation_shape = ("d", "d")
    commutes = True

    def __init__(self) -> None:
        super().__init__()
        self.base = DistMultInteraction()

    def tail_query(self, h: Pair, r: Pair) -> Dot:
        half = constant(0.5, h[0].width, h[0])
        return Dot(concat(*[self.base.tail_query(h[i], r[i]).rows * half for i in range(2)]))

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        if not runs_in_cpp(t[0].table):
            return super().triple_scores(h, r, t)
        # Halving the score spares two steps on whole rows.
        return Dot(concat(*[self.base.tail_query(h[i], r[i]).rows for i in range(2)])).paired(t) / 2

    def head_query(self, r: Pair, t: Pair) -> Dot:
        return self.tail_query(t, r)


define_score_op("simple", SimplEInteraction, h="h h_inverse", r="r r_inverse", t="t t_inverse")
