"""The paired skeleton: each of B queries against its own K candidates.

A program takes a tile of pairs through all columns, so nothing is summed between programs in forward. With
few candidates the tile is many queries with one candidate each; with many it is one query, folded once for
all of them. Backward recomputes the sums, then sends each column's gradient straight to the tables.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .formula import Columns, Pairs, Scoring, columns, score, write_parts
from .launch import Tile, blocks, launch
from .rows import select, write
from .tables import Table, operands, sinks


class Batch(NamedTuple):
    """B and K. Query b's k-th candidate is at the position ``b * row_step + k * step``."""

    queries: Any
    count: Any
    row_step: Any
    step: Any


class Places(NamedTuple):
    """The rows of sinks that store, for the queries and for the candidates."""

    q: Any
    e: Any


def batch_of(queries: int, count: int, ids: Tensor | None) -> Batch:
    return Batch(queries, count, *((count, 1) if ids is None else ids.stride()))


@triton.jit
def _select_pairs(queries: tl.tuple, candidates: tl.tuple, batch: Batch, F: tl.constexpr) -> tl.tuple:
    program, tiles = tl.program_id(0).to(tl.int64), (batch.count + (F.tile.others - 1)) // F.tile.others
    b = program // tiles * F.tile.rows + tl.arange(0, F.tile.rows)[:, None]
    k = program % tiles * F.tile.others + tl.arange(0, F.tile.others)[:, None]
    live = (b < batch.queries) & (k < batch.count)
    q = select(queries, b, b < batch.queries, True)
    e = select(candidates, b * batch.row_step + k * batch.step, live, True)
    return q, e, live, Places(b * tiles + program % tiles, b * batch.count + k)


@triton.jit
def paired_kernel(
    out: tl.tensor, queries: tl.tuple, candidates: tl.tuple, weights: tl.tensor, batch: Batch, F: tl.constexpr
) -> None:
    q, e, live, places = _select_pairs(queries, candidates, batch, F)
    pairs = Pairs(q, e, live, weights, None, None, None)
    tl.store(out + places.e, score(pairs, F.formula.measure(pairs, F), F), live)


@triton.jit
def per_query(pairs: Pairs, grad: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Sum the gradients of a query's pairs."""
    if F.tile.others > 1:
        grad = tl.sum(tl.where(pairs.live, grad, 0.0), 0, keep_dims=True)
    return grad


@triton.jit
def write_query_parts(
    pairs: Pairs, q_sinks: tl.tuple, places: tl.tensor, at: tl.tensor, grads: tl.tuple, F: tl.constexpr
) -> None:
    QUERY: tl.constexpr = F.query
    write_parts(
        pairs.q, q_sinks, places, at, [per_query(pairs, part, F) for part in grads], QUERY, F.formula.lanes
    )


@triton.jit
def write_query_bias(
    pairs: Pairs, q_sinks: tl.tuple, places: tl.tensor, grad: tl.tensor, F: tl.constexpr
) -> None:
    BIAS: tl.constexpr = F.query.bias
    if BIAS is not None:
        first = tl.full((1, 1), 0, tl.int32)
        write(pairs.q, q_sinks, places, first, first == 0, per_query(pairs, grad, F), BIAS)


@triton.jit
def paired_backward_kernel(
    grads: tl.tensor,
    queries: tl.tuple,
    candidates: tl.tuple,
    weights: tl.tensor,
    batch: Batch,
    q_sinks: tl.tuple,
    e_sinks: tl.tuple,
    F: tl.constexpr,
) -> None:
    CANDIDATE: tl.constexpr = F.candidate
    q, e, live, places = _select_pairs(queries, candidates, batch, F)
    pairs = Pairs(q, e, live, weights, None, None, None)
    grad = live.to(F.dtype) if grads is None else tl.load(grads + places.e, live, 0.0)

    if F.formula.backward is not None:
        F.formula.backward(pairs, grad, q_sinks, e_sinks, places, F)
    else:
        coefficients = F.formula.coefficients(pairs, F.formula.measure(pairs, F), grad, F)
        for start in range(0, F.width, F.tile.columns):
            q_parts, e_parts, at = columns(pairs, start, F)
            q_grads, e_grads = F.formula.gradient(Columns(q_parts, e_parts, at, weights), coefficients, F)
            write_query_parts(pairs, q_sinks, places.q, at, q_grads, F)
            write_parts(e, e_sinks, places.e, at, e_grads, CANDIDATE, F.formula.lanes)

    write_query_bias(pairs, q_sinks, places.q, grad, F)
    CANDIDATE_BIAS: tl.constexpr = CANDIDATE.bias
    if CANDIDATE_BIAS is not None:
        first = tl.full((1, 1), 0, tl.int32)
        write(e, e_sinks, places.e, first, first == 0, grad, CANDIDATE_BIAS)


def _programs(batch: Batch, tile: Tile) -> int:
    return blocks(batch.queries, tile.rows) * blocks(batch.count, tile.others)


def score_pairs(
    out: Tensor,
    queries: Sequence[Table],
    candidates: Sequence[Table],
    weights: Tensor | None,
    batch: Batch,
    scoring: Scoring,
) -> None:
    arguments = out, operands(queries), operands(candidates), weights, batch, scoring
    launch(paired_kernel, _programs(batch, scoring.tile), scoring.tile, out, *arguments, asserts=True)


def differentiate_pairs(
    grad: Tensor | None,
    queries: Sequence[Table],
    candidates: Sequence[Table],
    weights: Tensor | None,
    batch: Batch,
    scoring: Scoring,
) -> None:
    """Fill the tables' gradients from the contiguous gradient of the scores, or from ones."""
    tile = scoring.tile
    with (
        sinks(queries, batch.queries, blocks(batch.count, tile.others)) as q_sinks,
        sinks(candidates, batch.queries * batch.count) as e_sinks,
    ):
        arguments = grad, operands(queries), operands(candidates), weights, batch, q_sinks, e_sinks, scoring
        launch(
            paired_backward_kernel, _programs(batch, tile), tile, queries[0].rows, *arguments, asserts=True
        )
