"""Message passing, a bounded chunk of bundles at a time: sum the senders, multiply, add to the receivers.

Full matrices go through the relation matmul, on tensor cores. Blocks are multiplied elementwise. A program
walks the entries of several bundles in step, so it does best where neighbouring bundles are of like size.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import launch as schedule
from .checks import prepare
from .launch import TILES, blocks, launch, pieces
from .relation_matmul import relation_matmul, relation_outer
from .rows import load

(_TILE,) = TILES["bundles"]
_ROWS, _COLUMNS = tl.constexpr(_TILE.rows), tl.constexpr(_TILE.columns)


class _Lists(NamedTuple):
    """List i has the entries from ``starts[step i]`` up to the next start. Each names a row of a table."""

    starts: Any
    step: Any
    rows: Any
    weights: Any
    size: Any


@triton.jit
def _tile(count: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    CHUNKS: tl.constexpr = (WIDTH + _COLUMNS - 1) // _COLUMNS
    program = tl.program_id(0)
    i = (program // CHUNKS).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    j = program % CHUNKS * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    return i, j, (i < count) & (j < WIDTH)


@triton.jit(do_not_specialize=["count", "limit"])
def walk_kernel(
    sums: tl.tensor,
    table: tl.tensor,
    lists: _Lists,
    count: tl.tensor,
    limit: tl.tensor,
    D: tl.constexpr,
    STRIDE: tl.constexpr,
    SCATTER: tl.constexpr,
) -> None:
    """Add each list's weighted rows of ``table`` to its row of ``sums``, or with SCATTER the other way."""
    i, j, inside = _tile(count, D)
    at = tl.maximum(tl.load(lists.starts + lists.step * i, i < count, 0).to(tl.int64), 0)
    end = tl.minimum(tl.load(lists.starts + lists.step * i + 1, i < count, 0).to(tl.int64), lists.size)
    own = tl.load(sums + i * D + j, inside, 0.0)
    left = tl.max(end - at)
    while left > 0:
        row = tl.load(lists.rows + at, at < end, -1).to(tl.int64)
        weight = tl.load(lists.weights + at, at < end, 0.0)
        live = inside & (row >= 0) & (row < limit) & (weight != 0)
        if SCATTER:
            tl.atomic_add(table + row * STRIDE + j, weight * own, live, sem="relaxed")
        else:
            own += tl.where(live, weight * load(table + row * STRIDE + j, live), 0.0)
        at += 1
        left -= 1
    if not SCATTER:
        tl.store(sums + i * D + j, own, inside)


@triton.jit(do_not_specialize=["count", "limit"])
def block_matmul_kernel(
    out: tl.tensor,
    x: tl.tensor,
    matrices: tl.tensor,
    relations: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
    TRANSPOSE: tl.constexpr,
) -> None:
    i, j, inside = _tile(count, D)
    relation = tl.load(relations + i, i < count, -1).to(tl.int64)
    exists = inside & (relation >= 0) & (relation < limit)
    sums = tl.full((_ROWS, _COLUMNS), 0, out.dtype.element_ty)
    for step in range(K):
        inner = j // K * K + step
        at = j.to(tl.int64) * K + step if TRANSPOSE else inner.to(tl.int64) * K + j % K
        live = exists & (inner < D)
        sums = tl.fma(load(x + i * D + inner, live), load(matrices + relation * (D * K) + at, live), sums)
    tl.store(out + i * D + j, sums, inside)


@triton.jit(do_not_specialize=["count"])
def block_outer_kernel(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    bounds: tl.tensor,
    count: tl.tensor,
    D: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """A program adds ``x y^T`` over a relation's rows to some entries of its blocks."""
    CHUNKS: tl.constexpr = (D * K + _COLUMNS - 1) // _COLUMNS
    relation = (tl.program_id(0) // CHUNKS).to(tl.int64)
    entry = tl.program_id(0) % CHUNKS * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    row, column = entry // K, entry // (K * K) * K + entry % K
    used = (row < D) & (column < D)
    at, end = tl.load(bounds + relation), tl.minimum(tl.load(bounds + relation + 1), count)
    sums = tl.full((_ROWS, _COLUMNS), 0, out.dtype.element_ty)
    while at < end:
        i = at + tl.arange(0, _ROWS)[:, None]
        live = used & (i < end)
        sums = tl.fma(load(x + i * D + row, live), load(y + i * D + column, live), sums)
        at += _ROWS
    result = out + relation * (D * K) + entry
    tl.store(result, tl.load(result, used, 0.0) + tl.sum(sums, 0, keep_dims=True), used)


def _launch_rows(kernel: Any, rows: Tensor, *arguments: Any) -> None:
    programs = blocks(rows.shape[0], _TILE.rows) * blocks(rows.shape[1], _TILE.columns)
    launch(kernel, programs, _TILE, rows, rows, *arguments)


def _walk(sums: Tensor, table: Tensor, lists: _Lists, scatter: bool) -> None:
    sizes = sums.shape[0], table.shape[0], sums.shape[1], table.stride(0)
    _launch_rows(walk_kernel, sums, table, lists, *sizes, scatter)


class _Graph:
    def __init__(
        self, x: Tensor, relations: Tensor, starts: Tensor, nodes: Tensor, weights: Tensor, count: int
    ) -> None:
        self.relations, self.starts, self.nodes, self.weights = relations, starts, nodes, weights
        self.count, (self.node_count, self.d) = count, x.shape
        for name, ids, limit in (("relations", relations, count), ("starts", starts, nodes.shape[0] + 1)):
            fits = ((ids >= 0) & (ids < limit)).all() & (ids[:-1] <= ids[1:]).all()
            torch._assert_async(fits, f"kge_kernels: {name} must be sorted and in range")
        fits = ((nodes >= 0) & (nodes < self.node_count)).all()
        torch._assert_async(fits, "kge_kernels: nodes must be in range")

    def chunks(self) -> Iterator[slice]:
        return pieces(self.relations.shape[0], max(1, schedule.CHUNK_ELEMENTS // self.d))

    def _lists(self, chunk: slice, side: int) -> _Lists:
        starts = self.starts[2 * chunk.start + side :]
        return _Lists(starts, 2, self.nodes, self.weights, self.nodes.shape[0])

    def collect(self, table: Tensor, chunk: slice, side: int) -> Tensor:
        sums = self.weights.new_zeros(chunk.stop - chunk.start, self.d)
        _walk(sums, table, self._lists(chunk, side), scatter=False)
        return sums

    def deliver(self, table: Tensor, messages: Tensor, chunk: slice, side: int) -> None:
        if not torch.are_deterministic_algorithms_enabled():
            _walk(messages, table, self._lists(chunk, side), scatter=True)
            return
        # Each node collects its own messages. Those of other chunks are out of range, and so left out.
        nodes, order = self.nodes.sort(stable=True)
        starts = torch.searchsorted(nodes, torch.arange(self.node_count + 1, device=nodes.device))
        lists = torch.searchsorted(self.starts, order, right=True) - 1
        rows = torch.where(lists % 2 == side, lists // 2 - chunk.start, -1)
        _walk(table, messages, _Lists(starts, 1, rows, self.weights[order], nodes.shape[0]), scatter=False)

    def multiply(self, rows: Tensor, matrices: Tensor, chunk: slice, transpose: bool) -> Tensor:
        out, ids, k = torch.empty_like(rows), self.relations[chunk], matrices.shape[1] // self.d
        if k == self.d:
            relation_matmul(out, rows, matrices, None, ids, 1, transpose)
        else:
            sizes = rows.shape[0], self.count, self.d, k
            _launch_rows(block_matmul_kernel, out, rows, matrices.contiguous(), ids, *sizes, transpose)
        return out

    def add_outer(self, total: Tensor, x: Tensor, y: Tensor, chunk: slice) -> None:
        ids, k = self.relations[chunk], total.shape[1] // self.d
        if k == self.d:
            part = torch.empty_like(total)
            relation_outer(part, x, y, None, None, ids, 1)
            total.add_(part)
        else:
            bounds = torch.searchsorted(ids, torch.arange(self.count + 1, device=ids.device))
            programs = self.count * blocks(total.shape[1], _TILE.columns)
            launch(block_outer_kernel, programs, _TILE, total, total, x, y, bounds, x.shape[0], self.d, k)


def _half(table: Tensor, direction: int, dtype: torch.dtype | None = None) -> Tensor:
    return table.chunk(2)[direction].to(dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    # With out=, autocast leaves it alone.
    return torch.mm(a, b, out=a.new_empty(a.shape[0], b.shape[1]))


def _matrices(matrices: Tensor, coefficients: Tensor | None, direction: int, dtype: torch.dtype) -> Tensor:
    if coefficients is None:
        return _half(matrices, direction)
    return _product(_half(coefficients, direction, dtype), _half(matrices, direction, dtype))


def propagate(out: Tensor, x: Tensor, matrices: Tensor, coefficients: Tensor | None, *bundles: Any) -> None:
    graph = _Graph(x, *bundles)
    out.zero_()
    for direction in (0, 1):
        own = _matrices(matrices, coefficients, direction, out.dtype)
        for chunk in graph.chunks():
            messages = graph.multiply(graph.collect(x, chunk, direction), own, chunk, transpose=False)
            graph.deliver(out, messages, chunk, 1 - direction)


def propagate_backward(
    grads: Sequence[Tensor],
    slots: Sequence[int],
    grad: Tensor,
    x: Tensor,
    matrices: Tensor,
    coefficients: Tensor | None,
    *bundles: Any,
) -> None:
    graph, dtype = _Graph(x, *bundles), grad.dtype
    prepare(grad, zeroed=grads)
    x_grad, matrix_grad, mix_grad = [None if slot < 0 else grads[slot] for slot in [*slots, -1][:3]]
    for direction in (0, 1):
        own = _matrices(matrices, coefficients, direction, dtype)
        total = None if matrix_grad is None and mix_grad is None else grad.new_zeros(own.shape)
        for chunk in graph.chunks():
            sums = graph.collect(grad, chunk, 1 - direction)
            if x_grad is not None:
                graph.deliver(x_grad, graph.multiply(sums, own, chunk, transpose=True), chunk, direction)
            if total is not None:
                graph.add_outer(total, graph.collect(x, chunk, direction), sums, chunk)
        if total is None:
            continue
        if mix_grad is not None:
            _half(mix_grad, direction).add_(_product(total, _half(matrices, direction, dtype).T))
        if matrix_grad is not None:
            if coefficients is not None:
                total = _product(_half(coefficients, direction, dtype).T, total)
            _half(matrix_grad, direction).add_(total)
