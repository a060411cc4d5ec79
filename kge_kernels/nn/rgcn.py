"""One layer of a relational graph convolution."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import ops
from ..query.layers import letter, run_layers
from .graph import BundledGraph


class RGCNLayer(nn.Module):
    """``activation(dropout(W x + b) + messages)`` (Schlichtkrull et al., 2018).

    ``matrices`` is ``(2, count, dim, block_size)``: first the matrices from heads to tails, then those from
    tails to heads. There is one for each relation, or else ``num_bases`` that ``coefficients`` mix.
    """

    def __init__(
        self,
        num_relations: int,
        dim: int,
        block_size: int,
        num_bases: int | None,
        use_bias: bool,
        self_loop_dropout: float,
        activation: nn.Module | None,
    ) -> None:
        super().__init__()
        self.matrices = nn.Parameter(torch.empty(2, num_bases or num_relations, dim, block_size))
        self.coefficients = nn.Parameter(torch.empty(2, num_relations, num_bases)) if num_bases else None
        self.self_loop = nn.Linear(dim, dim, use_bias)
        self.self_loop_dropout, self.activation = self_loop_dropout, activation
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # A node adds up the messages of all its relations, so each starts well below the self-loop.
        nn.init.normal_(self.matrices, std=0.1 / math.sqrt(self.matrices.shape[3]))
        if self.coefficients is not None:
            nn.init.normal_(self.coefficients, std=1 / math.sqrt(self.coefficients.shape[2]))
        nn.init.xavier_uniform_(self.self_loop.weight)
        if self.self_loop.bias is not None:
            nn.init.zeros_(self.self_loop.bias)
        if callable(reset := getattr(self.activation, "reset_parameters", None)):
            reset()

    def forward(self, x: Tensor, graph: BundledGraph, weights: Tensor) -> Tensor:
        """All nodes' new vectors, in float32 for 16-bit weights."""
        dtype = self.matrices.dtype
        coefficients = None if self.coefficients is None else self.coefficients.flatten(0, 1)
        tables = x, self.matrices.flatten(2).flatten(0, 1), coefficients
        bundles = graph.relations, graph.starts, graph.nodes, weights, graph.num_relations
        if letter(self.self_loop) == "l":
            weight, bias = self.self_loop.weight, self.self_loop.bias
            rows = weight.reshape(1, -1), None if bias is None else bias.unsqueeze(0)
            y = ops.convolve_graph(*tables, *rows, *bundles, self._dropout_scales(x, weights.dtype))
        else:
            y = ops.propagate(*tables, *bundles)
            loop = run_layers([self.self_loop], x, dtype)
            y.add_(functional.dropout(loop, self.self_loop_dropout, self.training, inplace=True))
        return run_layers([self.activation], y, dtype)

    def _dropout_scales(self, x: Tensor, dtype: torch.dtype) -> Tensor | None:
        rate = self.self_loop_dropout
        if not (self.training and rate):
            return None
        return ops.dropout(x.new_ones((1, x.shape[1]), dtype=dtype).expand(x.shape), None, rate)

    def extra_repr(self) -> str:
        return f"matrices={tuple(self.matrices.shape)}, self_loop_dropout={self.self_loop_dropout}"
