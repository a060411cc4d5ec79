from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import Form
from .activations import Activation, activate, activated, activated_form, fused_activation, make_activation
from .broadcast import Batch, Shape, aligned, select
from .grouped import Grouped
from .joint import distinct_parts
from .layers import check_sizes, check_widths
from .network import NetworkInteraction
from .projections import Projection, projection
from .query import Query, Unfused
from .rows import Expression, Rows, concat, literal, vector
from .score_ops import define_score_op


@projection
def crosse_hidden(heads: Sequence[Rows], scale: Rows, weights: Sequence[Tensor], activation: str) -> Rows:
    variant, slope = activation.split()
    hidden = activated(fused_activation(variant, float(slope)), heads[0] * scale + Rows(weights[0]))
    return Rows(hidden.gather())


class CrossEInteraction(NetworkInteraction):
    """``<dropout(act(c * h + c * h * r + b)), t>`` (Zhang et al., 2019). A relation is ``(r, c)``.

    The network sees a relation as one vector, the scale ``c + c * r``.
    """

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

    def layers(self) -> Iterable[nn.Module | None]:
        return [self.dropout]

    def tail_query(self, h: Rows, r: Any) -> Query:
        return super().tail_query(h, _scale(r))

    def head_query(self, r: Any, t: Rows) -> Query:
        return super().head_query(_scale(r), t)

    def broadcast_scores(self, h: Sequence[Batch], r: Sequence[Batch], t: Sequence[Batch]) -> Tensor:
        if self.has_dynamic_layers and len(r) == 2:
            r = aligned(r)
            r = [Batch(_scale([batch.rows.flat() for batch in r]), r[0].shape)]
        return super().broadcast_scores(h, r, t)

    def network(self, h: Batch, r: Batch, shape: Shape) -> Tensor:
        hidden = self.fixed_network(select(h, shape), select(r, shape)).gather()
        return hidden if self.dropout is None else self.dropout(hidden)

    def fixed_network(self, h: Rows, r: Rows) -> Expression:
        check_widths(self.bias.shape[0], h, r)
        return activated(self.activation, h * r + vector(self.bias))

    def fixed_head_query(self, r: Rows, t: Sequence[Rows]) -> Query:
        check_widths(self.bias.shape[0], r, t[0])
        form = activated_form("hidden", self.activation)
        if form is not None:
            hidden = Projection("crosse_hidden", r.width, f"{form.variant} {literal(form.parameter)}")
            return Grouped(Form("dot"), t[0], hidden, r, [vector(self.bias).table])

        def formula(q: Tensor, e: Tensor) -> Tensor:
            scale, tail = q.unsqueeze(1).chunk(2, dim=2)
            return (tail * activate(self.activation, scale * e + self.bias)).sum(2)

        return Unfused(concat(r, t[0]), formula, pair_width=r.width)


def _scale(relation: Rows | Sequence[Rows]) -> Rows:
    if isinstance(relation, Rows):
        return relation
    (r, c), ids = distinct_parts(relation)
    return Rows((c * r + c).evaluate(), ids)


define_score_op(
    "crosse",
    lambda shapes, activation, slope: CrossEInteraction(shapes[0][0], fused_activation(activation, slope)),
    r="r c",
    scalars="str activation='tanh', float slope=0.01",
    weights=True,
)
