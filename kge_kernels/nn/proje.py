from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import Form
from ..ops.projections import has_kernel
from ..query.activations import (
    Activation,
    activate,
    activated,
    activated_form,
    fused_activation,
    fused_variant,
    hidden_query,
    make_activation,
)
from ..query.distinct import distinct
from ..query.layers import check_sizes
from ..query.query import Fused, Mapped, Query
from ..query.rows import Expression, Rows, concat, vector
from ..query.score_ops import define_score_op
from .initializers import Initializer, make_initializer, xavier_uniform_
from .interaction import Interaction

_BIASED_DOT = Form("dot", query_bias=True)


class _SharedActivations(Fused):
    """In a sweep, the queries of a relation share the activations. Each pair has its own in ``pairwise``."""

    def __init__(self, form: Form, rows: Expression, shift: Rows, pairwise: Query) -> None:
        super().__init__(form, rows, shift.table, shift.row_ids())
        self.pairwise = pairwise

    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        return self.pairwise.paired(candidates)


class ProjEInteraction(Interaction):
    """``outer(<inner(d_e * h + d_r * r + b_c), t> + b_p)`` (Shi and Weninger, 2017).

    The inner activation defaults to tanh, the outer to the identity.
    """

    transforms_heads = True

    def __init__(
        self,
        embedding_dim: int = 50,
        inner_activation: Activation = None,
        inner_activation_kwargs: Mapping[str, Any] | None = None,
        outer_activation: Activation = None,
        outer_activation_kwargs: Mapping[str, Any] | None = None,
        bias_initializer: Initializer = xavier_uniform_,
        bias_initializer_kwargs: Mapping[str, Any] | None = None,
        projection_initializer: Initializer = xavier_uniform_,
        projection_initializer_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_sizes(embedding_dim=embedding_dim)
        self.d_e, self.d_r, self.b_c = (nn.Parameter(torch.empty(embedding_dim)) for _ in range(3))
        self.b_p = nn.Parameter(torch.empty(()))
        self.bias_initializer = make_initializer(
            "bias_initializer", bias_initializer or "normal", bias_initializer_kwargs
        )
        self.projection_initializer = make_initializer(
            "projection_initializer", projection_initializer or "normal", projection_initializer_kwargs
        )
        self.inner_activation = make_activation(inner_activation, inner_activation_kwargs, nn.Tanh)
        self.outer_activation = make_activation(outer_activation, outer_activation_kwargs, nn.Identity)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.projection_initializer(self.d_e)
        self.projection_initializer(self.d_r)
        self.bias_initializer(self.b_c)
        self.bias_initializer(self.b_p)

    def _shift(self, r: Rows) -> Rows:
        used, ids = distinct(r)
        return Rows((used * vector(self.d_r) + vector(self.b_c)).evaluate(), ids)

    def tail_query(self, h: Rows, r: Rows) -> Query:
        hidden = activated(self.inner_activation, h * vector(self.d_e) + self._shift(r))
        return self._outer(Fused(_BIASED_DOT, concat(hidden, vector(self.b_p))))

    def head_query(self, r: Rows, t: Rows) -> Query:
        shift, bias, form = self._shift(r), vector(self.b_p), activated_form("hidden", self.inner_activation)
        query = hidden_query(self.inner_activation, shift, t, bias)
        if form is not None:
            shared = Form("activated_dot", form.variant, form.parameter, query_bias=True)
            if has_kernel(shared, t.table, "backward"):
                query = _SharedActivations(shared, concat(t, bias), shift, query)
        return self._outer(query)

    def transform_candidates(self, heads: bool, entities: Rows) -> Sequence[Tensor]:
        return [(entities * vector(self.d_e)).evaluate()]

    def _outer(self, query: Query) -> Query:
        if fused_variant(self.outer_activation) == "identity":
            return query
        return Mapped(query, lambda scores: activate(self.outer_activation, scores.unsqueeze(-1)).squeeze(-1))


define_score_op(
    "proje",
    lambda shapes, inner, outer, slope: ProjEInteraction(
        shapes[0][0], fused_activation(inner, slope), outer_activation=fused_activation(outer, slope)
    ),
    scalars="str inner_activation='tanh', str outer_activation='identity', float slope=0.01",
    weights=True,
)
