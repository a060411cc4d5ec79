import math
from collections.abc import Sequence

from torch import Tensor

from ..ops.tracing import literal
from ..query.query import Fused, Query
from ..query.rows import Expression, Rows, relation_matmul, stack, unstack
from ..query.score_ops import define_score_op
from .interaction import NormBasedInteraction


class TransRInteraction(NormBasedInteraction):
    """Translation in the relation's space, ``-norm_p(c(h M) + r - c(t M))`` (Lin et al., 2015).

    A relation is ``(r, M)``, and ``c`` limits a vector's p-norm to ``max_projection_norm``.
    """

    relation_shape = ("e", "de")

    def __init__(self, p: float, power_norm: bool = True, max_projection_norm: float = 1.0) -> None:
        super().__init__(p, power_norm)
        if not 0 < max_projection_norm < math.inf:
            raise ValueError(f"max_projection_norm must be finite and positive, got {max_projection_norm}")
        self.max_projection_norm = max_projection_norm

    @property
    def _clamp(self) -> str:
        return f"clamp_norm:{literal(self.p)}:{literal(self.max_projection_norm)}"

    def tail_query(self, h: Rows, r: tuple[Rows, Rows]) -> Query:
        return self._query(relation_matmul(h, r[1]).then(self._clamp) + r[0], r)

    def head_query(self, r: tuple[Rows, Rows], t: Rows) -> Query:
        return self._query(relation_matmul(t, r[1]).then(self._clamp) - r[0], r)

    def _query(self, rows: Expression, r: tuple[Rows, Rows]) -> Query:
        form = self.form(f"clamped_distance:{literal(self.max_projection_norm)}")
        return Fused(form, rows, r[1].table, r[1].row_ids())

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        translation, matrices = r
        entities, twice = stack(h[0], t[0]), stack(matrices, matrices)
        if entities is None or twice is None:
            head, tail = relation_matmul(h[0], matrices), relation_matmul(t[0], matrices)
        else:
            head, tail = unstack(relation_matmul(entities, twice))
        return self.distance(tail.then(self._clamp) - head.then(self._clamp)).paired([translation])


define_score_op(
    "transr",
    TransRInteraction,
    r="r m",
    scalars="float p=1, bool power_norm=True, float max_projection_norm=1",
)
