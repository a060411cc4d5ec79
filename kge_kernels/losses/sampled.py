"""Losses against sampled negatives."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..evaluation.driver import check_model
from ..known import Answers, KnownTriples
from ..models import Model
from ..models.ids import check_candidates, columns
from ..nn import Fused, Rows
from ..ops.sampled_loss import check_loss, sampled_loss
from ..ops.tracing import is_readable
from ..plans import planned
from ..targets import layout
from .options import Reduction, Side, Sides, check_reduction, known_beside, reduced, sides_of

Loss = Literal["softmax", "adversarial", "margin"]
#: The negatives' scores and the true ones; or None, where those come first in each row.
Scores = tuple[Tensor, Tensor | None]


def negative_sampling(
    model: Model,
    triples: Tensor,
    negatives: Tensor | Sequence[Tensor],
    target: Sides = "tail",
    loss: Loss = "softmax",
    *,
    margin: float = 0.0,
    temperature: float = 1.0,
    weights: Tensor | None = None,
    known: KnownTriples | Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """The loss of ``(B, 3)`` triples against other tails, or heads: ``(K,)`` shared ids, or ``(B, K)``.

    A negative that equals the true answer, or makes a triple of ``known``, is left out. With ``p`` the true
    score and ``n`` those of the negatives that remain, a triple's loss is

    - ``"softmax"``: ``logsumexp([p, n + margin]) - p``;
    - ``"adversarial"``: ``-logsigmoid(margin + p) - sum(w * logsigmoid(-margin - n))``, where
      ``w = softmax(temperature * n)`` has no gradient;
    - ``"margin"``: ``mean(relu(margin - p + n))``.

    ``"both"`` is the mean of the two sides, and ``negatives`` may then be a pair, for heads and for tails.
    ``(B,)`` weights multiply the losses, and ``"mean"`` then divides by their sum.
    """
    check_model(model)
    sides = sides_of(target)
    check_options(loss, margin, temperature, reduction)
    columns("triples", triples, 3)
    given = checked_negatives(negatives, target, triples)
    if weights is not None:
        check_weights(weights, triples)
    indexes: list[Any] = []
    if known is not None:
        known = known_beside(known, model, "triples", triples)
        for side in sides:
            indexes += known.index(side)
    options = target, loss, float(margin), float(temperature), reduction
    try:
        return planned(_negative_sampling, model, triples, *given, weights, *options, *indexes)
    except IndexError:
        _check_ids(model, triples, *given)
        raise


def check_options(loss: Loss, margin: float, temperature: float, reduction: Reduction) -> None:
    check_loss(loss)
    check_reduction(reduction)
    for name, value in (("margin", margin), ("temperature", temperature)):
        if isinstance(value, Tensor):
            raise TypeError(f"{name} must be a number, since it gets no gradient, got a tensor")
    if not -math.inf < margin < math.inf:
        raise ValueError(f"margin must be finite, got {margin}")
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be finite and not negative, got {temperature}")
    if temperature != 1 and loss != "adversarial":
        raise ValueError(f"temperature acts on the adversarial loss only, got {temperature} for {loss!r}")


def check_weights(weights: Tensor, triples: Tensor) -> None:
    if not isinstance(weights, Tensor):
        raise TypeError(f"weights must be a tensor, got {type(weights).__name__}")
    if weights.shape != triples.shape[:1] or weights.device != triples.device:
        raise ValueError(
            f"weights must have shape ({triples.shape[0]},) on {triples.device}, "
            f"got {tuple(weights.shape)} on {weights.device}"
        )


def checked_negatives(negatives: Any, target: Sides, triples: Tensor) -> tuple[Tensor, Tensor | None]:
    """The first side's, and the second's if it has others."""
    is_pair = isinstance(negatives, tuple | list) and any([isinstance(x, Tensor) for x in negatives])
    if is_pair and (target != "both" or len(negatives) != 2):
        raise ValueError(
            f"negatives must be a tensor, or two for target='both', got {len(negatives)} for {target!r}"
        )
    given = negatives if is_pair else [negatives]
    for ids in given:
        check_candidates("negatives", ids, triples.shape[0])
        if ids.device != triples.device:
            raise ValueError(f"negatives are on {ids.device}, but triples are on {triples.device}")
    return given[0], None if given[-1] is given[0] else given[1]


def _check_ids(model: Model, triples: Tensor, *negatives: Tensor | None) -> None:
    model.check_ids("triples", triples, "ere")
    for ids in negatives:
        model.check_ids("negatives", ids, "e")


def _negative_sampling(
    model: Model, triples: Tensor, first: Tensor, second: Tensor | None, weights: Tensor | None, *rest: Any
) -> Tensor:
    target, loss, margin, temperature, reduction, *indexes = rest
    # Before any layer's statistics change. Where that would take a wait, the kernels assert it.
    if is_readable(triples):
        _check_ids(model, triples, first, second)
    sides, negatives = sides_of(target), [first] if second is None else [first, second]
    if all([ids.ndim == 1 for ids in negatives]):
        h, r, t = triples.unbind(1)
        heads, tails, *others = gathered(model, [h, t, *negatives])
        all_scores = shared_scores(model, sides, heads, r, tails, others)
    else:
        all_scores = _own_scores(model, triples, sides, negatives)
    losses, size = [], len(Answers._fields)
    for i, scores in enumerate(all_scores):
        pairs, answers = layout(sides[i]).split(triples)
        sets = Answers(*indexes[i * size : (i + 1) * size]).of(pairs) if indexes else (None, None)
        # The last negatives serve the second side, whether or not it has its own.
        losses.append(sampled_loss(*scores, answers, negatives[-i], *sets, loss, margin, temperature)[0])
    return weighted(losses, weights, reduction)


def weighted(sides: Sequence[Tensor], weights: Tensor | None, reduction: Reduction) -> Tensor:
    """The mean of the sides' losses, weighted and reduced."""
    losses = sides[0] if len(sides) == 1 else (sides[0] + sides[1]) / 2
    if weights is None:
        return reduced(losses, reduction)
    weights = weights.to(losses.dtype)
    if reduction == "mean":
        return (weights * losses).sum() / weights.sum()
    return reduced(weights * losses, reduction)


def _own_candidates(model: Model, heads: bool, entities: Sequence[Rows]) -> Sequence[Rows]:
    as_heads = model.folds_heads(heads)
    return model.interaction.own_candidates(as_heads, model.role(entities, as_heads))


def _own_scores(
    model: Model, triples: Tensor, sides: Sequence[Side], negatives: list[Tensor]
) -> list[Scores]:
    """One kernel scores a side's answers and negatives, and so fills the table's gradient once."""
    h, r, t = triples.unbind(1)
    wanted = []
    for i, side in enumerate(sides):
        given, answers = (t, h) if side == "head" else (h, t)
        wanted += [given, torch.cat([answers.unsqueeze(1), negatives[-i].expand(triples.shape[0], -1)], 1)]
    rows = model.entity_rows(*wanted)
    results: list[Scores] = []
    for i, side in enumerate(sides):
        query = model.query(side == "head", rows[2 * i], r)
        scores = query.paired(_own_candidates(model, side == "head", rows[2 * i + 1]))
        results.append((scores.view(wanted[2 * i + 1].shape), None))
    return results


def gathered(model: Model, wanted: Sequence[Tensor]) -> list[list[Rows]]:
    """Each tensor's entities, by one lookup. Scores then fill small gradients, and not the table's."""
    sizes = [ids.shape[0] for ids in wanted]
    tables = [rows.gather().split(sizes) for rows in model.entity_rows(torch.cat(list(wanted)))[0]]
    return [[Rows(parts[i]) for parts in tables] for i in range(len(wanted))]


def shared_scores(
    model: Model, sides: Sequence[Side], h: list[Rows], r: Tensor, t: list[Rows], others: list[list[Rows]]
) -> list[Scores]:
    results: list[Scores] = []
    for i, side in enumerate(sides):
        heads = side == "head"
        query = model.query(heads, t if heads else h, r)
        if isinstance(query, Fused):
            # Both scores would fold the queries, forward and backward.
            query.rows = Rows(query.rows.gather())
        true_scores = query.paired(_own_candidates(model, heads, h if heads else t))
        results.append((query.sweep(model.shared_candidates(heads, others[-i])), true_scores))
    return results
