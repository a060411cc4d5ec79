from ..ops import Form
from ..query.query import Fused
from ..query.rows import Expression, Rows, concat
from ..query.score_ops import define_score_op
from .interaction import NormBasedInteraction

Pair = tuple[Rows, Rows]


class MuREInteraction(NormBasedInteraction):
    """``-norm_p(s * h + v - t) + b_h + b_t`` (Balazevic et al., 2019).

    A relation is ``(v, s)``. An entity is a vector, its bias as a head and its bias as a tail.
    """

    entity_shape = ("d", "", "")
    relation_shape = ("d", "d")
    _head_indices, _tail_indices = (0, 1), (0, 2)

    def tail_query(self, h: Pair, r: Pair) -> Fused:
        shift, scale = r
        return self._biased("distance", h[0] * scale + shift, h[1])

    def head_query(self, r: Pair, t: Pair) -> Fused:
        shift, scale = r
        return self._biased("scaled_distance", concat(t[0] - shift, scale), t[1])

    def _biased(self, name: str, rows: Expression, bias: Rows) -> Fused:
        form = self.form(name)
        return Fused(Form(name, form.variant, form.parameter, True, True), concat(rows, bias))


define_score_op(
    "mure",
    MuREInteraction,
    h="h h_bias",
    r="shift scale",
    t="t t_bias",
    scalars="float p=2, bool power_norm=True",
)
