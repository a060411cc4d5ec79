"""``predict_all`` in batches that fill the kernels. PyKEEN's default is one query at a time."""

import contextlib
from typing import Any

from pykeen import predict

from ..ops.chunks import CHUNK_ELEMENTS
from .inspection import CannotConvert
from .lookups import check_fixed_rows
from .scoring import scorer_of

_theirs = predict.consume_scores
_CONSUMERS = (predict.AllScoreConsumer, predict.TopKScoreConsumer)


def consume_scores(model: Any, dataset: Any, *consumers: Any, batch_size: int = 1, mode: Any = None) -> None:
    usual = batch_size == 1 and all(type(consumer) in _CONSUMERS for consumer in consumers)
    scorer = scorer_of(model.eval(), mode) if usual else None
    if scorer is not None:
        with contextlib.suppress(CannotConvert):
            check_fixed_rows(scorer.entities + scorer.relations)
            batch_size = max(
                1, min(len(dataset), CHUNK_ELEMENTS // max(model.num_entities, model.num_relations))
            )
    _theirs(model, dataset, *consumers, batch_size=batch_size, mode=mode)
