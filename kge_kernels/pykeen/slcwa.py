"""PyKEEN's sLCWA step with positives and negatives in one call, so that a table's gradient is made once."""

from typing import Any

import torch
from pykeen.training import SLCWATrainingLoop
from torch import Tensor

from ..nn.layers import is_dynamic
from .lookups import Lookup, why_called
from .scoring import Scorer, scorer_of

_their_step = SLCWATrainingLoop._process_batch


def _scores_each_alone(scorer: Scorer) -> bool:
    """Whether a triple's score is the same in any batch."""
    layers = scorer.model.interaction.modules()
    dynamic = any([is_dynamic(layer) for layer in layers])
    called = any([why_called(representation) for representation in scorer.entities + scorer.relations])
    return not (dynamic or called or scorer.size_term or scorer.interaction.mixes_batch)


def process_batch(
    self: Any, batch: Any, start: int, stop: int, label_smoothing: float = 0.0, slice_size: int | None = None
) -> Tensor:
    usual = (
        slice_size is None
        and self._process_batch_static is SLCWATrainingLoop._process_batch_static
        and batch.keys() <= {"positives", "negatives", "masks"}
    )
    scorer = scorer_of(self.model, self.mode) if usual else None
    if scorer is None or not _scores_each_alone(scorer):
        return _their_step(self, batch, start, stop, label_smoothing, slice_size)
    positives, negatives, kept = (
        batch["positives"][start:stop],
        batch["negatives"][start:stop],
        batch.get("masks"),
    )
    if kept is not None:
        negatives, kept = negatives[kept[start:stop]], kept[start:stop].to(scorer.device)
    sizes = [len(positives), negatives.numel() // 3]
    ids = torch.cat([positives.T, negatives.reshape(-1, 3).T], dim=1).to(scorer.device)
    # The regularisers take the mean of each part on its own.
    sides, _ = [scorer.look_up(*part) for part in ids.split(sizes, dim=1)]
    both = [
        [Lookup(x.representation, column, None) for x in side]
        for side, column in zip(sides, ids, strict=True)
    ]
    positive_scores, negative_scores = scorer.scores(both, [(sum(sizes),)] * 3).split(sizes)
    loss = self.loss.process_slcwa_scores(
        positive_scores=positive_scores.unsqueeze(1),
        negative_scores=negative_scores.view(negatives.shape[:-1]),
        label_smoothing=label_smoothing,
        batch_filter=kept,
        num_entities=self.model._get_entity_len(mode=None),
        pos_weights=None,
        neg_weights=None,
    )
    return loss + self.model.collect_regularization_term()
