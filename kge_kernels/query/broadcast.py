"""Scoring with any broadcast of heads, relations and tails, mapped to the paired kernel or the sweep."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from ..ops import chunks
from ..ops.tracing import is_undecided
from .rows import Rows, split_rows

if TYPE_CHECKING:
    from ..nn.interaction import Interaction

Shape = tuple[int, ...]


class Batch(NamedTuple):
    """Rows and the batch shape that they are laid out in."""

    rows: Rows
    shape: Shape


def score_broadcast(
    interaction: "Interaction", h: Sequence[Batch], r: Sequence[Batch], t: Sequence[Batch]
) -> Tensor:
    shapes = [batch.shape for batch in (*h, *r, *t)]
    if all([shape == shapes[0] for shape in shapes]):
        rows = [[batch.rows.flat() for batch in side] for side in (h, r, t)]
        return interaction.triple_scores(*rows).view(shapes[0])
    shape = broadcast_shapes(shapes)
    h, r, t = [[Batch(b.rows, _pad(b.shape, len(shape))) for b in side] for side in (h, r, t)]
    if interaction.commutes and not (_own_dims(shape, (*r, *t)) or _own_dims(shape, (*h, *r))):
        # Only the relations can be candidates.
        h, r = r, h
    h, r, t = _aligned(h), _aligned(r) if interaction.joins_relation else r, _aligned(t)

    # Dimensions along which only the candidates vary share one query.
    head_dims, tail_dims = _own_dims(shape, (*r, *t)), _own_dims(shape, (*h, *r))
    heads = math.prod([shape[i] for i in head_dims]) > math.prod([shape[i] for i in tail_dims])
    # Without a relation either side will do, and compiled code keeps to one.
    heads = not is_undecided(heads) and heads
    own_dims = head_dims if heads else tail_dims
    if 0 in shape or not own_dims:
        return _score_each(interaction, [[select(b, shape) for b in side] for side in (h, r, t)], shape)
    query_shape = tuple([1 if i in own_dims else size for i, size in enumerate(shape)])
    own_shape = tuple([size if i in own_dims else 1 for i, size in enumerate(shape)])
    order = [i for i in range(len(shape)) if i not in own_dims] + own_dims

    candidates, entity = (h, t) if heads else (t, h)
    known = [[select(batch, query_shape) for batch in side] for side in (entity, r)]
    query = interaction.query(heads, *known)
    if all([batch.shape == own_shape for batch in candidates]):
        scores = query.sweep(interaction.shared_candidates(heads, [batch.rows for batch in candidates]))
    else:
        own = _per_query(candidates, shape, order, math.prod(query_shape))
        scores = query.paired(interaction.own_candidates(heads, own))
    scores = scores.view([shape[i] for i in order])
    return scores if order == sorted(order) else scores.permute([order.index(i) for i in range(len(order))])


def broadcast_shapes(shapes: list[Shape]) -> Shape:
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for i, size in enumerate(_pad(shape, len(result))):
            if size != 1:
                if result[i] != 1 and result[i] != size:
                    raise ValueError(f"the batch shapes of h, r and t must broadcast, got {shapes}")
                result[i] = size
    return tuple(result)


def _pad(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def _aligned(entity: Sequence[Batch]) -> Sequence[Batch]:
    """The parts of an entity in one shape, since a candidate has one id for all of them."""
    if all([batch.shape == entity[0].shape for batch in entity]):
        return entity
    common = broadcast_shapes([batch.shape for batch in entity])
    return [Batch(Rows(select(batch, common).gather()), common) for batch in entity]


def _own_dims(shape: Shape, others: Sequence[Batch]) -> list[int]:
    return [i for i, size in enumerate(shape) if size != 1 and all([b.shape[i] == 1 for b in others])]


def _ids(batch: Batch, shape: Shape) -> Tensor:
    return batch.rows.row_ids().reshape(batch.shape).expand(shape)


def select(batch: Batch, shape: Shape) -> Rows:
    """One row for each position of ``shape``."""
    return batch.rows.flat() if batch.shape == shape else Rows(batch.rows.table, _ids(batch, shape).flatten())


def _per_query(candidates: Sequence[Batch], shape: Shape, order: list[int], queries: int) -> list[Rows]:
    first = candidates[0]
    if first.rows.ids is None and first.shape == shape and order == sorted(order):
        return [batch.rows for batch in candidates]
    ids = _ids(first, shape).permute(order).reshape(queries, -1)
    return [Rows(batch.rows.table, ids) for batch in candidates]


def _score_each(interaction: "Interaction", sides: list[list[Rows]], shape: Shape) -> Tensor:
    """Every triple has a query of its own, and they may far outnumber the input rows: bound their memory."""
    count = math.prod(shape)
    # The batch is taken to be the first size that may change.
    batch = [i for i, size in enumerate(shape) if is_undecided(size)][:1]
    rows_each = math.prod([size for i, size in enumerate(shape) if i not in batch])
    pieces = chunks.cut(count, sides[0][0].width, sides[0][0].table, rows_each)
    if len(pieces) == 1 or interaction.mixes_batch:
        return interaction.triple_scores(*sides).view(shape)

    parts = [[split_rows(rows, pieces) for rows in side] for side in sides]

    def scores(i: int) -> Tensor:
        return interaction.triple_scores(*[[rows[i] for rows in side] for side in parts])

    return chunks.rejoin(chunks.recomputed(scores, list(range(len(pieces)))), count).view(shape)
