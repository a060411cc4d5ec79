"""Backward of a sweep, a bounded chunk of pairs at a time.

First a sweep stores the form's coefficients, one *plane* of the chunk for each. Then a contraction sums the
gradient of each query over the chunk's candidates, and another that of each candidate over its queries. So no
kernel needs a whole row in registers, and none adds to a row once for every tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..definitions.arguments import Sweep as SweepArguments
from .checks import prepare
from .contractions import contract
from .forms import slices
from .forms.filters import add_weights_gradient
from .launch import CHUNK_ELEMENTS, chunks, padded, within
from .pairs import Batch
from .projecting import ProjectingSweep, any_sweep
from .sweep import Block, Matrix, Reduction, Scored, Sweep, pointers
from .tables import Table, with_gradients


class _Planes(NamedTuple):
    start: Any
    stride: Any
    step: Any


class _Given(NamedTuple):
    grad: Any
    planes: Any


@triton.jit
def _pull_back(state: tl.tuple, tile: Scored, given: _Given, block: Block, F: tl.constexpr) -> tl.tuple:
    grad = tl.load(pointers(given.grad, tile, block), tile.pairs.live, 0.0)
    # Whole tiles are stored as vectors, into padded rows.
    at, step = pointers(given.planes, tile, block), given.planes.step
    if F.formula.backward is not None:
        F.formula.backward(tile.pairs, grad, at, step, block.live, F)
    else:
        coefficients = F.formula.coefficients(tile.pairs, tile.known, grad, F)
        for i in tl.static_range(len(coefficients)):
            tl.store(at, coefficients[i], block.live)
            at += step
    return state


_PULL_BACK = Reduction(_pull_back, scores=False)


def _add_chunk(
    problem: Sweep,
    planes: Tensor,
    grad: Tensor,
    queries: Table,
    candidates: list[Table],
    weights: Table | None,
) -> None:
    scoring = problem.scoring
    contract(planes, [queries], candidates, problem.weights, scoring, problem.work)
    if queries.grad is not None and scoring.formula is slices.PRODUCTS:
        queries.grad.narrow(1, scoring.q_width, planes.shape[0]).add_(planes.sum(2).T)
    if queries.grad is not None and scoring.query.bias is not None:
        queries.grad[:, -1].add_(grad.sum(1))
    if candidates[-1].grad is not None and scoring.candidate.bias is not None:
        candidates[-1].grad[:, -1].add_(grad.sum(0))
    if weights is not None:
        add_weights_gradient(
            weights, grad, [queries], candidates, Batch(len(grad), grad.shape[1], 0, 1), scoring
        )


def add_gradients(
    problem: Sweep | ProjectingSweep,
    grads: list[Tensor],
    slots: list[int],
    grad: Tensor,
    rows: slice,
    ids: slice,
) -> None:
    """Add to the zeroed ``grads``, given the gradient of a rectangle's scores."""
    if isinstance(problem, ProjectingSweep):
        return problem.add_gradients(grads, slots, grad, rows, ids)
    if not problem.candidates:
        grads[0][rows, ids] = grad
        return
    tables = [problem.queries, *problem.candidates] + (
        [] if problem.weights is None else [Table(problem.weights)]
    )
    queries, *candidates = with_gradients(tables, grads, slots, blank=False)
    weights = None if problem.weights is None else candidates.pop()
    formula = problem.scoring.formula
    count = 2 * problem.scoring.slices if formula is slices.PRODUCTS else formula.planes
    for some_rows, some_ids in chunks(rows, ids, 2 * CHUNK_ELEMENTS // count):
        own = grad[within(some_rows, rows), within(some_ids, ids)]
        planes = own[None]
        if not formula.passes_gradient:
            planes = padded(grad, some_rows, some_ids, count)
            given = _Given(Matrix(own, own.stride(0)), _Planes(planes, planes.stride(1), planes.stride(0)))
            problem.run(_PULL_BACK, given, some_ids, some_rows)
            # The next chunk must find these planes freed.
            del given
        some = [table.part(some_ids) for table in candidates]
        _add_chunk(problem, planes, own, queries.part(some_rows), some, weights)


def sweep_backward(grads: list[Tensor], slots: list[int], grad: Tensor, x: SweepArguments) -> None:
    if grads:
        prepare(grad, zeroed=grads)
        add_gradients(any_sweep(x, "gradient"), grads, slots, grad, *(slice(0, size) for size in grad.shape))
