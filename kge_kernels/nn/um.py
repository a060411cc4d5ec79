from ..query.query import Query
from ..query.rows import Rows
from ..query.score_ops import define_score_op
from .interaction import NormBasedInteraction


class UMInteraction(NormBasedInteraction):
    """Unstructured model ``-norm_p(h - t)`` (Bordes et al., 2014). A relation is the empty tuple."""

    relation_shape = ()

    def __init__(self, p: float, power_norm: bool = True) -> None:
        super().__init__(p, power_norm)

    def tail_query(self, h: Rows, r: tuple[()]) -> Query:
        return self.distance(h)

    def head_query(self, r: tuple[()], t: Rows) -> Query:
        return self.distance(t)


define_score_op("um", UMInteraction, r="", scalars="float p=1, bool power_norm=True")
