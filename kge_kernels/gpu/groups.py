"""Rows grouped by their relation on the device, and the check of their ids."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .checks import Selection, chores, do_chores, prepare
from .launch import TILES, blocks, launch
from .rows import Operand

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
    zeroed: tl.tuple,
    BLOCK: tl.constexpr,
) -> None:
    """A program counts the rows of lower relations, and then places those of its own."""
    own, lane = tl.program_id(0), tl.arange(0, BLOCK)
    if own < tables[0].limit:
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
        if own == tables[0].limit - 1:
            tl.store(bounds + own + 1, place)
    do_chores(tables, count, zeroed, BLOCK)


def group(
    like: Tensor,
    ids: Tensor | None,
    relations: int,
    *others: Selection,
    zeroed: Sequence[Tensor] = (),
    bounded: bool = False,
) -> tuple[Groups, Tensor | None]:
    """Group the rows, and do the chores of these and the ``others`` ids.

    With ids and ``bounded``, the second result says where each relation starts and the last one ends.
    """
    if ids is None:
        prepare(like, *others, zeroed=zeroed)
        return Groups(None, None, None), None
    count = ids.shape[0]
    alike = count < 2 or ids.stride(0) == 0
    if (bounded or not alike) and count <= _MOST_ROWS and 0 < count * relations <= _MOST_COMPARISONS:
        # Rows of an even length stay aligned.
        ordered, order, bounds = ids.new_empty(3, 2 * blocks(max(count, relations + 1), 2), dtype=torch.int64)
        work = chores([(ids, relations), *others], zeroed, _TILE)
        arguments = ordered, order, bounds, *work.arguments, _TILE.rows
        launch(group_kernel, max(relations, work.programs), _TILE, ids, *arguments, asserts=True)
        return Groups(ordered[:count], 1, order), bounds
    prepare(like, (ids, relations), *others, zeroed=zeroed)
    ordered, order = (ids, None) if alike else ids.sort(stable=True)
    groups = Groups(ordered, 0 if alike else ordered.stride(0), order)
    if not bounded:
        return groups, None
    every = torch.arange(relations + 1, dtype=ids.dtype, device=ids.device)
    return groups, torch.searchsorted(ordered.contiguous(), every)


@triton.jit
def rows_at(groups: Groups, positions: tl.tensor, live: tl.tensor) -> tl.tensor:
    return positions if groups.order is None else tl.load(groups.order + positions, live, 0)


@triton.jit
def relations_at(groups: Groups, positions: tl.tensor, live: tl.tensor) -> tl.tensor:
    if groups.relations is not None:
        positions = tl.load(groups.relations + positions * groups.stride, live, -1).to(tl.int64)
    return positions
