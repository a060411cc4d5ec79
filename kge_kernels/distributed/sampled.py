"""Sampled losses over all shards. Each process scores negatives of its own, and all exchange the scores."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional

from ..evaluation.driver import check_model
from ..known import KnownTriples
from ..losses import sampled
from ..losses.options import Reduction, Sides, known_beside, sides_of
from ..nn import Rows
from ..ops.sampled_loss import sampled_loss
from ..targets import layout
from .collectives import stacked, with_value
from .losses import check_batch_norm, common_seed
from .model import ShardedModel, checked_batch


def negative_sampling(
    model: ShardedModel,
    triples: Tensor,
    negatives: Tensor | Sequence[Tensor],
    target: Sides = "tail",
    loss: sampled.Loss = "softmax",
    *,
    margin: float = 0.0,
    temperature: float = 1.0,
    weights: Tensor | None = None,
    known: KnownTriples | Tensor | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """``kk.losses.negative_sampling`` of the whole model, against all processes' ``(K,)`` negatives together.

    Each process passes any number of ids among its ``model.entities``. Every process must call backward.
    """
    sides = sides_of(target)
    sampled.check_options(loss, margin, temperature, reduction)
    options = target, loss, float(margin), float(temperature), reduction, known is None
    values = weights.detach().double() if isinstance(weights, Tensor) else weights
    triples = checked_batch(model, "triples", triples, "ere", options=options, weights=values)
    if weights is not None:
        sampled.check_weights(weights, triples)
    local, process, processes = model.local, dist.get_rank(model.group), len(model.sizes)
    check_model(local)
    for side in sides:
        check_batch_norm(local, side)
    own, index, counts = _checked_shares(model, triples, negatives, target, known)
    h, r, t = triples.unbind(1)
    ends = torch.cat([h, t])
    wanted = [model.held_places(ends), *[ids - model.entities.start for ids in own]]

    def score() -> list[Any]:
        with common_seed(model) as seed:
            seed(1 + process)
            held, *others = sampled.gathered(local, wanted)
            # Dropout must leave every shard the same queries.
            seed(0)
            halves = [rows.table.tensor_split(2) for rows in model.fetch_held(ends, held)]
            heads, tails = [[Rows(both[i]) for both in halves] for i in range(2)]
            return sampled.shared_scores(local, sides, heads, r, tails, others)

    rows = torch.cat([local.relation_row_ids(r, inverse=side == "head") for side in sides])
    losses = []
    for i, (scores, true_scores) in enumerate(model.share_of(score, rows)):
        pairs, answers = layout(sides[i]).split(triples)
        sets = (None, None) if index is None else index.answers(sides[i], pairs)
        # Among equal scores, the margin loss has a gradient for just the negatives that it keeps.
        zeros = torch.zeros_like(scores), torch.zeros_like(true_scores)
        kept = sampled_loss(*zeros, answers, own[-i], *sets, "margin", 1.0, 1.0)[1] > 0
        parts = _everyones(scores.detach(), counts[-i], model)
        parts[process] = scores
        # As ids, those left out equal an answer of 0.
        ids = torch.cat(_everyones(kept.to(torch.uint8), counts[-i], model), 1).long()
        share = with_value(true_scores / processes, true_scores)
        arguments = torch.cat(parts, 1), share, torch.zeros_like(answers), ids, None, None
        losses.append(sampled_loss(*arguments, loss, margin, temperature)[0])
    return sampled.weighted(losses, weights, reduction)


def _checked_shares(
    model: ShardedModel, triples: Tensor, negatives: Any, target: Sides, known: Any
) -> tuple[list[Tensor], KnownTriples | None, list[list[int]]]:
    """Its negatives and known triples, and for each side every process's number of negatives.

    These arguments differ between processes, so one that finds fault with its own must tell the others.
    """
    try:
        own = [ids.long() for ids in sampled.checked_negatives(negatives, target, triples) if ids is not None]
        for ids in own:
            if ids.ndim != 1:
                raise ValueError(f"negatives must have shape (K,), got {tuple(ids.shape)}")
            for stray in ids[~model.holds(ids)][:1].tolist():
                raise IndexError(f"negatives holds the id {stray}, outside this process's {model.entities}")
        known = None if known is None else known_beside(known, model, "triples", triples)  # type: ignore[arg-type]
    except (IndexError, TypeError, ValueError):
        stacked(triples.new_full((2,), -1), model.group)
        raise
    counts = stacked(triples.new_tensor([len(own[0]), len(own[-1])]), model.group).T.tolist()
    if -1 in counts[0]:
        raise ValueError(f"process {counts[0].index(-1)} has refused its negatives or known triples")
    return own, known, counts


def _everyones(x: Tensor, widths: Sequence[int], model: ShardedModel) -> list[Tensor]:
    """Every process's matrix."""
    padded = stacked(functional.pad(x, (0, max(widths) - x.shape[1])), model.group)
    return [part[:, :width] for part, width in zip(padded, widths, strict=True)]
