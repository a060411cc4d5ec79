"""Losses over all entities, computed tile by tile with no ``B x N`` array, forward or backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..definitions.arguments import Sweep
from ..evaluation.driver import check_model
from ..known import Answers, KnownTriples, Sets
from ..models import Model
from ..models.ids import assert_range, columns
from ..nn import Fused, Query
from ..ops.library import traits
from ..plans import planned
from ..targets import entity_and_relation, layout
from .options import Reduction, Side, Sides, check_options, known_beside, reduced, sides_of


def cross_entropy(
    model: Model,
    triples: Tensor,
    target: Sides = "tail",
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """Softmax cross-entropy of the tails, or heads, of ``(B, 3)`` triples among all entities.

    For tails it equals ``torch.nn.functional.cross_entropy(model.score_t(triples[:, :2]), triples[:, 2])``
    with the same ``label_smoothing`` and ``reduction``. ``"both"`` is the mean of the two sides.
    """
    check_model(model)
    check_options(sides_of(target)[0], label_smoothing, reduction)
    try:
        return planned(_cross_entropy, model, triples, target, label_smoothing, reduction)
    except IndexError:
        model.check_ids("triples", triples, "ere")
        raise


def _cross_entropy(
    model: Model, triples: Tensor, target: Sides, smoothing: float, reduction: Reduction
) -> Tensor:
    columns("triples", triples, 3)
    if target == "both":
        heads, tails = [
            _cross_entropy(model, triples, side, smoothing, reduction) for side in sides_of(target)
        ]
        return (heads + tails) / 2
    pairs, answers = layout(target).split(triples)
    # Before any layer's statistics change. Where that would take a wait, the kernel asserts it.
    if traits(answers).synchronous:
        assert_range("triples", "e", answers, model.num_entities)
    # Each query's span ends where the next one's starts.
    spans = torch.arange(triples.shape[0] + 1, device=triples.device).as_strided(
        (triples.shape[0], 2), (1, 1)
    )
    return _losses(model, target, pairs, Sets(spans, answers.long()), "softmax", smoothing, reduction)


def binary_cross_entropy(
    model: Model,
    pairs: Tensor,
    known: KnownTriples | Tensor,
    target: Side = "tail",
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """Binary cross-entropy of every entity's score as a logit, with label 1 where ``known`` has the triple.

    ``(B, 2)`` pairs are (h, r) for tails and (r, t) for heads. Smoothing by s turns a label y into
    ``(1 - s) y + s / N``. "mean" and "sum" go over all ``B x N`` terms; "none" gives each pair's mean.
    """
    check_model(model)
    check_options(target, label_smoothing, reduction)
    columns("pairs", pairs, 2)
    known = known_beside(known, model, "pairs", pairs)
    try:
        return planned(_binary, model, pairs, target, label_smoothing, reduction, *known.index(target))
    except IndexError:
        model.check_ids("pairs", pairs, layout(target).pair_kinds)
        raise


def _binary(
    model: Model, pairs: Tensor, target: Side, smoothing: float, reduction: Reduction, *index: Any
) -> Tensor:
    return _losses(model, target, pairs, Answers(*index).of(pairs), "sigmoid", smoothing, reduction)


def _losses(
    model: Model,
    target: Side,
    pairs: Tensor,
    positives: Sets,
    link: str,
    smoothing: float,
    reduction: Reduction,
) -> Tensor:
    off = smoothing / model.num_entities
    query, tables = model.query_and_tables(target == "head", *entity_and_relation(target, pairs), None)
    terms = model.num_entities if link == "sigmoid" and reduction != "sum" else 1
    return query_losses(query, tables, positives, link, 1 - smoothing + off, off, reduction, terms)


def query_losses(
    query: Query,
    tables: Sequence[Tensor],
    positives: Sets,
    link: str,
    on: float,
    off: float,
    reduction: Reduction,
    divisor: int = 1,
) -> Tensor:
    """Each query's loss, summed over the candidates and divided, then reduced over the queries.

    The label is ``on`` for positives and ``off`` for other candidates.
    """

    def reduce(sweep: Sweep, positions: slice | Tensor) -> tuple[Tensor]:
        spans = positives.spans[positions]
        return (ops.sweep_loss(*sweep.flat(spans, positives.members, link, on, off))[0],)

    # Queries that come in parts recompute each in backward, and must not hold their gradients until then.
    if reduction != "none" and isinstance(query, Fused) and positives.spans.shape[0]:
        divisor *= positives.spans.shape[0] if reduction == "mean" else 1
        return ops.sweep_loss_sum(query.arguments(tables), *positives, link, on, off, divisor=divisor)
    losses = reduced(query.reduce(tables, reduce)[0], reduction)
    return losses if divisor == 1 else losses / divisor
