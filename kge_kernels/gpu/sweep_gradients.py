"""Backward of a sweep, a bounded chunk of pairs at a time.

First a sweep stores the form's coefficients, one *plane* of the chunk for each. Then a contraction sums the
gradient of each query over the chunk's candidates, and another that of each candidate over its queries. So no
kernel needs a whole row in registers, and none adds to a row once for every tile.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..definitions.arguments import Sweep as SweepArguments
from .checks import prepare
from .contractions import contract
from .forms import slices
from .forms.filters import add_weights_gradient
from .formula import Scoring
from .launch import CHUNK_ELEMENTS, chunks, whole_tiles
from .pairs import Batch
from .reductions import Matrix, pointers
from .sweep import Block, Reduction, Scored, Sweep
from .tables import Table


class Planes(NamedTuple):
    start: Any
    stride: Any
    step: Any
    #: The plane for the gradient of the scores, if the biases need it and it is no coefficient.
    score_grads: Any = None


class _Given(NamedTuple):
    grad: Any
    planes: Any


@triton.jit
def store_planes(grad: tl.tensor, tile: Scored, planes: Planes, block: Block, F: tl.constexpr) -> None:
    # Whole tiles are stored as vectors, into padded rows. Given scores have their gradient as the plane.
    at, live = pointers(planes, tile, block), tile.pairs.live if planes.step is None else block.live
    if F.formula.backward is not None:
        F.formula.backward(tile.pairs, grad, at, planes.step, live, F)
    else:
        coefficients = F.formula.coefficients(tile.pairs, tile.known, grad, F)
        for i in tl.static_range(len(coefficients)):
            tl.store(at + i * planes.step if i > 0 else at, coefficients[i], live)
    if planes.score_grads is not None:
        tl.store(at + planes.score_grads * planes.step, grad, live)


@triton.jit
def _pull_back(state: tl.tuple, tile: Scored, given: _Given, block: Block, F: tl.constexpr) -> tl.tuple:
    grad = tl.load(pointers(given.grad, tile, block), tile.pairs.live, 0.0)
    store_planes(grad, tile, given.planes, block, F)
    return state


_PULL_BACK = Reduction(_pull_back, scores=False)


def _plane_count(scoring: Scoring) -> int:
    return 2 * scoring.slices if scoring.formula is slices.PRODUCTS else scoring.formula.planes


def _add_chunk(
    problem: Sweep,
    planes: Tensor,
    score_grads: Tensor,
    queries: Table,
    candidates: list[Table],
    weights: Table | None,
) -> None:
    scoring = problem.scoring
    contract(planes, [queries], candidates, problem.weights, scoring, problem.work)
    if queries.grad is not None and scoring.formula is slices.PRODUCTS:
        queries.grad.narrow(1, scoring.q_width, planes.shape[0]).add_(planes.sum(2).T)
    if queries.grad is not None and scoring.query.bias is not None:
        queries.grad[:, -1].add_(score_grads.sum(1))
    if candidates[-1].grad is not None and scoring.candidate.bias is not None:
        candidates[-1].grad[:, -1].add_(score_grads.sum(0))
    if weights is not None:
        batch = Batch(score_grads.shape[0], score_grads.shape[1], 0, 1)
        add_weights_gradient(weights, score_grads, [queries], candidates, batch, scoring)


def differentiate_sweep(
    problem: Sweep,
    grads: list[Tensor],
    slots: list[int],
    fill: Callable[[Planes, slice, slice], None],
    grad: Tensor | None = None,
) -> None:
    """``fill`` stores a chunk's planes. ``grad`` is the gradient of the scores, where that is at hand."""
    scoring, like = problem.scoring, problem.queries.rows
    size, passes = like.shape[0], scoring.formula.passes_gradient
    if not grads:
        return
    if not problem.candidates:
        return fill(Planes(grads[0], grads[0].stride(0), None), slice(0, size), slice(0, problem.count))

    prepare(like, zeroed=grads)
    tables = [
        problem.queries,
        *problem.candidates,
        *([] if problem.weights is None else [Table(problem.weights)]),
    ]
    queries, *candidates = [
        t._replace(grad=None if s < 0 else grads[s]) for t, s in zip(tables, slots, strict=True)
    ]
    weights = None if problem.weights is None else candidates.pop()
    count, biased = (
        _plane_count(scoring),
        scoring.query.bias is not None or scoring.candidate.bias is not None,
    )
    for rows, ids in chunks(size, problem.count, 2 * CHUNK_ELEMENTS // count):
        if passes and grad is not None:
            planes = grad[None, rows, ids]
        else:
            width = ids.stop - ids.start
            planes = like.new_empty(
                count + (biased and not passes), rows.stop - rows.start, whole_tiles(width)
            )
            planes = planes[..., :width]
            extra = count if len(planes) > count else None
            fill(Planes(planes, planes.stride(1), planes.stride(0), extra), rows, ids)
        some = [table.part(ids) for table in candidates]
        _add_chunk(problem, planes[:count], planes[-1], queries.part(rows), some, weights)
        # Before the next chunk's are allocated.
        del planes


def sweep_backward(grads: list[Tensor], slots: list[int], grad: Tensor, x: SweepArguments) -> None:
    problem = Sweep(x, use="gradient")

    def fill(planes: Planes, rows: slice, ids: slice) -> None:
        problem.run(_PULL_BACK, _Given(Matrix(grad[rows, ids], grad.stride(0)), planes), ids, rows)

    differentiate_sweep(problem, grads, slots, fill, grad)
