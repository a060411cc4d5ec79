"""PyKEEN's sLCWA step with positives and negatives in one call, so that a table's gradient is made once."""

from typing import Any

import torch
from pykeen.training import SLCWATrainingLoop
from torch import Tensor

from ..query.layers import is_dynamic
from .inspection import is_foreign
from .lookups import why_called
from .scoring import Scorer, scorer_of

_their_step = SLCWATrainingLoop._process_batch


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
    self: Any, batch: Any, start: int, stop: int, label_smoothing: float = 0.0, slice_size: int | None = None
) -> Tensor:
    usual = (
        slice_size is None
        and not is_foreign(self._process_batch_static)
        and batch.keys() - {"masks"} == {"positives", "negatives"}
    )
    scorer = scorer_of(self.model, self.mode) if usual else None
    if scorer is not None:
        positives, negatives = batch["positives"][start:stop], batch["negatives"][start:stop]
        kept = None if batch.get("masks") is None else batch["masks"][start:stop]
        negatives = negatives if kept is None else negatives[kept]
        if _scores_each_alone(scorer, len(positives) + negatives.numel() // 3):
            positive_scores, negative_scores = _scores(scorer, positives, negatives)
            loss = self.loss.process_slcwa_scores(
                positive_scores=positive_scores,
                negative_scores=negative_scores,
                label_smoothing=label_smoothing,
                batch_filter=None if kept is None else kept.to(scorer.device),
                num_entities=self.model._get_entity_len(mode=None),
                pos_weights=None,
                neg_weights=None,
            )
            return loss + self.model.collect_regularization_term()
    return _their_step(self, batch, start, stop, label_smoothing, slice_size)


def _scores(scorer: Scorer, positives: Tensor, negatives: Tensor) -> tuple[Tensor, Tensor]:
    parts = [len(positives), negatives.numel() // 3]
    h, r, t = torch.cat([positives.T, negatives.reshape(-1, 3).T], dim=1).to(scorer.device).unbind()
    first, second = scorer.scores(scorer.look_up(h, r, t, parts), [(len(h),)] * 3).split(parts)
    # A user's loss may write into its scores, which autograd does not allow for the pieces of a split.
    return first.unsqueeze(1).clone(), second.view(negatives.shape[:-1]).clone()
