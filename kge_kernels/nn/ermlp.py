from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ..query.activations import Activation, fused_activation, hidden_query, make_activation
from ..query.distinct import distinct
from ..query.layers import check_plain, check_sizes, check_widths
from ..query.norms import repays_rearranging
from ..query.query import Query
from ..query.rows import Rows, concat, linear, vector
from ..query.score_ops import define_score_op
from .interaction import Interaction


class ERMLPInteraction(Interaction):
    """One hidden layer on the three vectors, ``w . act(W [h; r; t] + b) + c`` (Dong et al., 2014)."""

    transforms_heads = transforms_tails = True

    def __init__(
        self,
        embedding_dim: int,
        hidden_dim: int | None = None,
        activation: Activation = nn.ReLU,
        activation_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        hidden_dim = hidden_dim or embedding_dim
        check_sizes(embedding_dim=embedding_dim, hidden_dim=hidden_dim)
        self.hidden = nn.Linear(3 * embedding_dim, hidden_dim)
        self.activation = make_activation(activation, activation_kwargs, default=nn.ReLU)
        self.hidden_to_score = nn.Linear(hidden_dim, 1)

    def reset_parameters(self) -> None:
        if isinstance(self.activation, nn.PReLU):
            self.activation.reset_parameters()
        for layer, gain in ((self.hidden, 1.0), (self.hidden_to_score, _gain(self.activation))):
            nn.init.xavier_uniform_(layer.weight, gain)
            nn.init.zeros_(layer.bias)

    def tail_query(self, h: Rows, r: Rows) -> Query:
        return self._query(h, 0, r)

    def head_query(self, r: Rows, t: Rows) -> Query:
        return self._query(t, 2, r)

    def triple_scores(self, h: Sequence[Rows], r: Sequence[Rows], t: Sequence[Rows]) -> Tensor:
        size, layer, output = h[0].size, self.hidden, self.hidden_to_score
        if repays_rearranging(size, h[0].table):
            return super().triple_scores(h, r, t)
        check_plain(nn.Linear, hidden=layer, hidden_to_score=output)
        check_widths(layer.in_features // 3, *h, *r, *t)
        hidden = linear(Rows(concat(*h, *r, *t).evaluate()), layer.weight)
        biases = Rows(layer.bias.expand(size, -1))
        return hidden_query(self.activation, biases, Rows(output.weight), vector(output.bias)).paired(
            [hidden]
        )

    def transform_candidates(self, heads: bool, entities: Rows) -> Sequence[Tensor]:
        return [self._share(entities, 0 if heads else 2)]

    def _share(self, rows: Rows, place: int) -> Tensor:
        """What the head (0), the relation (1) or the tail (2) adds to the hidden units."""
        weight = self.hidden.weight
        width = weight.shape[1] // 3
        return linear(rows, weight.narrow(1, place * width, width)).table

    def _query(self, entity: Rows, place: int, r: Rows) -> Query:
        check_plain(nn.Linear, hidden=self.hidden, hidden_to_score=self.hidden_to_score)
        (entities, entity_ids), (relations, relation_ids) = distinct(entity), distinct(r)
        relation = Rows(self._share(relations, 1) + self.hidden.bias, relation_ids)
        offsets, output = Rows(self._share(entities, place), entity_ids) + relation, self.hidden_to_score
        return hidden_query(self.activation, offsets, Rows(output.weight), vector(output.bias))


def _gain(activation: nn.Module) -> float:
    if isinstance(activation, nn.LeakyReLU):
        return nn.init.calculate_gain("leaky_relu", activation.negative_slope)
    if isinstance(activation, nn.Tanh):
        return nn.init.calculate_gain("tanh")
    return nn.init.calculate_gain("relu") if isinstance(activation, nn.ReLU | nn.GELU) else 1.0


define_score_op(
    "ermlp",
    lambda shapes, activation, slope: ERMLPInteraction(
        shapes[0][1] // 3, shapes[0][0], fused_activation(activation, slope)
    ),
    scalars="str activation='relu', float slope=0.01",
    weights=True,
)
