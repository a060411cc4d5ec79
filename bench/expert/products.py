"""Matrix products: plain, grouped by relation, and against sampled rows."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bench.expert import tricks
from bench.expert.tricks import fused, varying


@functools.cache
def _has_bfloat16() -> bool:
    """Without AVX-512, torch multiplies bfloat16 matrices in a slow loop."""
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """``a @ b.T + bias``."""
    if (
        a.dtype == torch.bfloat16
        and a.is_cpu
        and len(a) * b.numel() > 2**18
        and len(a) > 1
        and not _has_bfloat16()
    ):
        return product(a.float(), b.float(), None if bias is None else bias.float()).bfloat16()
    worthwhile = len(a) * b.numel() > 2**20 and a.is_cpu and a.dtype == torch.float32
    if not (worthwhile and "onednn" in tricks.enabled and torch.backends.mkldnn.is_available()):
        return functional.linear(a, b, bias)
    return _OneDNNProduct.apply(a, b, bias)


class _OneDNNProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(a, b)
        # oneDNN falls back on its reference loop for any layout but row-major and column-major.
        b = b if b.T.is_contiguous() else b.contiguous()
        # The op that Inductor emits for a frozen linear layer.
        return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        needs_a, needs_b, needs_bias = ctx.needs_input_grad
        return (
            product(grad, b.T) if needs_a else None,
            _transposed_product(grad, a) if needs_b else None,
            grad.sum(0) if needs_bias else None,
        )


def _transposed_product(a: Tensor, b: Tensor) -> Tensor:
    """``a.T @ b``. oneDNN copies a transposed left operand, so the narrower one goes there."""
    return product(a.T, b.T) if a.shape[1] <= b.shape[1] else product(b.T, a.T).T


@dataclass
class Relations:
    """The relations of a batch: tables and ids, or rows that the caller has gathered (no ids)."""

    tables: list[Tensor]
    ids: Tensor | None

    def __getitem__(self, index: int) -> Tensor:
        return self.gather(self.tables[index])

    def gather(self, table: Tensor) -> Tensor:
        return table if self.ids is None else table.index_select(0, self.ids)

    def distinct(self) -> "Relations":
        """The same relations, in tables without unused rows."""
        if self.ids is None:
            return self
        used, ids = self.ids.unique(return_inverse=True)
        return Relations([table.index_select(0, used) for table in self.tables], ids)

    def matmul(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Each row of ``x`` times its relation's ``(..., i, o)`` matrices, as ``(B, ..., o)``."""
        if self.ids is None:
            return _stream_matrices(varying(x), varying(matrices), None)
        if len(x) <= 1024 and "compile" in tricks.enabled and not torch.is_grad_enabled():
            return _stream_matrices(varying(x), varying(matrices), varying(self.ids))
        return (_GroupedMatmul.apply if x.is_cpu else padded_matmul)(x, matrices, self.ids)


@fused
def _stream_matrices(x: Tensor, matrices: Tensor, ids: Tensor | None) -> Tensor:
    x = x.view(len(x), *[1] * (matrices.ndim - 3), -1, 1)
    return (x * (matrices if ids is None else matrices[ids])).sum(-2)


class _GroupedMatmul(torch.autograd.Function):
    """One product per relation, written straight into the result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, ids: Tensor) -> Tensor:
        ids, order = ids.sort()
        ctx.relations, ctx.counts = (part.tolist() for part in ids.unique_consecutive(return_counts=True))
        x, restore = x.index_select(0, order), torch.empty_like(order)
        restore[order] = torch.arange(len(order))
        ctx.save_for_backward(x, matrices, order, restore)
        out = x.new_empty(*matrices.shape[1:-2], len(x), matrices.shape[-1])
        groups = zip(ctx.relations, x.split(ctx.counts), out.split(ctx.counts, -2), strict=True)
        for relation, rows, target in groups:
            torch.matmul(rows, matrices[relation], out=target)
        return out.movedim(-2, 0).index_select(0, restore)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, matrices, order, restore = ctx.saved_tensors
        grad = grad.index_select(0, order).movedim(0, -2)
        grad_x, grad_matrices = x.new_empty(*grad.shape[:-1], x.shape[-1]), torch.zeros_like(matrices)
        parts = (tensor.split(ctx.counts, -2) for tensor in (x, grad, grad_x))
        for relation, rows, incoming, target in zip(ctx.relations, *parts, strict=True):
            torch.matmul(incoming, matrices[relation].mT, out=target)
            torch.matmul(rows.T, incoming, out=grad_matrices[relation])
        return grad_x.sum_to_size(x.shape).index_select(0, restore), grad_matrices, None


def padded_matmul(x: Tensor, matrices: Tensor, ids: Tensor, block: int = 32) -> Tensor:
    """One batched product over blocks of rows that share a relation: a GPU cannot afford a loop."""
    ids, order = ids.sort()
    position = torch.arange(len(ids), device=ids.device) - torch.searchsorted(ids, ids)
    opens_block = position % block == 0
    slots = torch.empty_like(ids).scatter_(0, order, (opens_block.cumsum(0) - 1) * block + position % block)
    owners = ids[opens_block]
    padded = x.new_zeros(len(owners) * block, x.shape[1]).index_copy(0, slots, x)
    out = padded.view(len(owners), *[1] * (matrices.ndim - 3), block, -1) @ matrices.index_select(0, owners)
    return out.movedim(-2, 1).flatten(0, 1).index_select(0, slots)


def sampled_dots(query: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    """``<query[b], table[ids[b, k]]>`` with no gathered copy, forward or backward."""
    return _Sampled.apply(query, table, ids, False)


def sampled_squares(query: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    """The same for ``|query[b] - table[ids[b, k]]|^2``."""
    return _Sampled.apply(query, table, ids, True)


@fused
def _gathered(query: Tensor, table: Tensor, ids: Tensor, squares: bool) -> Tensor:
    rows, query = table[ids], query[:, None]
    return ((query - rows).square() if squares else query * rows).sum(-1)


class _Sampled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, table: Tensor, ids: Tensor, squares: bool) -> Tensor:
        ctx.arguments = query.detach(), table.detach(), ids, squares
        return _gathered(varying(query.detach()), table.detach(), varying(ids), squares)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, table, ids, squares = ctx.arguments
        weights, entities = -2 * grad if squares else grad, ids.flatten()
        grad_query = functional.embedding_bag(ids, table, per_sample_weights=weights, mode="sum")
        # Sorted by entity, the scatter into the table is a weighted bag of queries.
        order, counts = entities.int().argsort(), entities.bincount(minlength=len(table))
        owners = torch.arange(len(ids), device=ids.device).repeat_interleave(ids.shape[1])
        grad_table = functional.embedding_bag(
            owners.index_select(0, order),
            query,
            counts.cumsum(0) - counts,
            per_sample_weights=weights.flatten().index_select(0, order),
            mode="sum",
        )
        if squares:
            totals = weights.new_zeros(len(table)).index_add_(0, entities, weights.flatten())
            grad_query.addcmul_(query, weights.sum(1, keepdim=True), value=-1)
            grad_table.addcmul_(table, totals[:, None], value=-1)
        return grad_query, grad_table, None, None
