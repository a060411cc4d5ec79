"""R-GCN's encoder in plain PyTorch, with as little arithmetic as our kernels: it borrows their bundles.

Relations of like size are padded into batches that fit the cache. For each, a sparse product sums the
senders and one batched product makes the messages; a last sparse product delivers them all. The backward
pass is written out. Edge weights, index lists and the buffer of messages are made once.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from bench.expert import tricks
from bench.expert.products import product
from bench.expert.tricks import fused, varying

#: Up to this size, compiled loops with a block in each lane beat matrix products.
_SMALL_BLOCK = 10
#: From this many rows for each matrix, oneDNN's grouped convolution repays the repacking of its weights.
_ROWS_TO_CONVOLVE = 48
#: A batch's relations have at least this share of its first one's bundles; padding costs less in lanes.
_FILL, _FILL_IN_LANES = 0.85, 0.7


class _Sparse:
    """A CSR matrix, times dense rows."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, span: range) -> None:
        (kept,) = ((rows >= span.start) & (rows < span.stop)).nonzero(as_tuple=True)
        order = kept[rows[kept].argsort(stable=True)]
        self.columns, self.values = columns[order].int(), values[order]
        self.starts = torch.searchsorted(rows[order], torch.arange(span.start, span.stop + 1).to(rows)).int()

    def __matmul__(self, dense: Tensor) -> Tensor:
        options: dict[str, Any] = {
            "mode": "sum",
            "per_sample_weights": self.values,
            "include_last_offset": True,
        }
        return functional.embedding_bag(self.columns, dense, self.starts, **options)


class _Batch:
    """Some of a window's matrices, each with ``length`` padded rows."""

    senders: _Sparse
    receivers: _Sparse

    def __init__(self, matrices: range, length: int, first: int, convolves: bool) -> None:
        self.matrices, self.length, self.convolves = slice(matrices.start, matrices.stop), length, convolves
        self.span = range(first, first + len(matrices) * length)

    def view(self, rows: Tensor) -> Tensor:
        """As ``(matrices, length, ...)``. A convolution wants the matrices to take turns."""
        if self.convolves:
            return rows.unflatten(0, (self.length, -1)).transpose(0, 1)
        return rows.unflatten(0, (-1, self.length))


class _Window(NamedTuple):
    """Relations of one direction, whose matrices are made together, and their batches."""

    direction: int
    relations: Tensor
    batches: list[_Batch]


def _windows(sizes: Tensor, most: int, fill: float, onednn: bool) -> Iterator[_Window]:
    first, order = 0, sizes.argsort(descending=True, stable=True)[: int(sizes.count_nonzero())]
    convolved = onednn * int((sizes >= _ROWS_TO_CONVOLVE).sum())
    parts = [
        (part, i == 0) for i, half in enumerate(order.tensor_split([convolved])) for part in half.split(most)
    ]
    for direction, (relations, convolves) in itertools.product((0, 1), parts):
        start, batches, rows = 0, [], sizes[relations].tolist()
        while start < len(rows):
            count = sum(length >= fill * rows[start] - 1 for length in rows[start:])
            batches.append(_Batch(range(start, start + count), rows[start], first, convolves))
            start, first = start + count, batches[-1].span.stop
        if batches:
            yield _Window(direction, relations, batches)


class Encoder:
    """It uses the tricks that are on when it is made."""

    def __init__(self, model: Any) -> None:
        self.model, graph, table = model, model.bundles, model.entity_embeddings.weight
        d, self.k = model.layers[0].matrices.shape[2:]
        self.in_lanes = "compile" in tricks.enabled and self.k <= _SMALL_BLOCK and self.k < d
        onednn = "onednn" in tricks.enabled and table.is_cpu and table.dtype == torch.float32
        sizes = graph.relations.bincount(minlength=model.num_relations)
        most = max(1, tricks.chunk_elements(table) // (4 * d * self.k))
        self.windows = list(
            _windows(sizes, most, _FILL_IN_LANES if self.in_lanes else _FILL, onednn and not self.in_lanes)
        )
        self.messages = table.new_empty(self.windows[-1].batches[-1].span.stop, d)
        self.outers = table.new_empty(min(most, len(sizes)), d // self.k, self.k, self.k)

        # Each bundle has a row of messages for its tails, and one for its heads.
        rows = sizes.new_empty(2, len(sizes), int(sizes.max()))
        for direction, relations, batches in self.windows:
            for batch in batches:
                numbers = torch.arange(batch.span.start, batch.span.stop, device=table.device)
                rows[direction, relations[batch.matrices], : batch.length] = batch.view(numbers)
        lists = torch.repeat_interleave(graph.starts.diff())
        bundles, sides = lists // 2, lists % 2
        relations = graph.relations[bundles]
        places = bundles - (sizes.cumsum(0) - sizes)[relations]
        sent, received = rows[sides, relations, places], rows[1 - sides, relations, places]
        weights = graph.weights(model.edge_weighting, 0.0, table.dtype)
        for batch in (batch for window in self.windows for batch in window.batches):
            batch.senders, batch.receivers = (
                _Sparse(x, graph.nodes, weights, batch.span) for x in (sent, received)
            )
        self.deliver, self.deliver_back = (
            _Sparse(graph.nodes, x, weights, range(len(table))) for x in (received, sent)
        )

    def __call__(self) -> Tensor:
        x, k = self.model.entity_embeddings.weight, self.k if self.in_lanes else 1

        def lanes(x: Tensor) -> Tensor:
            """Element i of every block side by side. All layers keep this order."""
            return x.unflatten(-1, (-1, k)).mT.flatten(-2)

        x = lanes(x)
        for i, layer in enumerate(self.model.layers):
            x, matrices = x.relu_() if i else x, layer.matrices.unflatten(2, (-1, self.k))
            messages = _Messages.apply(x, matrices, layer.coefficients, self)
            x = messages.add_(
                product(x, lanes(lanes(layer.self_loop.weight).T).T, lanes(layer.self_loop.bias))
            )
        return x.unflatten(1, (k, -1)).mT.flatten(1)

    def matrices(self, stored: Tensor, mix: Tensor | None) -> Iterator[Tensor]:
        """Each window's matrices, laid out as its products read them."""

        @functools.cache
        def laid_out(convolves: bool) -> Tensor:
            return (
                stored.movedim(2, 4) if self.in_lanes else stored.mT if convolves else stored
            ).contiguous()

        for direction, relations, batches in self.windows:
            own = laid_out(batches[0].convolves)[direction]
            if mix is None:
                yield own.index_select(0, relations)
            else:
                yield product(mix[direction, relations], own.flatten(1).T).view(-1, *own.shape[1:])

    def multiply(self, batch: _Batch, rows: Tensor, matrices: Tensor) -> None:
        out, matrices = self.messages[batch.span.start : batch.span.stop], matrices[batch.matrices]
        if self.in_lanes:
            _multiply_in_lanes(self.lanes(batch, rows), varying(matrices), self.lanes(batch, out))
        elif batch.convolves:
            image = rows.view(1, batch.length, 1, -1).permute(0, 3, 1, 2)
            result = functional.conv2d(
                image, matrices.view(-1, self.k, 1, 1), groups=image.shape[1] // self.k
            )
            out.copy_(result.permute(0, 2, 3, 1).view(out.shape))
        elif self.k == rows.shape[1]:
            torch.bmm(batch.view(rows), matrices[:, 0], out=batch.view(out))
        else:
            self.blocks(batch, out).copy_(self.blocks(batch, rows) @ matrices)

    def outer(self, batch: _Batch, left: Tensor, right: Tensor) -> None:
        out = self.outers[batch.matrices]
        if self.in_lanes:
            out.copy_(_outer_in_lanes(self.lanes(batch, left), self.lanes(batch, right)).movedim(3, 1))
        else:
            torch.matmul(self.blocks(batch, left).mT, self.blocks(batch, right), out=out)

    def lanes(self, batch: _Batch, rows: Tensor) -> Tensor:
        """As ``(matrices, length, k, blocks)``."""
        return varying(batch.view(rows).unflatten(2, (self.k, -1)), 2)

    def blocks(self, batch: _Batch, rows: Tensor) -> Tensor:
        """As ``(matrices, blocks, length, k)``."""
        return batch.view(rows).unflatten(2, (-1, self.k)).transpose(1, 2)


@fused
def _multiply_in_lanes(rows: Tensor, matrices: Tensor, out: Tensor) -> None:
    terms = [rows[:, :, i, None] * matrices[:, None, i] for i in range(rows.shape[2])]
    out.copy_(sum(terms[1:], terms[0]))


@fused
def _outer_in_lanes(left: Tensor, right: Tensor) -> Tensor:
    return torch.stack([(left[:, :, i, None] * right).sum(1) for i in range(left.shape[2])], 1)


class _Messages(torch.autograd.Function):
    """``stored`` are ``(2, count, blocks, k, k)`` matrices, or bases to ``mix``."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stored: Tensor, mix: Tensor | None, graph: Encoder) -> Tensor:
        x, stored, mix, graph = ctx.inputs = (
            x.detach(),
            stored.detach(),
            mix if mix is None else mix.detach(),
            graph,
        )
        for window, matrices in zip(graph.windows, graph.matrices(stored, mix), strict=True):
            for batch in window.batches:
                graph.multiply(batch, batch.senders @ x, matrices)
        return graph.deliver @ graph.messages

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, stored, mix, graph), grad = ctx.inputs, grad.contiguous()
        stored_grad, mix_grad = torch.zeros_like(stored), None if mix is None else torch.zeros_like(mix)
        for (direction, relations, batches), matrices in zip(
            graph.windows, graph.matrices(stored.mT, mix), strict=True
        ):
            for batch in batches:
                grads = batch.receivers @ grad
                graph.multiply(batch, grads, matrices)
                graph.outer(batch, batch.senders @ x, grads)
            outers = graph.outers[: len(relations)]
            if mix_grad is None:
                stored_grad[direction, relations] = outers
            else:
                stored_grad[direction].flatten(1).addmm_(mix[direction, relations].T, outers.flatten(1))
                mix_grad[direction, relations] = product(outers.flatten(1), stored[direction].flatten(1))
        return graph.deliver_back @ graph.messages, stored_grad, mix_grad, None
