"""Each query's loss against its negatives, and the loss's gradient by the scores, in one launch."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .activations import decay, relu, sigmoid
from .launch import TILES, blocks, launch
from .sets import Sets

(_TILE,) = TILES["sampled loss"]
_INFINITY = tl.constexpr(math.inf)


class _Matrix(NamedTuple):
    start: Any
    row_stride: Any
    column_stride: Any


@triton.jit
def _at(x: _Matrix, b: tl.tensor, k: tl.tensor) -> tl.tensor:
    return x.start + b * x.row_stride + k * x.column_stride


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    rounded = (1 + x) - 1
    return tl.where(rounded == 0, x, tl.log(1 + x) * (x / rounded))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tuple:
    """With its derivative."""
    return relu(x, 0)[0] + _log1p(decay(x)), sigmoid(x, 0)[0]


@triton.jit
def _is_member(ids: tl.tensor, known: Sets, first: tl.tensor, last: tl.tensor) -> tl.tensor:
    """A binary search in each row's span."""
    at, left = tl.broadcast_to(first, ids.shape), last - first
    while tl.max(left) > 1:
        half = left // 2
        at += tl.where(tl.load(known.members + (at + half) * known.stride, half > 0, 0) <= ids, half, 0)
        left -= half
    return (left > 0) & (tl.load(known.members + at * known.stride, left > 0, 0) == ids)


@triton.jit
def _terms(
    n: tl.tensor,
    kept: tl.tensor,
    top: tl.tensor,
    margin: tl.tensor,
    temperature: tl.tensor,
    LOSS: tl.constexpr,
) -> tl.tuple:
    """Each negative's weight, and its loss and gradient before they are divided by the sum of the weights."""
    if LOSS == "softmax":
        weight = decay(n + margin - top)
        value, slope = weight, weight
    elif LOSS == "adversarial":
        weight = decay(temperature * n - top)
        value, slope = _softplus(margin + n)
        value, slope = weight * value, weight * slope
    else:
        weight = tl.full(n.shape, 1, n.dtype)
        value, slope = relu(margin - top + n, 0)
    return tl.where(kept, weight, 0.0), tl.where(kept, value, 0.0), tl.where(kept, slope, 0.0)


@triton.jit(do_not_specialize=["size", "queries", "count"])
def sampled_loss_kernel(
    losses: tl.tensor,
    true_grads: _Matrix,
    grads: _Matrix,
    true_scores: _Matrix,
    scores: _Matrix,
    answers: _Matrix,
    negatives: _Matrix,
    known: Sets,
    size: tl.tensor,
    queries: tl.tensor,
    count: tl.tensor,
    given_margin: tl.float64,
    given_temperature: tl.float64,
    LOSS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    live, lane = b < queries, tl.arange(0, BLOCK)[None, :].to(tl.int64)
    positive, answer = tl.load(_at(true_scores, b, 0), live, 0.0), tl.load(_at(answers, b, 0), live, 0)
    margin = tl.full((1, 1), given_margin, positive.dtype)
    temperature = tl.full((1, 1), given_temperature, positive.dtype)
    if known is not None:
        span = known.spans + b * known.row_stride
        first, last = tl.load(span, live, 0), tl.load(span + known.column_stride, live, 0)
        fits = (first >= 0) & (first <= last) & (last <= size)
        tl.device_assert(fits, "kge_kernels: spans must lie within members")
        last = tl.where(fits, last, first)

    # Until the last pass, the gradients mark the negatives that are kept.
    top = tl.full((ROWS, 1), -_INFINITY, positive.dtype) if LOSS == "adversarial" else positive
    start = count * 0
    while start < count:
        k = start + lane
        inside = live & (k < count)
        ids = tl.load(_at(negatives, b, k), inside, 0)
        kept = inside & (ids != answer)
        if known is not None:
            kept &= ~_is_member(ids, known, first, last)
        tl.store(_at(grads, b, k), kept.to(positive.dtype), inside)
        if LOSS != "margin":
            n = tl.load(_at(scores, b, k), inside, 0.0)
            logits = tl.where(kept, n + margin if LOSS == "softmax" else temperature * n, -_INFINITY)
            top = tl.maximum(top, tl.max(logits, 1, keep_dims=True))
        start += BLOCK
    tl.debug_barrier()

    weights = tl.full((ROWS, 1), 0, positive.dtype)
    values, slopes, start = weights, weights, count * 0
    while start < count:
        k = start + lane
        inside = live & (k < count)
        n, kept = tl.load(_at(scores, b, k), inside, 0.0), tl.load(_at(grads, b, k), inside, 0.0) != 0
        terms = _terms(n, kept, top, margin, temperature, LOSS)
        weights += tl.sum(terms[0], 1, keep_dims=True)
        values += tl.sum(terms[1], 1, keep_dims=True)
        slopes += tl.sum(terms[2], 1, keep_dims=True)
        start += BLOCK

    if LOSS == "softmax":
        own = decay(positive - top)
        loss = (top - positive) + _log1p((own - 1) + weights)
        weights += own
    else:
        # The largest weight is 1, if any negative is kept.
        weights = tl.maximum(weights, 1.0, tl.PropagateNan.ALL)
        loss = values / weights
    slope = slopes / weights
    if LOSS == "adversarial":
        own, slope = _softplus(-margin - positive)
        loss += own
    tl.store(losses + b, loss, live)
    tl.store(_at(true_grads, b, 0), -slope, live)

    start = count * 0
    while start < count:
        k = start + lane
        inside = live & (k < count)
        n, kept = tl.load(_at(scores, b, k), inside, 0.0), tl.load(_at(grads, b, k), inside, 0.0) != 0
        grad = _terms(n, kept, top, margin, temperature, LOSS)[2] / weights
        # The thread that stores an element need not be the one that has read its mark.
        tl.debug_barrier()
        tl.store(_at(grads, b, k), grad, inside)
        start += BLOCK


def sampled_loss(
    losses: Tensor,
    true_grads: Tensor,
    grads: Tensor,
    true_scores: Tensor,
    scores: Tensor,
    answers: Tensor,
    negatives: Tensor,
    spans: Tensor | None,
    members: Tensor | None,
    loss: str,
    margin: float,
    temperature: float,
) -> None:
    matrices = (true_grads, grads, true_scores, scores, answers.unsqueeze(1), negatives.expand(scores.shape))
    known, size = None, 0
    if spans is not None and members is not None:
        known, size = Sets(spans, spans.stride(0), spans.stride(1), members, members.stride(0)), len(members)
    launch(
        sampled_loss_kernel,
        blocks(len(losses), _TILE.rows),
        _TILE,
        losses,
        losses,
        *[_Matrix(x, *x.stride()) for x in matrices],
        *(known, size, *scores.shape, float(margin), float(temperature), loss, _TILE.rows, _TILE.columns),
        asserts=True,
    )
