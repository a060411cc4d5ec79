"""A PyKEEN model's representations, as one of our models for ranking and top-k."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from pykeen.inverse import DefaultRelationInverter
from torch import Tensor

from ..models import Model
from ..nn import Rows
from .fallbacks import require
from .inspection import CannotConvert, restoring
from .lookups import check_fixed_rows
from .scoring import Scorer


class Tables(Model):
    """It reads the model's weights in place, and encodes once. Make it in eval mode."""

    def __init__(self, scorer: Scorer) -> None:
        model = scorer.model
        if model.use_inverse_triples and type(model.relation_inverter) is not DefaultRelationInverter:
            raise CannotConvert(f"its relation inverter is a {type(model.relation_inverter).__name__}")
        require(
            scorer.entities[0].max_id == scorer.num_entities, "its entity representations have spare rows"
        )
        check_fixed_rows(scorer.entities + scorer.relations)
        sides = scorer.look_up_all()
        interaction = scorer.interaction_for(sides)
        super().__init__(
            scorer.num_entities, model.num_real_relations, interaction, model.use_inverse_triples
        )
        self.entities, self.relations = [[lookup.rows() for lookup in side] for side in sides]
        self.training = False

    def entity_rows(self, *ids: Tensor | None) -> list[Sequence[Rows]]:
        return [[Rows(rows.table, some) for rows in self.entities] for some in ids]

    def relation_rows(self, rows: Tensor) -> Sequence[Rows]:
        return [Rows(whole.table, rows) for whole in self.relations]


def served(model: Any) -> Tables:
    """For ``kk.rank`` and its kin, which leave the model as it was."""
    if model.predict_with_sigmoid:
        warnings.warn("predict_with_sigmoid is ignored: scores are raw", stacklevel=5)
    try:
        with restoring(model), torch.no_grad():
            return Tables(Scorer(model.eval()))
    except CannotConvert as reason:
        raise ValueError(f"the kernels cannot score this {type(model).__name__}: {reason}") from None
