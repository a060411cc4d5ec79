from collections.abc import Sequence

from torch import Tensor

from ..query.query import Dot
from ..query.rows import Rows, concat, constant
from ..query.score_ops import define_score_op
from .distmult import DistMultInteraction
from .interaction import Interaction, uncalled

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
        return Dot(concat(*[uncalled(self.base).tail_query(h[i], r[i]).rows * half for i in range(2)]))

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        # Halving the score spares two steps on whole rows.
        return Dot(concat(*[uncalled(self.base).tail_query(h[i], r[i]).rows for i in range(2)])).paired(t) / 2

    def head_query(self, r: Pair, t: Pair) -> Dot:
        return self.tail_query(t, r)


class DirectedSimplEInteraction(SimplEInteraction):
    """The paper's score: a head's first vector meets a tail's second, and its second the tail's first."""

    _tail_indices = (1, 0)
    commutes = True


define_score_op("simple", SimplEInteraction, h="h h_inverse", r="r r_inverse", t="t t_inverse")
