"""The 1-vs-all losses (see ``ops/losses.py``), a bounded rectangle of scores at a time.

A sweep stores the scores. Then a program for each query sums its loss, or turns its scores into their
gradient in place. Where a rectangle spans all candidates it does both, so nothing is scored twice.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..definitions.arguments import Sweep as SweepArguments
from .activations import decay, sigmoid
from .checks import chores, do_chores
from .launch import CHUNK_ELEMENTS, TILES, chunks, launch, padded, pieces, whole_tiles
from .projecting import any_sweep
from .sets import Sets, as_mask, mark_row, marking
from .sweep import Matrix
from .sweep_gradients import add_gradients

(_TILE,) = TILES["loss"]
_WORDS, _LANES = tl.constexpr(_TILE.rows), tl.constexpr(_TILE.others)
_INFINITY = tl.constexpr(math.inf)
#: With fewer queries in a rectangle, passes over the table cost more than scoring twice.
_FEWEST_KEPT = 128


class _Numbers(NamedTuple):
    """They travel as the bits of a float64, because Triton rounds float arguments to float32."""

    on: Any
    off: Any
    #: The factor on all losses and gradients.
    scale: Any


@triton.jit
def _number(bits: tl.tensor) -> tl.tensor:
    return tl.cast(bits, tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def _tile(
    row: tl.tensor, words: tl.tensor, first: tl.tensor, width: tl.tensor, numbers: _Numbers
) -> tl.tuple:
    """From the candidate ``first`` on: the scores, their labels, which of them exist, and their places."""
    word = first // _LANES + tl.arange(0, _WORDS)[:, None]
    at, exists = word * _LANES + tl.arange(0, _LANES)[None, :], word * _LANES < width
    # The row is padded to whole words, and loads as vectors. Atomics set the bits past the first cache.
    scores, bits = tl.load(row + at, exists, 0.0), tl.load(words + word, exists, 0, cache_modifier=".cg")
    on, off = _number(numbers.on).to(scores.dtype), _number(numbers.off).to(scores.dtype)
    return scores, tl.where(as_mask(bits, _LANES), on, off), at < width, row + at, exists


@triton.jit
def _row_sums(terms: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """In float64, for a sum over millions of candidates."""
    return tl.sum(tl.where(mask, terms, 0.0), 1, keep_dims=True).to(tl.float64)


@triton.jit
def _shift(largest: tl.tensor) -> tl.tensor:
    return tl.where(largest == -_INFINITY, 0.0, largest)


@triton.jit
def _softmax(state: tl.tuple, scores: tl.tensor, labels: tl.tensor, live: tl.tensor) -> tl.tuple:
    before, exponentials, terms = state
    largest = tl.maximum(before, tl.max(tl.where(live, scores, -_INFINITY), 1, keep_dims=True))
    shift = _shift(largest)
    exponentials = exponentials * tl.exp(before - shift) + _row_sums(tl.exp(scores - shift), live)
    return largest, exponentials, terms - _row_sums(labels * scores, live & (labels != 0))


@triton.jit
def _sigmoid(state: tl.tuple, scores: tl.tensor, labels: tl.tensor, live: tl.tensor) -> tl.tuple:
    largest, exponentials, terms = state
    # softplus(s) = max(s, 0) + log1p(exp(-|s|)), and the label's term joins the first before either is large.
    slope = (scores > 0).to(scores.dtype) - labels
    terms += _row_sums(slope * scores, live & (slope != 0))
    small = decay(tl.where(live, scores, _INFINITY))
    rounded = (1 + small) - 1
    log1p = tl.where(rounded == 0, small, tl.log(1 + small) * (small / rounded))
    return largest, exponentials, terms + tl.sum(log1p, 1, keep_dims=True).to(tl.float64)


@triton.jit
def _sums(
    row: tl.tensor,
    words: tl.tensor,
    width: tl.tensor,
    numbers: _Numbers,
    earlier: tl.tensor,
    begin: tl.tensor,
    SOFTMAX: tl.constexpr,
) -> tl.tuple:
    """The largest score, the sum of exponentials and that of other terms, with the ``earlier`` ones."""
    DTYPE: tl.constexpr = row.dtype.element_ty
    zeros = tl.full((_WORDS, 1), 0, tl.float64)
    state = tl.full((_WORDS, 1), -_INFINITY, DTYPE), zeros, zeros
    if earlier is not None:
        place = tl.arange(0, _WORDS)[:, None]
        at, own = earlier + place, (place == 0) & (place < begin)
        state = tl.load(at, own, -_INFINITY).to(DTYPE), tl.load(at + 1, own, 0.0), tl.load(at + 2, own, 0.0)
    first = width * 0
    while first < width:
        scores, labels, live, _, _ = _tile(row, words, first, width, numbers)
        state = _softmax(state, scores, labels, live) if SOFTMAX else _sigmoid(state, scores, labels, live)
        first += _WORDS * _LANES
    maxima = state[0].to(tl.float64)
    largest = tl.max(maxima)
    return largest, tl.sum(state[1] * tl.exp(maxima - _shift(largest))), tl.sum(state[2])


@triton.jit(do_not_specialize=["size", "limit", "begin", "end", "count", "width"])
def loss_kernel(
    losses: tl.tensor,
    normalizers: tl.tensor,
    carried: tl.tensor,
    grads: tl.tensor,
    scores: Matrix,
    numbers: _Numbers,
    words: tl.tensor,
    sets: Sets,
    size: tl.tensor,
    limit: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    zeroed: tl.tuple,
    SOFTMAX: tl.constexpr,
    DIFFERENTIATE: tl.constexpr,
) -> None:
    """With ``losses`` it writes those and the normalizers; without, it reads the normalizers.

    ``carried`` holds each query's sums from one rectangle to the next.
    """
    DTYPE: tl.constexpr = scores.start.dtype.element_ty
    b = tl.program_id(0).to(tl.int64)
    if b < count:
        row, own_words = scores.start + b * scores.stride, words + b * ((width + (_LANES - 1)) // _LANES)
        mark_row(own_words, sets, b, size, limit, begin, end, _WORDS * _LANES // 8)
        tl.debug_barrier()
        if losses is None:
            largest, exponentials = tl.load(normalizers + 2 * b), tl.load(normalizers + 2 * b + 1)
        else:
            earlier = None if carried is None else carried + 3 * b
            sums = _sums(row, own_words, width, numbers, earlier, begin, SOFTMAX)
            # All threads must have read what follows overwrites.
            tl.debug_barrier()
            loss = sums[2] + (sums[0] + tl.log(sums[1])) if SOFTMAX else sums[2]
            tl.store(losses + b, loss * _number(numbers.scale))
            largest, exponentials = (sums[0] if SOFTMAX else sums[1]).to(DTYPE), sums[1].to(DTYPE)
            if normalizers is not None:
                tl.store(normalizers + 2 * b, largest)
                tl.store(normalizers + 2 * b + 1, exponentials)
            if carried is not None:
                for i in tl.static_range(3):
                    tl.store(earlier + i, sums[i])
        if DIFFERENTIATE:
            grad = _number(numbers.scale).to(DTYPE) if grads is None else tl.load(grads + b)
            first = width * 0
            while first < width:
                s, labels, _, at, exists = _tile(row, own_words, first, width, numbers)
                probabilities = tl.exp(s - largest) / exponentials if SOFTMAX else sigmoid(s, 0.0)[0]
                tl.store(at, grad * (probabilities - labels), exists)
                first += _WORDS * _LANES
    do_chores(None, count, zeroed, _WORDS * _LANES)


class _Loss:
    def __init__(self, x: SweepArguments, labels: Sequence[Any], scale: float = 1.0) -> None:
        self.spans, self.members, self.link, on, off = labels
        self.numbers = _Numbers(*struct.unpack("qqq", struct.pack("ddd", on, off, scale)))
        self.problem, self.like = any_sweep(x, "gradient"), x.queries
        self.rows, self.ids = slice(0, x.queries.shape[0]), slice(0, self.problem.count)

    def rectangles(self) -> list[tuple[slice, slice]]:
        """Without candidates, each query still has a loss."""
        return list(chunks(self.rows, self.ids, CHUNK_ELEMENTS)) or [(self.rows, self.ids)]

    def run(
        self,
        rows: slice,
        ids: slice,
        vectors: Sequence[Tensor | None],
        grads: list[Tensor],
        slots: list[int],
    ) -> None:
        """``vectors`` are the kernel's first arguments. The first rectangle zeroes ``grads``."""
        scores = padded(self.like, rows, ids)
        if scores.numel():
            self.problem.store(scores, rows, ids)
        zeroing = chores(
            [], grads if rows.start == ids.start == 0 else [], _TILE._replace(rows=_TILE.rows * _TILE.others)
        )
        arguments = (
            *[None if vector is None else vector[rows] for vector in vectors],
            Matrix(scores, scores.stride(0)),
            self.numbers,
            *marking(self.spans[rows], self.members, self.problem.count, ids),
            *scores.shape,
            zeroing.arguments[-1],
            self.link == "softmax",
            bool(grads),
        )
        launch(loss_kernel, max(len(scores), zeroing.programs), _TILE, scores, *arguments, asserts=True)
        if grads:
            add_gradients(self.problem, grads, slots, scores, rows, ids)

    def measure(self, losses: Tensor, normalizers: Tensor) -> None:
        rectangles = self.rectangles()
        carried = losses.new_empty(len(losses), 3, dtype=torch.float64) if rectangles[-1][1].start else None
        for rectangle in rectangles:
            self.run(*rectangle, [losses, normalizers, carried, None], [], [])

    def differentiate(
        self, grads: list[Tensor], slots: list[int], grad: Tensor | None, normalizers: Tensor
    ) -> None:
        for rectangle in self.rectangles() if grads else ():
            self.run(*rectangle, [None, normalizers, None, grad], grads, slots)


def sweep_loss(losses: Tensor, normalizers: Tensor, x: SweepArguments, *labels: Any) -> None:
    _Loss(x, labels).measure(losses, normalizers)


def sweep_loss_backward(
    grads: list[Tensor], slots: list[int], grad: Tensor, normalizers: Tensor, x: SweepArguments, *labels: Any
) -> None:
    _Loss(x, labels).differentiate(grads, slots, grad, normalizers)


def sweep_loss_gradients(
    total: Tensor, grads: list[Tensor], slots: list[int], x: SweepArguments, *own: Any
) -> None:
    *labels, divisor = own
    loss, losses = _Loss(x, labels, 1 / divisor), total.new_empty(x.queries.shape[0])
    height = CHUNK_ELEMENTS // whole_tiles(loss.problem.count)
    if height >= min(len(losses), _FEWEST_KEPT) > 0:
        for rows in pieces(loss.rows, height):
            loss.run(rows, loss.ids, [losses, None, None, None], grads, slots)
    else:
        normalizers = losses.new_empty(len(losses), 2)
        loss.measure(losses, normalizers)
        loss.differentiate(grads, slots, None, normalizers)
    torch.sum(losses, 0, out=total)
