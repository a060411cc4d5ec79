from ..query.rows import Expression, Rows, constant
from ..query.score_ops import define_score_op
from .lineare import LineaREInteraction


class TripleREInteraction(LineaREInteraction):
    """``-norm_p(h * (r_h + u) + r_m - t * (r_t + u))`` (Yu et al., 2021). None for ``u`` means 0."""

    def __init__(self, u: float | None = 1.0, p: float = 1, power_norm: bool = False) -> None:
        super().__init__(p, power_norm)
        self.u = u

    def _scale(self, rows: Rows) -> Expression:
        return rows if self.u is None else rows + constant(self.u, rows.width, rows)

    def extra_repr(self) -> str:
        return f"u={self.u}, {super().extra_repr()}"


define_score_op(
    "triplere", TripleREInteraction, r="r_h r_m r_t", scalars="float u=1, float p=1, bool power_norm=False"
)
