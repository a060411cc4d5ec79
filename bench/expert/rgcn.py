"""R-GCN's encoder in plain PyTorch, with as little arithmetic as our kernels: it borrows their bundles.

Sparse products in CSR sum the senders and deliver the messages. Between them, each relation's rows meet its
matrix in one GEMM, or one batched GEMM over its blocks. The backward pass is written out, so that results go
straight into place. Edge weights are computed once.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class _Sparse:
    """A CSR matrix, times dense rows."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, count: int) -> None:
        order = rows.argsort(stable=True)
        self.columns, self.values = columns[order], values[order]
        self.starts = torch.searchsorted(rows[order], torch.arange(count, device=rows.device))

    def __matmul__(self, dense: Tensor) -> Tensor:
        return functional.embedding_bag(
            self.columns, dense.detach(), self.starts, mode="sum", per_sample_weights=self.values
        )


class Encoder:
    def __init__(self, model: Any) -> None:
        self.model, graph = model, model.graph
        weights = graph.weights(model.edge_weighting, 0.0, model.entity_embeddings.weight.dtype)
        count, nodes = len(graph.relations), graph.nodes
        lists = torch.repeat_interleave(graph.starts.diff())
        bundles, sides = lists // 2, lists % 2
        # Row b carries bundle b's message to its tails, and row count + b that to its heads.
        sent, received = bundles + sides * count, bundles + (1 - sides) * count
        self.collect, self.collect_back = (
            _Sparse(row, nodes, weights, 2 * count) for row in (sent, received)
        )
        self.deliver, self.deliver_back = (
            _Sparse(nodes, row, weights, model.num_entities) for row in (received, sent)
        )
        self.sizes = graph.relations.bincount(minlength=model.num_relations).tolist() * 2

    def __call__(self) -> Tensor:
        x = self.model.entity_embeddings.weight
        for i, layer in enumerate(self.model.layers):
            x, matrices = x.relu_() if i else x, layer.matrices
            if layer.coefficients is not None:
                matrices = torch.bmm(layer.coefficients, matrices.flatten(2))
            k = layer.matrices.shape[3]
            x = layer.self_loop(x).add_(_Messages.apply(x, matrices.view(len(self.sizes), -1, k, k), self))
        return x

    def blocks(self, rows: Tensor, k: int) -> tuple[Tensor, ...]:
        """For each relation, its rows as ``(blocks, rows, k)``."""
        return rows.unflatten(1, (-1, k)).transpose(0, 1).split(self.sizes, dim=1)

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        out, k = torch.empty_like(rows), matrices.shape[3]
        for part, matrix, result in zip(self.blocks(rows, k), matrices, self.blocks(out, k), strict=True):
            _product(part, matrix, result)
        return out


def _product(a: Tensor, b: Tensor, out: Tensor) -> None:
    if len(a) == 1:
        torch.mm(a[0], b[0], out=out[0])
    elif out.is_contiguous():
        torch.bmm(a, b, out=out)
    else:
        out.copy_(torch.bmm(a, b))


class _Messages(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, graph: Encoder) -> Tensor:
        sums = graph.collect @ x
        ctx.graph = graph
        ctx.save_for_backward(sums, matrices)
        return graph.deliver @ graph.multiply(sums, matrices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        graph, (sums, matrices) = ctx.graph, ctx.saved_tensors
        grads, k = graph.collect_back @ grad, matrices.shape[3]
        outer = torch.empty_like(matrices)
        for left, right, result in zip(graph.blocks(sums, k), graph.blocks(grads, k), outer, strict=True):
            _product(left.mT, right, result)
        return graph.deliver_back @ graph.multiply(grads, matrices.mT), outer, None
