"""The op that scores against candidates as each query's relation projects them.

It works in pieces that depend on the data, which an op hides from ``torch.compile``. Backward projects
again and adds each piece's gradients in place, so no projected rows are kept.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import ops
from ..definitions.forms import SCHEMA
from ..ops import Form, chunks
from ..ops.checks import batch_size, check_ids, check_like, check_tables, widen
from ..ops.library import allocate_gradients, define, differentiable, no_second_derivative
from .distinct import merge_copies
from .projections import PROJECTIONS, Projection, groups, may_wait, padded_groups
from .rows import Rows

#: A processor does best on pieces that fit its cache.
_PIECES_IN_A_CHUNK = 4
#: Up to so many queries for each relation, a GPU projects for every query sooner than it launches each group.
_FEW_FOR_EACH = 4


class _Arguments(NamedTuple):
    queries: Tensor
    candidates: list[Tensor]
    relations: Tensor
    weights: list[Tensor]
    relation_ids: Tensor | None
    candidate_ids: Tensor | None
    projection: Projection
    form: Form

    @property
    def tables(self) -> list[Tensor]:
        return [self.queries, *self.candidates, self.relations, *self.weights]


class _Piece(NamedTuple):
    """Some of the queries, and the rows that they read: None for all."""

    positions: Tensor
    candidate_rows: Tensor | None
    relation_rows: Tensor | None
    #: For each query, its place among ``relation_rows``; None where all have the one relation.
    places: Tensor | None = None
    #: Which of the positions are no repeats; None for all.
    real: Tensor | None = None

    def rows(self, x: _Arguments) -> list[Tensor | None]:
        shared = [None] * len(x.weights)
        return [self.positions, *[self.candidate_rows] * len(x.candidates), self.relation_rows, *shared]

    def gather(self, x: _Arguments) -> list[Tensor]:
        return [widen(Rows(table, ids).gather()) for table, ids in zip(x.tables, self.rows(x), strict=True)]

    def scores(self, x: _Arguments, tables: Sequence[Tensor]) -> Tensor:
        at = 1 + len(x.candidates)
        queries, candidates, relations, weights = tables[0], tables[1:at], tables[at], tables[at + 1 :]
        if self.places is None:
            return ops.sweep(queries, [x.projection.table(candidates, relations, weights)], None, *x.form)
        own = [Rows(table) for table in candidates]
        return x.projection.paired(x.form, Rows(queries), own, Rows(relations, self.places), weights)


def _unpack(args: Sequence[Any]) -> _Arguments:
    return _Arguments._make([*args[:6], Projection(*args[6:9]), Form(*args[9:])])


def _pieces(x: _Arguments) -> Iterator[_Piece]:
    relations, (queries, count) = Rows(x.relations, x.relation_ids), (len(x.queries), len(x.candidates[0]))
    several_fit = 2 * count * x.projection.width <= chunks.elements(x.queries)
    if x.candidate_ids is not None:
        yield from _pairs(x, x.candidate_ids)
    elif may_wait(x.queries):
        used, order, sizes = groups(relations)
        for row, positions in zip(used.split(1), order.split(sizes), strict=True):
            yield _Piece(positions, None, row)
    elif several_fit and queries <= _FEW_FOR_EACH * len(x.relations):
        yield from _pairs(x, Rows(x.candidates[0]).row_ids().expand(queries, -1))
    else:
        for row, positions, real in zip(*padded_groups(relations), strict=True):
            yield _Piece(positions, None, row.unsqueeze(0), real=real)


def _pairs(x: _Arguments, candidate_ids: Tensor) -> Iterator[_Piece]:
    ids, order = Rows(x.relations, x.relation_ids).row_ids().sort(stable=True)
    elements = candidate_ids.shape[1] * x.projection.width * (_PIECES_IN_A_CHUNK if ids.is_cpu else 1)
    for piece in chunks.slices(ids.shape[0], elements, ids):
        rows, places = (
            ids[piece].unique_consecutive(return_inverse=True) if ids.is_cpu else (None, ids[piece])
        )
        yield _Piece(order[piece], candidate_ids[order[piece]].flatten(), rows, places)


def _check(x: _Arguments) -> tuple[tuple[int, int], torch.dtype]:
    dtype, device = check_tables(
        queries=[x.queries], candidates=x.candidates, relations=[x.relations], weights=x.weights
    )
    queries, rows = x.queries.shape[0], [table.shape[0] for table in x.candidates]
    if x.projection.name not in PROJECTIONS:
        raise ValueError(f"projection must be one of {', '.join(PROJECTIONS)}, got {x.projection.name!r}")
    if not rows or any([count != rows[0] for count in rows]):
        raise ValueError(f"candidates must be tables of equally many rows, got {rows}")
    if (size := batch_size("relation_ids", [x.relations], [x.relation_ids], device)) != queries:
        raise ValueError(f"relations must have a row for each of {queries} queries, got {size}")
    if x.candidate_ids is None:
        return (queries, rows[0]), dtype
    check_ids("candidate_ids", x.candidate_ids, device, ndims=(2,))
    if x.candidate_ids.shape[0] != queries:
        raise ValueError(f"candidate_ids must have {queries} rows, got shape {tuple(x.candidate_ids.shape)}")
    return (queries, x.candidate_ids.shape[1]), dtype


def _allocate(*args: Any) -> Tensor:
    shape, dtype = _check(_unpack(args))
    return args[0].new_empty(shape, dtype=dtype)


@torch.no_grad()
def _launch(out: Tensor, *args: Any) -> None:
    x = _unpack(args)
    if x.candidate_ids is None and may_wait(out):
        relations = merge_copies(Rows(x.relations, x.relation_ids))
        x = x._replace(relations=relations.table, relation_ids=relations.ids)
    for piece in _pieces(x) if out.numel() else ():
        out.index_copy_(0, piece.positions, piece.scores(x, piece.gather(x)))


def _allocate_backward(grad: Tensor, *args: Any) -> list[Tensor]:
    x = _unpack(args[:-1])
    check_like("grad", grad, *_check(x), x.queries.device)
    return allocate_gradients(x.tables, args[-1], grad.dtype)


def _launch_backward(grads: list[Tensor], grad: Tensor, *args: Any) -> None:
    x, slots = _unpack(args[:-1]), args[-1]
    wanted = [i for i, slot in enumerate(slots) if slot >= 0]
    for total in grads:
        total.zero_()
    for piece in _pieces(x) if grad.numel() and wanted else ():
        tables, rows, upstream = piece.gather(x), piece.rows(x), grad[piece.positions]
        if piece.real is not None:
            upstream = upstream.where(piece.real.unsqueeze(1), 0)
        # This switches autograd on again, which is off inside an op.
        with torch.inference_mode(False):
            leaves = [
                table.detach().requires_grad_(slot >= 0) for table, slot in zip(tables, slots, strict=True)
            ]
            parts = torch.autograd.grad(piece.scores(x, leaves), [leaves[i] for i in wanted], upstream)
        for i, part in zip(wanted, parts, strict=True):
            if (ids := rows[i]) is None:
                grads[slots[i]].add_(part)
            else:
                grads[slots[i]].index_add_(0, ids, part)


_ARGUMENTS = (
    "Tensor queries, Tensor[] candidates, Tensor relations, Tensor[] weights, Tensor? relation_ids, "
    f"Tensor? candidate_ids, str projection, SymInt width, str setting, {SCHEMA}"
)
#: Returns the ``(B, N)`` scores of all candidates, or the ``(B, K)`` scores of ``candidate_ids``.
grouped_scores = define(f"grouped_scores({_ARGUMENTS}) -> Tensor", _allocate, _launch)
grouped_scores_backward = define(
    f"grouped_scores_backward(Tensor grad, {_ARGUMENTS}, int[] slots) -> Tensor[]",
    _allocate_backward,
    _launch_backward,
)
differentiable(
    grouped_scores, 4, lambda args, _, grads, slots: grouped_scores_backward(grads[0], *args, slots)
)
differentiable(grouped_scores_backward, 5, no_second_derivative)
