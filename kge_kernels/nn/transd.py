from ..query.query import Query
from ..query.rows import Expression, Rows
from ..query.score_ops import define_score_op
from .interaction import NormBasedInteraction

Pair = tuple[Rows, Rows]


class TransDInteraction(NormBasedInteraction):
    """``-norm_p(c(M_h h) + r - c(M_t t))`` with ``M_e = r_p e_p^T + I`` (Ji et al., 2015).

    An entity is ``(e, e_p)``, a relation ``(r, r_p)``, and ``c`` limits a vector's L2 norm to 1.
    """

    entity_shape = ("d", "d")
    relation_shape = ("e", "e")

    def __init__(self, p: float = 2, power_norm: bool = True) -> None:
        super().__init__(p, power_norm)

    def tail_query(self, h: Pair, r: Pair) -> Query:
        return self.distance(_project(h, r[1]) + r[0], r[1], form="dynamic_distance")

    def head_query(self, r: Pair, t: Pair) -> Query:
        return self.distance(_project(t, r[1]) - r[0], r[1], form="dynamic_distance")


def _project(entity: Pair, r_p: Rows) -> Expression:
    return entity[0].then("dynamic", entity[1], r_p).then("clamp_norm:2:1")


define_score_op(
    "transd", TransDInteraction, h="h h_p", r="r r_p", t="t t_p", scalars="float p=2, bool power_norm=True"
)
