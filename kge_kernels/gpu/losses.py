"""The 1-vs-all losses as reductions of the sweep (see ``ops/losses.py``)."""

import math
import struct
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..definitions.arguments import Sweep as SweepArguments
from .activations import decay, sigmoid
from .launch import TILES, blocks, launch
from .sets import as_mask
from .sweep import Block, Reduction, Scored, Sweep
from .sweep_gradients import Planes, differentiate_sweep, store_planes

(_MERGE,) = TILES["merge"]
_INFINITY = tl.constexpr(math.inf)


class _Loss(NamedTuple):
    #: ``(B, spans, 3)`` in float64: the largest score, the sum of exponentials, and the sum of other terms.
    sums: Any
    on: Any
    off: Any


class _Saved(NamedTuple):
    grad: Any
    normalizers: Any
    on: Any
    off: Any


class _LossGradient(NamedTuple):
    saved: Any
    planes: Any


def _bits(on: float, off: float) -> tuple[int, int]:
    """Labels travel as the bits of a float64, because Triton rounds float arguments to float32."""
    return struct.unpack("qq", struct.pack("dd", on, off))


@triton.jit
def _labels(tile: Scored, labels: tl.tuple, F: tl.constexpr) -> tl.tensor:
    on = tl.cast(labels.on, tl.int64).to(tl.float64, bitcast=True).to(F.dtype)
    off = tl.cast(labels.off, tl.int64).to(tl.float64, bitcast=True).to(F.dtype)
    return tl.where(as_mask(tile.members, F.tile.others), on, off)


@triton.jit
def _row_sums(terms: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In float64, for a sum over millions of candidates."""
    return tl.sum(tl.where(mask, terms, 0.0), 1, keep_dims=True).to(tl.float64)


@triton.jit
def _start(loss: _Loss, block: Block, F: tl.constexpr) -> tl.tuple:
    zeros = tl.full(block.b.shape, 0, tl.float64)
    return tl.full(block.b.shape, -_INFINITY, F.dtype), zeros, zeros


@triton.jit
def _softmax(state: tl.tuple, tile: Scored, loss: _Loss, block: Block, F: tl.constexpr) -> tl.tuple:
    before, exponentials, terms = state
    scores, live, labels = tile.scores, tile.pairs.live, _labels(tile, loss, F)
    largest = tl.maximum(before, tl.max(tl.where(live, scores, -_INFINITY), 1, keep_dims=True))
    shift = tl.where(largest == -_INFINITY, 0.0, largest)
    exponentials = exponentials * tl.exp(before - shift) + _row_sums(tl.exp(scores - shift), live)
    return largest, exponentials, terms - _row_sums(labels * scores, live & (labels != 0))


@triton.jit
def _sigmoid(state: tl.tuple, tile: Scored, loss: _Loss, block: Block, F: tl.constexpr) -> tl.tuple:
    largest, exponentials, terms = state
    # softplus(s) = max(s, 0) + log1p(exp(-|s|)), and the label's term joins the first before either is large.
    slope = (tile.scores > 0).to(F.dtype) - _labels(tile, loss, F)
    terms += _row_sums(slope * tile.scores, tile.pairs.live & (slope != 0))
    small = decay(tl.where(tile.pairs.live, tile.scores, _INFINITY))
    rounded = (1 + small) - 1
    log1p = tl.where(rounded == 0, small, tl.log(1 + small) * (small / rounded))
    return largest, exponentials, terms + tl.sum(log1p, 1, keep_dims=True).to(tl.float64)


@triton.jit
def _finish(state: tl.tuple, loss: _Loss, block: Block, F: tl.constexpr) -> None:
    at = loss.sums + (block.b * block.pieces + block.piece) * 3
    for i in tl.static_range(3):
        tl.store(at + i, state[i].to(tl.float64), block.live)


@triton.jit
def _store_gradient(
    probabilities: tl.tensor, tile: Scored, loss: _LossGradient, block: Block, F: tl.constexpr
) -> None:
    grad = tl.load(loss.saved.grad + block.b, block.live, 0.0) * (
        probabilities - _labels(tile, loss.saved, F)
    )
    store_planes(grad, tile, loss.planes, block, F)


@triton.jit
def _softmax_gradient(
    state: tl.tuple, tile: Scored, loss: _LossGradient, block: Block, F: tl.constexpr
) -> tl.tuple:
    largest = tl.load(loss.saved.normalizers + 2 * block.b, block.live, 0.0)
    exponentials = tl.load(loss.saved.normalizers + 2 * block.b + 1, block.live, 1.0)
    _store_gradient(tl.exp(tile.scores - largest) / exponentials, tile, loss, block, F)
    return state


@triton.jit
def _sigmoid_gradient(
    state: tl.tuple, tile: Scored, loss: _LossGradient, block: Block, F: tl.constexpr
) -> tl.tuple:
    _store_gradient(sigmoid(tile.scores, 0.0)[0], tile, loss, block, F)
    return state


_LOSSES = {
    "softmax": Reduction(_softmax, _start, _finish),
    "sigmoid": Reduction(_sigmoid, _start, _finish, costly=True),
}
_GRADIENTS = {"softmax": Reduction(_softmax_gradient), "sigmoid": Reduction(_sigmoid_gradient)}


@triton.jit(do_not_specialize=["count", "pieces"])
def merge_losses_kernel(
    losses: tl.tensor,
    normalizers: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    pieces: tl.tensor,
    SOFTMAX: tl.constexpr,
    ROWS: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    largest = tl.full((ROWS,), -_INFINITY, tl.float64)
    exponentials = tl.full((ROWS,), 0, tl.float64)
    total, first = exponentials, pieces * 0
    while first < pieces:
        piece = first + tl.arange(0, PIECES)[None, :]
        at, live = sums + (b[:, None] * pieces + piece) * 3, (b < count)[:, None] & (piece < pieces)
        before, maxima = largest, tl.load(at, live, -_INFINITY)
        largest = tl.maximum(before, tl.max(maxima, 1))
        shift = tl.where(largest == -_INFINITY, 0.0, largest)
        shares = tl.load(at + 1, live, 0.0) * tl.exp(maxima - shift[:, None])
        exponentials = exponentials * tl.exp(before - shift) + tl.sum(shares, 1)
        total += tl.sum(tl.load(at + 2, live, 0.0), 1)
        first += PIECES
    tl.store(losses + b, total + (largest + tl.log(exponentials)) if SOFTMAX else total, b < count)
    tl.store(normalizers + 2 * b, largest if SOFTMAX else exponentials, b < count)
    tl.store(normalizers + 2 * b + 1, exponentials, b < count)


def sweep_loss(losses: Tensor, normalizers: Tensor, x: SweepArguments, *own: Any) -> None:
    spans, members, link, on, off = own
    problem = Sweep(x, use="gradient").with_sets(spans, members)
    queries, parts = losses.shape[0], []
    for ids in problem.stretches():
        pieces, _ = problem.spans(queries, ids.stop - ids.start)
        parts.append(losses.new_empty(queries, pieces, 3, dtype=torch.float64))
        problem.run(_LOSSES[link], _Loss(parts[-1], *_bits(on, off)), ids)
    sums = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    sizes = queries, sums.shape[1], link == "softmax", _MERGE.rows, _MERGE.others
    launch(merge_losses_kernel, blocks(queries, _MERGE.rows), _MERGE, sums, losses, normalizers, sums, *sizes)


def sweep_loss_backward(
    grads: list[Tensor], slots: list[int], grad: Tensor, normalizers: Tensor, x: SweepArguments, *own: Any
) -> None:
    spans, members, link, on, off = own
    problem, labels = Sweep(x, use="gradient").with_sets(spans, members), _bits(on, off)

    def fill(planes: Planes, rows: slice, ids: slice) -> None:
        problem.run(
            _GRADIENTS[link], _LossGradient(_Saved(grad[rows], normalizers[rows], *labels), planes), ids, rows
        )

    differentiate_sweep(problem, grads, slots, fill)


def sweep_loss_gradients(
    grads: list[Tensor], slots: list[int], losses: Tensor, x: SweepArguments, *own: Any
) -> None:
    grad, normalizers = losses.clone(), losses.new_empty(losses.shape[0], 2)
    sweep_loss(losses, normalizers, x, *own)
    sweep_loss_backward(grads, slots, grad, normalizers, x, *own)
