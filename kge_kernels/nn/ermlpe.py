from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..ops import Form
from ..query.broadcast import Batch, Shape, select
from ..query.distinct import distinct
from ..query.layers import are_plain, check_sizes, check_widths, layers_of, letter, run_layers
from ..query.norms import merge_norm, repays_rearranging, scale_of
from ..query.query import Fused, Query
from ..query.rows import Expression, Rows, concat, linear, vector
from ..query.score_ops import define_score_op
from .network import NetworkInteraction


class ERMLPEInteraction(NetworkInteraction):
    """``<mlp([h; r]), t>`` with two layers of dropout, BatchNorm and ReLU (Sharifzadeh et al., 2019)."""

    transforms_heads = True

    def __init__(
        self,
        embedding_dim: int = 256,
        input_dropout: float = 0.2,
        hidden_dim: int | None = None,
        hidden_dropout: float | None = None,
    ) -> None:
        super().__init__()
        hidden_dim = hidden_dim or embedding_dim
        check_sizes(embedding_dim=embedding_dim, hidden_dim=hidden_dim)
        rate = input_dropout if hidden_dropout is None else hidden_dropout
        self.mlp = nn.Sequential(nn.Dropout(input_dropout))
        for inputs, outputs in ((2 * embedding_dim, hidden_dim), (hidden_dim, embedding_dim)):
            self.mlp.extend(
                [nn.Linear(inputs, outputs), nn.Dropout(rate), nn.BatchNorm1d(outputs), nn.ReLU()]
            )

    def layers(self) -> Iterable[nn.Module]:
        return layers_of(self.mlp)

    @property
    def has_dynamic_layers(self) -> bool:
        return not are_plain(self.layers(), "lnrlnr", "lrlr")

    def network(self, h: Batch, r: Batch, shape: Shape) -> Tensor:
        first: Any = self.mlp[1]
        check_widths(first.in_features // 2, h.rows, r.rows)
        return run_layers(
            self.layers(), concat(select(h, shape), select(r, shape)).evaluate(), first.weight.dtype
        )

    def _layer(self, index: int) -> tuple[Tensor, Tensor]:
        layer: Any = self.mlp[1 + 4 * index]
        return merge_norm(layer.weight, layer.bias, self.mlp[3 + 4 * index])

    def _relation_share(self, r: Rows, weight: Tensor, bias: Tensor) -> Rows:
        used, ids = distinct(r)
        return Rows(linear(used, weight.chunk(2, 1)[1]).table + bias, ids)

    def fixed_network(self, h: Rows, r: Rows) -> Expression:
        if not repays_rearranging(h.size, h.table):
            return self.network_rows(h, r)
        first, (weight, bias), (used, ids) = self._layer(0), self._layer(1), distinct(h)
        heads = Rows(linear(used, first[0].chunk(2, 1)[0]).table, ids)
        hidden = Rows((heads + self._relation_share(r, *first)).then("relu").evaluate())
        return (linear(hidden, weight) + vector(bias)).then("relu")

    def fixed_head_query(self, r: Rows, t: Sequence[Rows]) -> Query:
        relations, (weight, bias) = self._relation_share(r, *self._layer(0)), self._layer(1)
        # Picked by the relations' ids, so that the fold checks those before they are shifted.
        rows = concat(Rows(bias.expand(relations.table.shape[0], -1), relations.ids), *t)
        weights, ids = torch.cat([weight, relations.table]), relations.row_ids() + weight.shape[0]
        return Fused(Form("layer_hidden", "relu"), rows, weights, ids)

    def transform_candidates(self, heads: bool, entities: Rows) -> Sequence[Tensor]:
        if self.has_dynamic_layers:
            return [entities.gather()]
        first: Any = self.mlp[1]
        weight, norm = first.weight.chunk(2, 1)[0], self.mlp[3]
        return [linear(entities, weight * scale_of(norm)[:, None] if letter(norm) == "n" else weight).table]


define_score_op(
    "ermlpe", lambda shapes: ERMLPEInteraction(shapes[0][1] // 2, hidden_dim=shapes[0][0]), weights=True
)
