"""Functions by which a relation changes the candidates."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import Form, chunks
from .query import Fused, candidates_each
from .rows import Expression, Rows

#: Maps entities, a relation row for each (or one for all), shared weights and a setting to candidates.
Project = Callable[[Sequence[Rows], Rows, Sequence[Tensor], str], Rows]
PROJECTIONS: dict[str, Project] = {}
#: Set by the drivers, which wait for a GPU in the end anyway.
MAY_WAIT = ContextVar("may_wait", default=False)
#: The fewest queries for which a slot has room: a tile of the sweep.
_SLOT = 128


def projection(function: Project) -> Project:
    """Register a function under its name, since an op cannot take it as an argument."""
    PROJECTIONS[function.__name__] = function
    return function


class Projection(NamedTuple):
    name: str
    #: How many elements it holds for each entity, at its widest.
    width: int
    setting: str = ""

    def table(self, candidates: Sequence[Tensor], relation: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The candidates as one relation sees them. The result is the only array of that size."""
        pieces, project = chunks.slices(candidates[0].shape[0], self.width, relation), PROJECTIONS[self.name]
        parts = (
            project([Rows(table) for table in tables], Rows(relation), weights, self.setting).table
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

    def tables(self, candidates: Sequence[Tensor], relations: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The candidates as each of a few relations sees them, one table after another."""
        count = candidates[0].shape[0]
        numbers = torch.arange(len(relations) * count, device=relations.device, dtype=torch.int32)
        ids, places = numbers % count, numbers // count
        entities = [Rows(table, ids) for table in candidates]
        return PROJECTIONS[self.name](entities, Rows(relations, places), weights, self.setting).table

    def paired(
        self, form: Form, queries: Expression, own: Sequence[Rows], relations: Rows, weights: Sequence[Tensor]
    ) -> Tensor:
        """Scores of each query's own candidates, all projected at once."""
        count = candidates_each(own, relations.size)
        if count != 1:
            relations = Rows(relations.table, relations.row_ids().unsqueeze(1).expand(-1, count).flatten())
        projected = PROJECTIONS[self.name]([rows.flat() for rows in own], relations, weights, self.setting)
        return Fused(form, queries).paired([projected])


def groups(relations: Rows) -> tuple[Tensor, Tensor, list[int]]:
    """The rows in use, the queries' positions sorted by row, and how many queries have each."""
    ids, order = relations.row_ids().sort(stable=True)
    used, sizes = torch.unique_consecutive(ids, return_counts=True)
    return used, order, sizes.tolist()


def may_wait(x: Tensor) -> bool:
    """Whether the host may read ``x`` to find the groups."""
    return x.is_cpu or MAY_WAIT.get()


def padded_groups(relations: Rows) -> tuple[Tensor, Tensor, Tensor]:
    """Groups in *slots*, whose number and size follow from the shapes alone.

    Returns each slot's row, its queries' positions, and which of those are real: the others repeat one.
    """
    ids, order = relations.row_ids().sort(stable=True)
    queries, rows = ids.shape[0], relations.table.shape[0]
    size = min(queries, max(_SLOT, queries // rows))
    count = rows + queries // size
    if queries <= count:
        return ids, order.unsqueeze(1), torch.ones_like(order, dtype=torch.bool).unsqueeze(1)
    numbers = torch.arange(queries, device=ids.device)
    opens = (numbers - torch.searchsorted(ids, ids)) % size == 0
    starts = torch.searchsorted(opens.cumsum(0) - 1, numbers[: count + 1]).unsqueeze(1)
    places = starts[:-1] + numbers[:size]
    members = places.minimum(starts[1:] - 1)
    return ids[members[:, 0]], order[members], places == members
