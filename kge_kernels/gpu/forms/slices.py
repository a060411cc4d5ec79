"""``sum_k u_k act(<q_k, e> + b_k)``. The query's parts are all q_k, all b_k and all u_k."""

import triton
import triton.language as tl

from ..formula import Formula, Pairs, read_column
from ..pairs import Places, per_query
from ..rows import read, write
from .dot import factors, product


@triton.jit
def _slice(pairs: Pairs, k: tl.tensor, F: tl.constexpr) -> tl.tuple:
    """u_k, the activation and its derivative."""
    if F.sweep:
        dot = product(pairs, k, F)
    else:
        sums = tl.full((F.pairs, F.tile.columns), 0, F.dtype)
        for start in range(0, F.e_width, F.tile.columns):
            q, e = factors(pairs, k, start, F)
            sums += q * e
        dot = tl.sum(sums, 1, keep_dims=True)
    value, derivative = F.activation(dot + read_column(pairs.q, k, F.query.part(1)), F.parameter)
    return read_column(pairs.q, k, F.query.part(2)), value, derivative


@triton.jit
def _value(pairs: Pairs, known: tl.tuple, F: tl.constexpr) -> tl.tensor:
    scores = tl.full(pairs.live.shape, 0, F.dtype)
    for k in range(F.slices):
        u, value, _ = _slice(pairs, k, F)
        scores = tl.fma(u, value, scores)
    return scores


@triton.jit
def _paired_backward(
    pairs: Pairs, grad: tl.tensor, q_sinks: tl.tuple, e_sinks: tl.tuple, places: Places, F: tl.constexpr
) -> None:
    lane = tl.arange(0, triton.next_power_of_2(F.slices))[None, :]
    b_grads = tl.full((F.pairs, lane.shape[1]), 0, F.dtype)
    u_grads = b_grads
    for k in range(F.slices):
        u, value, derivative = _slice(pairs, k, F)
        b_grads = tl.where(lane == k, grad * u * derivative, b_grads)
        u_grads = tl.where(lane == k, grad * value, u_grads)
    write(pairs.q, q_sinks, places.q, lane, lane < F.slices, per_query(pairs, b_grads, F), F.query.part(1))
    write(pairs.q, q_sinks, places.q, lane, lane < F.slices, per_query(pairs, u_grads, F), F.query.part(2))

    for start in range(0, F.e_width, F.tile.columns):
        at = start + tl.arange(0, F.tile.columns)[None, :]
        inside = at < F.e_width
        e = read(pairs.e, at, inside, F.candidate.part(0))
        e_grad = tl.full(e.shape, 0, F.dtype)
        for k in range(F.slices):
            dot_grad = tl.sum(tl.where(lane == k, b_grads, 0.0), 1, keep_dims=True)
            e_grad += dot_grad * read(pairs.q, k * F.e_width + at, inside, F.query.part(0))
            q_grad = per_query(pairs, dot_grad * e, F)
            write(pairs.q, q_sinks, places.q, k * F.e_width + at, inside, q_grad, F.query.part(0))
        write(pairs.e, e_sinks, places.e, at, inside, e_grad, F.candidate.part(0))


@triton.jit
def _sweep_backward(
    pairs: Pairs, grad: tl.tensor, planes: tl.tensor, step: tl.tensor, mask: tl.tensor, F: tl.constexpr
) -> None:
    """Store each pair's share of the gradients of all b_k, which are those of the dots, then of all u_k."""
    for k in range(F.slices):
        u, value, derivative = _slice(pairs, k, F)
        tl.store(planes + k * step, grad * u * derivative, mask)
        tl.store(planes + (F.slices + k) * step, grad * value, mask)


SLICES = Formula(_value, backward=_paired_backward)
PRODUCTS = Formula(_value, backward=_sweep_backward, work="product")
