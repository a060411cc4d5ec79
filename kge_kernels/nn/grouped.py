"""Queries whose relation changes the candidates: project the table once per relation, and sweep its group.

Which groups there are depends on the data, so ``grouped_sweep`` hides their loop from ``torch.compile``.
Its backward pass projects again, and so keeps no projected table.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..ops import Form
from ..ops.checks import batch_size, check_like, check_tables
from ..ops.forms import SCHEMA
from ..ops.library import allocate_gradients, define, differentiable, no_second_derivative
from ..ops.sweep import sweep_backward
from . import chunks
from .distinct import has_values, merge_copies
from .query import Fused, Query, Reduction, candidates_each, reduce_given
from .rows import Expression, Rows, split_rows, widen

#: Maps entities, a relation row for each (or one for all), shared weights and a setting to candidates.
Project = Callable[[Sequence[Rows], Rows, Sequence[Tensor], str], Rows]
_PROJECTIONS: dict[str, Project] = {}


def projection(function: Project) -> Project:
    """Register a function under its name, since an op cannot take it as an argument."""
    _PROJECTIONS[function.__name__] = function
    return function


class Projection(NamedTuple):
    name: str
    #: How many elements it holds for each entity, at its widest.
    width: int
    setting: str = ""


class Grouped(Query):
    """Queries of ``form`` that meet each candidate as projected by their row of ``relations``.

    ``pairwise`` gives the same scores without projecting, where a form can; it takes per-query candidates.
    """

    def __init__(
        self,
        form: Form,
        rows: Expression,
        projection: Projection,
        relations: Rows,
        weights: Sequence[Tensor] = (),
        pairwise: Query | None = None,
    ) -> None:
        self.form, self.rows, self.projection = form, rows, projection
        self.relations, self.weights, self.pairwise = relations, list(weights), pairwise

    def paired(self, candidates: Sequence[Rows]) -> Tensor:
        if self.pairwise is not None:
            return self.pairwise.paired(candidates)
        (name, width, setting), size, table = self.projection, self.relations.size, self.relations.table
        count = candidates_each(candidates, size)
        pieces = chunks.slices(size, count * width)
        queries = chunks.split(self.rows.gather(), pieces)
        own = [split_rows(rows, pieces, count) for rows in candidates]
        ids = torch.arange(size, device=table.device) if self.relations.ids is None else self.relations.ids

        def scores(i: int) -> Tensor:
            relations = Rows(table, ids[pieces[i]].unsqueeze(1).expand(-1, count).flatten())
            projected = _PROJECTIONS[name]([parts[i] for parts in own], relations, self.weights, setting)
            return Fused(self.form, Rows(queries[i])).paired([projected])

        return chunks.join(chunks.recomputed(scores, list(range(len(pieces)))))

    def sweep(self, candidates: Sequence[Tensor]) -> Tensor:
        return self._sweep(self.rows.gather(), candidates, self.relations)

    def _sweep(self, queries: Tensor, candidates: Sequence[Tensor], relations: Rows) -> Tensor:
        return grouped_sweep(
            queries,
            list(candidates),
            relations.table,
            self.weights,
            relations.ids,
            *self.projection,
            *self.form,
        )

    def reduce(self, candidates: Sequence[Tensor], reduction: Reduction) -> tuple[Tensor, ...]:
        queries, table, ids = self.rows.gather(), self.relations.table, self.relations.ids
        if has_values(queries) and queries.shape[0]:
            return _reduce(
                queries, candidates, self.relations, self.weights, self.projection, self.form, reduction
            )

        def scores(chunk: slice) -> Tensor:
            relations = Rows(table[chunk]) if ids is None else Rows(table, ids[chunk])
            return self._sweep(queries[chunk], candidates, relations)

        return reduce_given(queries.shape[0], candidates[0].shape[0], scores, reduction)


def _groups(relations: Rows) -> tuple[Rows, Tensor, list[int]]:
    """The distinct relations, the queries' positions sorted by relation, and the sizes of the groups."""
    table, ids = relations.table, relations.ids
    if ids is None:
        return relations, torch.arange(table.shape[0], device=table.device), [1] * table.shape[0]
    ids, order = ids.sort(stable=True)
    used, sizes = torch.unique_consecutive(ids, return_counts=True)
    return Rows(table, used), order, sizes.tolist()


def _project(
    projection: Projection, candidates: Sequence[Tensor], relation: Tensor, weights: Sequence[Tensor]
) -> Tensor:
    """The table as one relation sees it. It is the only array of that size."""
    name, width, setting = projection
    pieces = chunks.slices(candidates[0].shape[0], width)
    parts = (
        _PROJECTIONS[name]([Rows(table) for table in tables], Rows(relation), weights, setting).table
        for tables in zip(*[chunks.split(table, pieces) for table in candidates], strict=True)
    )
    first = next(parts)
    if len(pieces) == 1 or first.requires_grad:
        return chunks.join([first, *parts])
    projected = first.new_empty((candidates[0].shape[0], first.shape[1]))
    projected[pieces[0]] = first
    for piece, part in zip(pieces[1:], parts, strict=True):
        projected[piece] = part
    return projected


def _reduce(
    queries: Tensor,
    candidates: Sequence[Tensor],
    relations: Rows,
    weights: Sequence[Tensor],
    projection: Projection,
    form: Form,
    reduction: Reduction,
) -> tuple[Tensor, ...]:
    used, order, sizes = _groups(merge_copies(relations))
    groups = zip(used.gather().split(1), queries[order].split(sizes), order.split(sizes), strict=True)

    def reduce(group: tuple[Tensor, Tensor, Tensor]) -> tuple[Tensor, ...]:
        relation, rows, positions = group
        return reduction(
            (rows, [_project(projection, candidates, relation, weights)], None, *form), positions
        )

    parts, places = chunks.recomputed(reduce, list(groups)), order.argsort()
    return tuple([torch.cat(results)[places] for results in zip(*parts, strict=True)])


def _check(
    queries: Tensor,
    candidates: list[Tensor],
    relations: Tensor,
    weights: list[Tensor],
    ids: Tensor | None,
    name: str,
    *_: Any,
) -> tuple[tuple[int, int], torch.dtype]:
    dtype, device = check_tables(
        queries=[queries], candidates=candidates, relations=[relations], weights=weights
    )
    if name not in _PROJECTIONS:
        raise ValueError(f"projection must be one of {', '.join(_PROJECTIONS)}, got {name!r}")
    if not candidates or any([table.shape[0] != candidates[0].shape[0] for table in candidates]):
        raise ValueError(
            f"candidates must be tables of equally many rows, got {[c.shape for c in candidates]}"
        )
    if (size := batch_size("relation_ids", [relations], [ids], device)) != queries.shape[0]:
        raise ValueError(f"relations must have a row for each of {queries.shape[0]} queries, got {size}")
    return (queries.shape[0], candidates[0].shape[0]), dtype


def _allocate(*args: Any) -> Tensor:
    shape, dtype = _check(*args)
    return args[0].new_empty(shape, dtype=dtype)


def _launch(out: Tensor, *args: Any) -> None:
    queries, candidates, relations, weights, ids = args[:5]

    def store(arguments: tuple[Any, ...], positions: Any) -> tuple[Tensor, ...]:
        out.index_copy_(0, positions, ops.sweep(*arguments))
        return ()

    if out.numel():
        with torch.no_grad():
            _reduce(
                queries,
                candidates,
                Rows(relations, ids),
                weights,
                Projection(*args[5:8]),
                Form(*args[8:]),
                store,
            )


def _allocate_backward(grad: Tensor, *args: Any) -> list[Tensor]:
    shape, dtype = _check(*args[:-1])
    check_like("grad", grad, shape, dtype, args[0].device)
    return allocate_gradients([args[0], *args[1], args[2], *args[3]], args[-1], dtype)


def _launch_backward(grads: list[Tensor], grad: Tensor, *args: Any) -> None:
    queries, candidates, relations, weights, ids = args[:5]
    projection, form, (query_slot, *slots) = Projection(*args[5:8]), args[8:-1], args[-1]
    for total in grads:
        total.zero_()
    if not grad.numel():
        return
    used, order, sizes = _groups(Rows(relations, ids))
    row_ids = range(len(sizes)) if used.ids is None else used.ids.tolist()
    at, wanted = len(candidates), [i for i, slot in enumerate(slots) if slot >= 0]
    shared = [widen(table).detach() for table in (*candidates, *weights)]
    for row, relation, positions in zip(row_ids, used.gather().split(1), order.split(sizes), strict=True):
        # This switches autograd on again, which is off inside an op.
        with torch.inference_mode(False):
            leaves = [table.detach() for table in (*shared[:at], widen(relation), *shared[at:])]
            inputs = [leaves[i].requires_grad_() for i in wanted]
            projected = _project(projection, leaves[:at], leaves[at], leaves[at + 1 :])
        arguments = (queries[positions], [projected.detach()], None, *form)
        query_grad, projected_grad = sweep_backward(grad[positions], *arguments, [0, 1])
        if query_slot >= 0:
            grads[query_slot].index_add_(0, positions, query_grad)
        if inputs:
            with torch.inference_mode(False):
                parts = torch.autograd.grad(projected, inputs, projected_grad)
            for i, part in zip(wanted, parts, strict=True):
                (grads[slots[i]][row : row + 1] if i == at else grads[slots[i]]).add_(part)


_ARGUMENTS = (
    "Tensor queries, Tensor[] candidates, Tensor relations, Tensor[] weights, Tensor? relation_ids, "
    f"str projection, SymInt width, str setting, {SCHEMA}"
)
#: Returns the ``(B, N)`` scores of each query against the candidates as its relation projects them.
grouped_sweep = define(f"grouped_sweep({_ARGUMENTS}) -> Tensor", _allocate, _launch)
grouped_sweep_backward = define(
    f"grouped_sweep_backward(Tensor grad, {_ARGUMENTS}, int[] slots) -> Tensor[]",
    _allocate_backward,
    _launch_backward,
)
differentiable(grouped_sweep, 4, lambda args, _, grads, slots: grouped_sweep_backward(grads[0], *args, slots))
differentiable(grouped_sweep_backward, 5, no_second_derivative)
