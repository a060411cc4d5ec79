"""Rows grouped by their relation on the device, and the check of their ids."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .checks import check_ids, selections
from .launch import TILES, launch
from .rows import Operand, select

(_TILE,) = TILES["groups"]
#: Up to so many rows, and rows times relations, one launch takes less time than a sort's several.
_MOST_ROWS = 1 << 16
_MOST_COMPARISONS = 1 << 26


class Groups(NamedTuple):
    """The relation ids in order, and the rows that they belong to. None stands for ``0, 1, 2, ...``."""

    relations: Any
    stride: Any
    order: Any


@triton.jit
def _relations(ids: Operand, positions: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A bad id joins the nearest relation, and positions past the end join none."""
    relations = tl.load(ids.ids + positions.to(tl.int64) * ids.id_stride, positions < count, 0)
    relations = tl.minimum(tl.maximum(relations, 0), ids.limit - 1).to(tl.int32)
    return tl.where(positions < count, relations, ids.limit)


@triton.jit(do_not_specialize=["count"])
def group_kernel(
    relations: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    tables: tl.tuple,
    count: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A program counts the rows of lower relations, and then places those of its own."""
    own, lane = tl.program_id(0), tl.arange(0, BLOCK)
    position, lower = own * 0, tl.full((BLOCK,), 0, tl.int32)
    while position < count:
        lower += (_relations(tables[0], position + lane, count) < own).to(tl.int32)
        position += BLOCK
    position, place = own * 0, tl.sum(lower)
    tl.store(bounds + own, place)
    while position < count:
        found = (_relations(tables[0], position + lane, count) == own).to(tl.int32)
        places = place + tl.cumsum(found, 0) - 1
        tl.store(order + places, position + lane, found != 0)
        tl.store(relations + places, own, found != 0)
        place += tl.sum(found)
        position += BLOCK
    if own == tl.num_programs(0) - 1:
        tl.store(bounds + own + 1, place)

    checked = own.to(tl.int64) * BLOCK
    while checked < count:
        select(tables, checked + lane, checked + lane < count, True)
        checked += tl.num_programs(0).to(tl.int64) * BLOCK


def group(
    ids: Tensor | None, relations: int, *others: tuple[Tensor | None, int]
) -> tuple[Groups, Tensor | None]:
    """Check the ids, and ``others`` as ``check_ids`` does. Returns the bounds too, if they came free."""
    count = 0 if ids is None or ids.stride(0) == 0 else ids.shape[0]
    if ids is not None and 1 < count <= _MOST_ROWS and 0 < count * relations <= _MOST_COMPARISONS:
        ordered, order, bounds = [ids.new_empty(n, dtype=torch.int64) for n in (count, count, relations + 1)]
        tables = selections((ids, relations), *others)
        launch(
            group_kernel,
            relations,
            _TILE,
            ids,
            ordered,
            order,
            bounds,
            tables,
            count,
            _TILE.rows,
            asserts=True,
        )
        return Groups(ordered, 1, order), bounds
    check_ids((ids, relations), *others)
    if count < 2 or ids is None:
        return Groups(ids, None if ids is None else 0, None), None
    ordered, order = ids.sort(stable=True)
    return Groups(ordered, ordered.stride(0), order), None


def bounds_of(groups: Groups, relations: int) -> Tensor:
    """Where each relation's rows start, and where the last one's end."""
    every = torch.arange(relations + 1, dtype=groups.relations.dtype, device=groups.relations.device)
    return torch.searchsorted(groups.relations.contiguous(), every)


@triton.jit
def rows_at(groups: Groups, positions: tl.tensor, live: tl.tensor) -> tl.tensor:
    return positions if groups.order is None else tl.load(groups.order + positions, live, 0)


@triton.jit
def relations_at(groups: Groups, positions: tl.tensor, live: tl.tensor) -> tl.tensor:
    if groups.relations is not None:
        positions = tl.load(groups.relations + positions * groups.stride, live, -1).to(tl.int64)
    return positions
