from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import ops
from ..query.activations import Activation, activate, activated_form, fused_activation, make_activation
from ..query.query import Fused, Query, Unfused
from ..query.rows import Expression, Rows, concat, relation_matmul
from ..query.score_ops import define_score_op
from .interaction import Interaction

Relation = tuple[Rows, Rows, Rows, Rows, Rows]


def _products(x: Rows, w: Rows, v: Rows, slices: int, transpose: bool) -> list[Rows]:
    """The rows times each slice of W, from the left or the right, and ``V x``."""
    if w.ids is not v.ids or w.table.shape[0] != v.table.shape[0]:
        return [relation_matmul(x, w, slices, transpose), relation_matmul(x, v, transpose=True)]
    both = ops.relation_products(x.table, [w.table, v.table], x.ids, w.ids, [slices, 1], [transpose, True])
    return list(map(Rows, both))


class NTNInteraction(Interaction):
    """Neural tensor network ``u . act(h W t + Vh h + Vt t + b)`` with k slices (Socher et al., 2013).

    A relation is ``(w, vh, vt, b, u)``. ``activation`` is None for tanh, a name, a class or an instance.
    """

    relation_shape = ("kdd", "kd", "kd", "k", "k")

    def __init__(
        self, activation: Activation = None, activation_kwargs: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__()
        self.activation = make_activation(activation, activation_kwargs, default=nn.Tanh)

    def tail_query(self, h: Rows, r: Relation) -> Query:
        w, vh, vt, b, u = r
        slopes, offsets = _products(h, w, vh, u.width, transpose=False)
        return self._slices(slopes + vt, offsets + b, u)

    def head_query(self, r: Relation, t: Rows) -> Query:
        w, vh, vt, b, u = r
        slopes, offsets = _products(t, w, vt, 1, transpose=True)
        return self._slices(slopes + vh, offsets + b, u)

    def _slices(self, slopes: Expression, offsets: Expression, u: Rows) -> Query:
        """With one entity known, each slice is linear in the other."""
        rows, form, k = concat(slopes, offsets, u), activated_form("slices", self.activation), u.width
        if form is not None:
            return Fused(form, rows)

        def formula(q: Tensor, e: Tensor) -> Tensor:
            slopes, offsets, u = q.split([q.shape[1] - 2 * k, k, k], dim=1)
            x = torch.einsum("bkd,bnd->bnk", slopes.unflatten(1, (k, e.shape[2])), e) + offsets.unsqueeze(1)
            return (activate(self.activation, x) * u.unsqueeze(1)).sum(-1)

        return Unfused(rows, formula, pair_width=k)


define_score_op(
    "ntn",
    lambda activation, slope: NTNInteraction(fused_activation(activation, slope)),
    r="w vh vt b u",
    scalars="str activation='tanh', float slope=0.01",
)
