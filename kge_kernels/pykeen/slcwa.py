"""PyKEEN's sLCWA step with positives and negatives in one call, so that a table's gradient is made once."""

from typing import Any

import torch
from pykeen.training import SLCWATrainingLoop
from torch import Tensor

from ..query.layers import is_dynamic
from .inspection import is_foreign
from .lookups import why_called
from .scoring import Scorer, scorer_of

_their_step = SLCWATrainingLoop._process_batch_static
_KEYS = ("positives", "negatives", "masks", "pos_weights", "neg_weights")


def _scores_each_alone(scorer: Scorer, count: int) -> bool:
    """Whether a triple's score, and the random numbers that follow, are the same in any batch."""
    representations = scorer.entities + scorer.relations
    return not (
        scorer.size_term
        or any([why_called(each, count) for each in representations])
        # A regulariser's own update may rely on getting heads, relations and tails in turn.
        or any(
            [each.regularizer is not None and is_foreign(each.regularizer.update) for each in representations]
        )
        or any([is_dynamic(layer) for layer in scorer.model.interaction.modules()])
        or (scorer.interaction is scorer.model.interaction and scorer.interaction.mixes_batch)
    )


def process_batch(
    model: Any,
    loss: Any,
    mode: Any,
    batch: Any,
    start: int | None,
    stop: int | None,
    label_smoothing: float = 0.0,
    slice_size: int | None = None,
) -> Tensor:
    scorer = scorer_of(model, mode, "the sLCWA step") if slice_size is None else None
    if scorer is None:
        return _their_step(model, loss, mode, batch, start, stop, label_smoothing, slice_size)
    part = {key: batch[key][start:stop].to(scorer.device) for key in _KEYS if batch.get(key) is not None}
    negatives = part["negatives"][part["masks"]] if "masks" in part else part["negatives"]
    positive_scores, negative_scores = _scores(scorer, part["positives"], negatives)
    value = loss.process_slcwa_scores(
        positive_scores=positive_scores,
        negative_scores=negative_scores,
        label_smoothing=label_smoothing,
        batch_filter=part.get("masks"),
        num_entities=model._get_entity_len(mode=mode),
        pos_weights=part.get("pos_weights"),
        neg_weights=part.get("neg_weights"),
    )
    return value + model.collect_regularization_term()


def _scores(scorer: Scorer, positives: Tensor, negatives: Tensor) -> tuple[Tensor, Tensor]:
    batches = [positives, negatives.reshape(-1, 3)]
    parts = [len(triples) for triples in batches]
    if _scores_each_alone(scorer, sum(parts)):
        # A user's loss may write into its scores, which autograd does not allow for the pieces of a split.
        first, second = [x.clone() for x in scorer.triple_scores(torch.cat(batches), parts).split(parts)]
    else:
        first, second = map(scorer.triple_scores, batches)
    return first, second.view(negatives.shape[:-1])
