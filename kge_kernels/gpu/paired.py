"""``paired``: gather, the elementwise steps of the fold and the form are one kernel."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..definitions import folds
from ..definitions.arguments import Pairs
from ..definitions.forms import Form
from . import forms
from .checks import prepare
from .fold import Planner, Stage, differentiate_stages, run_stages
from .forms.filters import add_weights_gradient
from .formula import Scoring
from .launch import CHUNK_ELEMENTS, Tile, choose_tile, pieces
from .pairs import batch_of, differentiate_pairs, score_pairs
from .tables import Table, sums_of, widths, with_gradients

#: From so many candidates each, a program holds one query.
_MANY = 8


class _Plan(NamedTuple):
    stages: list[Stage]
    inputs: list[int]
    scoring: Scoring


@functools.lru_cache(maxsize=1024)
def _plan(
    program: str,
    operand_widths: tuple[int, ...],
    candidate_widths: tuple[int, ...],
    form: Form,
    filters: int,
    dtype: torch.dtype,
    tile: Tile,
    stage_tile: Tile,
) -> _Plan:
    planner = Planner(operand_widths, dtype, stage_tile)
    inputs: list[int] = []
    cuts = forms.query_cuts(form, folds.fold_width(program, operand_widths))
    query = planner.row(folds.parse(program)[0], inputs, cuts)
    scoring = forms.scoring(form, query, forms.table_row(candidate_widths), filters, dtype, tile)
    return _Plan(planner.stages, inputs, scoring)


def _prepare(scores: Tensor, x: Pairs) -> tuple[_Plan, list[Table], list[Table], Tensor | None]:
    rows, candidate_rows, weights, ids, candidate_ids, _, program, form = x
    if candidate_ids is not None and candidate_ids.ndim == 1:
        candidate_ids = candidate_ids[:, None]
    tables, candidates = (
        list(map(Table, rows, ids)),
        [Table(table, candidate_ids) for table in candidate_rows],
    )
    filters = 0 if weights is None else weights.shape[0]
    crowded = forms.work_of(form) == "heavy" and any(width % 4 for width in widths(candidates))
    kind = "triples" if scores.shape[1] < _MANY else "crowded candidates" if crowded else "candidates"
    tiles = choose_tile(kind, scores), choose_tile("triples", scores)
    plan = _plan(program, widths(tables), widths(candidates), form, filters, scores.dtype, *tiles)
    return plan, tables, candidates, None if weights is None else weights.contiguous()


def paired(out: Tensor, x: Pairs) -> None:
    plan, tables, candidates, weights = _prepare(out, x)
    tables = run_stages(plan.stages, tables, out)
    batch = batch_of(out.shape[0], out.shape[1], candidates[0].ids)
    score_pairs(out, [tables[i] for i in plan.inputs], candidates, weights, batch, plan.scoring)


def _differentiate(
    grad: Tensor, plan: _Plan, tables: list[Table], candidates: list[Table], weights: Table | None
) -> None:
    tables = run_stages(plan.stages, tables, grad)
    queries = [tables[i] for i in plan.inputs]
    batch = batch_of(grad.shape[0], grad.shape[1], candidates[0].ids)
    differentiate_pairs(grad, queries, candidates, weights and weights.rows, batch, plan.scoring)
    differentiate_stages(plan.stages, tables)
    if weights is not None:
        add_weights_gradient(weights, grad, queries, candidates, batch, plan.scoring)


def paired_backward(grads: list[Tensor], slots: list[int], grad: Tensor, x: Pairs) -> None:
    plan, tables, candidates, weights = _prepare(grad, x)
    queries, count = grad.shape
    if not grad.numel():
        return prepare(grad, zeroed=grads)
    trained = with_gradients(
        [*tables, *candidates, *([] if weights is None else [Table(weights)])], grads, slots
    )
    filters = None if weights is None else trained.pop()._replace(blank=False)
    prepare(grad, zeroed=sums_of([*trained, filters] if filters else trained))
    tables, candidates = trained[: len(tables)], trained[len(tables) :]
    if not torch.are_deterministic_algorithms_enabled():
        return _differentiate(grad, plan, tables, candidates, filters)
    # Each pair's gradient is kept until it is added in order, so the pairs go in bounded pieces.
    for piece in pieces(queries, max(1, CHUNK_ELEMENTS // (count * sum(widths(trained))))):
        some = [table.part(piece) for table in tables], [table.part(piece, count) for table in candidates]
        _differentiate(grad[piece], plan, *some, filters)
