from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import Form
from ..ops.tracing import literal
from ..query.activations import (
    Activation,
    activate,
    activated,
    activated_form,
    fused_activation,
    make_activation,
)
from ..query.broadcast import Batch, broadcast_shapes, select
from ..query.distinct import distinct_parts
from ..query.layers import are_plain, check_sizes, check_widths
from ..query.query import Dot, Query, Unfused
from ..query.rows import Expression, Rows, concat, vector
from ..query.score_ops import define_score_op
from .interaction import Interaction
from .network import PRODUCTS, EachPair
from .projections import Grouped, Projection, projection


@projection
def crosse_hidden(heads: Sequence[Rows], scale: Rows, weights: Sequence[Tensor], activation: str) -> Rows:
    variant, slope = activation.split()
    hidden = activated(fused_activation(variant, float(slope)), heads[0] * scale + Rows(weights[0]))
    return Rows(hidden.gather())


class CrossEInteraction(Interaction):
    """``<dropout(act(c * h + c * h * r + b)), t>`` (Zhang et al., 2019). A relation is ``(r, c)``."""

    relation_shape = ("d", "d")
    joins_relation = True

    def __init__(
        self,
        embedding_dim: int = 50,
        combination_activation: Activation = nn.Tanh,
        combination_activation_kwargs: Mapping[str, Any] | None = None,
        combination_dropout: float | None = 0.5,
    ) -> None:
        super().__init__()
        check_sizes(embedding_dim=embedding_dim)
        self.activation = make_activation(combination_activation, combination_activation_kwargs, nn.ReLU)
        self.bias = nn.Parameter(torch.zeros(embedding_dim))
        self.dropout = nn.Dropout(combination_dropout) if combination_dropout else None

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.bias)

    @property
    def _drops(self) -> bool:
        return self.dropout is not None and not are_plain([self.dropout], "")

    def tail_query(self, h: Rows, r: Sequence[Rows]) -> Query:
        return Dot(self._hidden(h, r))

    def head_query(self, r: Sequence[Rows], t: Rows) -> Query:
        if self._drops:
            known = [[Batch(rows, (t.size, 1)) for rows in side] for side in (r, [t])]
            return EachPair(t.size, lambda heads: self.broadcast_scores([heads], *known))
        check_widths(self.bias.shape[0], t)
        used, ids = distinct_parts(r)
        scales, form = Rows(_scale(used).evaluate(), ids), activated_form("hidden", self.activation)
        if form is not None:
            hidden = Projection("crosse_hidden", t.width, f"{form.variant} {literal(form.parameter)}")
            return Grouped(Form("dot"), t, hidden, scales, [vector(self.bias).table])
        check_widths(t.width, scales)

        def formula(q: Tensor, e: Tensor) -> Tensor:
            scale, tail = q.unsqueeze(1).chunk(2, dim=2)
            return (tail * activate(self.activation, scale * e + self.bias)).sum(2)

        return Unfused(concat(scales, t), formula, pair_width=t.width)

    def broadcast_scores(self, h: Sequence[Batch], r: Sequence[Batch], t: Sequence[Batch]) -> Tensor:
        if not self._drops:
            return super().broadcast_scores(h, r, t)
        # Each pair of head and relation has one mask, whatever tails it meets.
        shape = broadcast_shapes([batch.shape for batch in (*h, *r)])
        hidden = self._hidden(select(h[0], shape), [select(batch, shape) for batch in r])
        return PRODUCTS[0].broadcast_scores([Batch(Rows(hidden.gather()), shape)], [], t)

    def _hidden(self, h: Rows, r: Sequence[Rows]) -> Expression:
        check_widths(self.bias.shape[0], h)
        hidden = activated(self.activation, h * _scale(r) + vector(self.bias))
        if self.dropout is None or not self._drops:
            return hidden
        return Rows(self.dropout(hidden.gather()))


def _scale(relation: Sequence[Rows]) -> Expression:
    r, c = relation
    return c * r + c


define_score_op(
    "crosse",
    lambda shapes, activation, slope: CrossEInteraction(shapes[0][0], fused_activation(activation, slope)),
    r="r c",
    scalars="str activation='tanh', float slope=0.01",
    weights=True,
)
