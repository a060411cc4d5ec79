from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..ops import Form, chunks
from ..ops.checks import widen
from ..query.broadcast import Batch, Shape, select
from ..query.layers import are_plain, call_widened, check_sizes, check_widths, is_hooked, run_layers
from ..query.query import Query
from ..query.rows import Expression, Rows, linear, split_rows
from ..query.score_ops import define_score_op
from .initializers import Initializer, make_initializer
from .network import NetworkInteraction
from .projections import Grouped, Projection, projection

#: A layer's weights and biases: of attention's two products, two linear layers and two norms.
_WEIGHTS_IN_A_LAYER = 12


def _affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return linear(Rows(x), weight).table.add_(bias)


def _normalized(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[1:], widen(weight[0]), widen(bias[0]))


def _attend(x: Tensor, num_heads: int) -> Tensor:
    """Attention within pairs of rows, where the softmax of two scores is the sigmoid of their difference."""
    pairs, width = x.shape[0] // 2, x.shape[1] // 3
    queries, keys, values = x.view(2, pairs, 3, num_heads, width // num_heads).unbind(2)
    (first_key, second_key), (first, second) = keys.unbind(), values.unbind()
    gap = (queries * (first_key - second_key)).sum(-1, keepdim=True)
    share = torch.sigmoid(gap * (width // num_heads) ** -0.5)
    return torch.addcmul(second, share, first - second).reshape(2 * pairs, width)


@projection
def transformer_output(heads: Sequence[Rows], r: Rows, weights: Sequence[Tensor], num_heads: str) -> Rows:
    """The encoder and the final layer without dropout, on our own products."""
    positions, *layers, weight, bias = weights
    check_widths(positions.shape[1], heads[0], r)
    tokens = torch.broadcast_tensors(heads[0].gather(), r.gather())
    x = (widen(torch.stack(tokens)) + positions.unsqueeze(1)).flatten(0, 1)
    for start in range(0, len(layers), _WEIGHTS_IN_A_LAYER):
        mix, merge, up, down, first_norm, second_norm = [
            layers[i : i + 2] for i in range(start, start + _WEIGHTS_IN_A_LAYER, 2)
        ]
        x = _normalized(x + _affine(_attend(_affine(x, *mix), int(num_heads)), *merge), *first_norm)
        x = _normalized(x + _affine(_affine(x, *up).relu_(), *down), *second_norm)
    return Rows(_affine(x.view(2, *tokens[0].shape).sum(0), weight, bias))


def _is_fixed(layer: Any) -> bool:
    """Whether ``transformer_output`` computes this encoder layer as it is now."""
    if type(layer) is not nn.TransformerEncoderLayer or any([is_hooked(x) for x in layer.modules()]):
        return False
    attention, norms = layer.self_attn, [layer.norm1, layer.norm2]
    return (
        are_plain([layer.linear1, layer.linear2, layer.dropout, layer.dropout1, layer.dropout2], "ll")
        and all([type(norm) is nn.LayerNorm and norm.eps == 1e-5 for norm in norms])
        and type(attention) is nn.MultiheadAttention
        and not (attention.training and attention.dropout > 0)
        and layer.activation is functional.relu
        and not layer.norm_first
    )


class TransformerInteraction(NetworkInteraction):
    """``<linear(sum(encoder([h, r]))), t>``: a Transformer reads two tokens (Galkin et al., 2020)."""

    def __init__(
        self,
        input_dim: int = 512,
        num_layers: int = 2,
        num_heads: int = 8,
        dropout: float = 0.1,
        dim_feedforward: int = 2048,
        position_initializer: Initializer = nn.init.xavier_normal_,
    ) -> None:
        super().__init__()
        check_sizes(
            input_dim=input_dim, num_layers=num_layers, num_heads=num_heads, dim_feedforward=dim_feedforward
        )
        if input_dim % num_heads:
            raise ValueError(f"num_heads must divide input_dim={input_dim}, got {num_heads}")
        layer = nn.TransformerEncoderLayer(input_dim, num_heads, dim_feedforward, dropout)
        self.transformer = nn.TransformerEncoder(layer, num_layers, enable_nested_tensor=False)
        initialize = make_initializer("position_initializer", position_initializer, None)
        self.position_embeddings = nn.Parameter(initialize(torch.empty(2, input_dim)))
        self.final = nn.Linear(input_dim, input_dim)

    def layers(self) -> Iterable[nn.Module]:
        return [self.transformer, self.final]

    @property
    def has_dynamic_layers(self) -> bool:
        encoder = self.transformer
        plain = type(encoder) is nn.TransformerEncoder and encoder.norm is None and not is_hooked(encoder)
        return not (plain and are_plain([self.final], "l") and all([_is_fixed(x) for x in encoder.layers]))

    def network(self, h: Batch, r: Batch, shape: Shape) -> Tensor:
        check_widths(self.position_embeddings.shape[1], h.rows, r.rows)
        x = torch.stack([widen(select(batch, shape).gather()) for batch in (h, r)])
        encoded = call_widened(self.transformer, x + self.position_embeddings.unsqueeze(1))
        return run_layers([self.final], encoded.sum(0), self.position_embeddings.dtype)

    def fixed_network(self, h: Rows, r: Rows) -> Expression:
        output, weights = self._projection()
        pieces = chunks.cut(h.size, output.width, h.table)
        pairs = zip(split_rows(h, pieces), split_rows(r, pieces), strict=True)
        parts = [transformer_output([x], y, weights, output.setting).table for x, y in pairs]
        return Rows(chunks.rejoin(parts, h.size))

    def fixed_head_query(self, r: Rows, t: Sequence[Rows]) -> Query:
        check_widths(self.final.in_features, r, t[0])
        output, weights = self._projection()
        return Grouped(Form("dot"), t[0], output, r, weights)

    def _projection(self) -> tuple[Projection, list[Tensor]]:
        layers: list[Any] = list(self.transformer.layers)
        weights: list[Tensor] = [self.position_embeddings]
        for layer in layers:
            weights += [layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias]
            for part in (layer.self_attn.out_proj, layer.linear1, layer.linear2, layer.norm1, layer.norm2):
                weights += [part.weight, part.bias]
        width = 2 * max(3 * self.final.in_features, layers[0].linear1.out_features)
        output = Projection("transformer_output", width, f"{layers[0].self_attn.num_heads}")
        return output, [x.view(-1, x.shape[-1]) for x in (*weights, self.final.weight, self.final.bias)]


define_score_op(
    "transformer",
    lambda shapes, num_heads: TransformerInteraction(
        shapes[0][1], (len(shapes) - 3) // _WEIGHTS_IN_A_LAYER, num_heads, dim_feedforward=shapes[5][0]
    ),
    scalars="int num_heads=8",
    weights=True,
)
