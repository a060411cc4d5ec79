"""``sum_fj W_fj relu(a_f x_j + b_f y_j + bias_f + c_f e_j)``. A row of weights is ``W_f, a, b, c, bias``."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..activations import relu
from ..formula import Columns, Formula, Pairs, Scoring, add_tuples, read_parts, total
from ..launch import blocks, choose_tile, launch, split
from ..pairs import Batch
from ..rows import load, select
from ..tables import Table, operands


@triton.jit
def _filter(x: Columns, f: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """Filter f's output weights, its factors on x, y and e, the ReLU and its derivative."""
    row, exists = x.weights + f * (F.e_width + 4), f < F.filters
    output = load(row + x.at, exists & (x.at < F.e_width))
    row += F.e_width
    on_x, on_y, on_e = load(row, exists), load(row + 1, exists), load(row + 2, exists)
    value, derivative = relu(tl.fma(on_e, x.e[0], on_x * x.q[0] + on_y * x.q[1] + load(row + 3, exists)), 0.0)
    return output, (on_x, on_y, on_e), value, derivative


@triton.jit
def _term(x: Columns, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    term = tl.zeros_like(x.q[0] + x.e[0])
    for f in range(F.filters):
        output, _, value, _ = _filter(x, tl.full((1, 1), f, tl.int32), F)
        term = tl.fma(output, value, term)
    return term


@triton.jit
def _value(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    return total(pairs, known, _term, F)


@triton.jit
def _gradient(x: Columns, coefficients: tl.tuple, F: tl.constexpr) -> tl.tuple:
    x_slope = tl.zeros_like(x.q[0] + x.e[0])
    y_slope, e_slope = x_slope, x_slope
    for f in range(F.filters):
        output, on, _, derivative = _filter(x, tl.full((1, 1), f, tl.int32), F)
        x_slope = tl.fma(derivative, output * on[0], x_slope)
        y_slope = tl.fma(derivative, output * on[1], y_slope)
        e_slope = tl.fma(derivative, output * on[2], e_slope)
    grad = coefficients[0]
    return (grad * x_slope, grad * y_slope), (grad * e_slope,)


FILTERS = Formula(_value, _gradient, parts=(2, 1), work="heavy")


@triton.jit(do_not_specialize=["span"])
def filter_weights_kernel(
    out: tl.tensor,
    grads: tl.tensor,
    grad_stride: tl.tensor,
    queries: tl.tuple,
    candidates: tl.tuple,
    weights: tl.tensor,
    batch: Batch,
    span: tl.tensor,
    F: tl.constexpr,
    FILTERS: tl.constexpr,
    PAIRS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A program sums a span of pairs for some filters and columns, into ``(spans, 5, filters, d)``."""
    QUERY: tl.constexpr = F.query
    CANDIDATE: tl.constexpr = F.candidate
    CHUNKS: tl.constexpr = (F.e_width + COLUMNS - 1) // COLUMNS
    GROUPS: tl.constexpr = (F.filters + FILTERS - 1) // FILTERS
    program = tl.program_id(0)
    at = program % CHUNKS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    f = program // CHUNKS % GROUPS * FILTERS + tl.arange(0, FILTERS)[:, None]
    piece = (program // (CHUNKS * GROUPS)).to(tl.int64)

    zeros = tl.full((FILTERS, COLUMNS), 0, F.dtype)
    sums = (zeros, zeros, zeros, zeros, zeros)
    position = piece * span
    last = tl.minimum(position + span, tl.cast(batch.queries, tl.int64) * batch.count)
    while position < last:
        pair = position + tl.arange(0, PAIRS)[:, None]
        b, k, live = pair // batch.count, pair % batch.count, pair < last
        q = read_parts(select(queries, b, live), at, QUERY, 1, 1)
        e = read_parts(select(candidates, b * batch.row_step + k * batch.step, live), at, CANDIDATE, 1, 1)
        grad = tl.load(grads + b * grad_stride + k, live, 0.0)[:, :, None]
        output, _, value, derivative = _filter(Columns(q, e, at, weights), f, F)
        inner = grad * output * derivative
        terms = (grad * value, inner * q[0], inner * q[1], inner * e[0], inner)
        sums = add_tuples(sums, [tl.sum(tl.where(live[:, :, None], term, 0.0), 0) for term in terms])
        position += PAIRS
    for i in tl.static_range(5):
        place = ((piece * 5 + i) * F.filters + f) * F.e_width + at
        tl.store(out + place, sums[i], (f < F.filters) & (at < F.e_width))


def add_weights_gradient(
    weights: Table,
    grad: Tensor,
    queries: Sequence[Table],
    candidates: Sequence[Table],
    batch: Batch,
    scoring: Scoring,
) -> None:
    """Every pair adds to every weight, so these are summed by owners of weights, not by the pairs' kernel."""
    if weights.grad is None:
        return
    tile = choose_tile("filter weights", grad)
    programs = blocks(scoring.filters, tile.rows) * blocks(scoring.e_width, tile.columns)
    spans, span = split(grad.numel(), tile.others, programs, tile, grad.device)
    out = grad.new_empty(spans, 5, scoring.filters, scoring.e_width)
    tables = operands(queries), operands(candidates), weights.rows
    arguments = out, grad, grad.stride(0), *tables, batch, span, scoring, tile.rows, tile.others, tile.columns
    launch(filter_weights_kernel, spans * programs, tile, out, *arguments)
    sums = out.sum(0)
    weights.grad.add_(torch.cat([sums[0], sums[1:].sum(2).T], 1))
