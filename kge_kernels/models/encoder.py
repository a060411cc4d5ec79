"""Models that compute their entity vectors. Nothing is cached, so nothing can be stale."""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from ..nn import Rows
from .embedding import EntityEmbeddingModel
from .model import Model


class EncoderModel(EntityEmbeddingModel):
    """An encoder makes the entities' vectors from ``entity_embeddings``, once in each call that scores.

    Dropout and penalties act on what it makes.
    """

    @abstractmethod
    def encode(self) -> Tensor:
        """All entities' vectors as flat, real rows, in the dtype that kernels compute in."""

    def encode_rows(self, ids: Sequence[Tensor | None]) -> list[Rows]:
        """The vectors for each tensor of ids. Override it if a few entities cost less than all."""
        vectors = self.encode()
        return [Rows(vectors, some) for some in ids]

    def lookup(self, names: Sequence[str], ids: Sequence[Tensor | None]) -> list[list[Rows]]:
        if names != self.entity_table_names:
            return super().lookup(names, ids)
        return [[rows] for rows in self.encode_rows(ids)]

    def penalty(self, hrt: Tensor) -> Tensor:
        on = getattr(self.regularizer, "on", None)
        spares_entities = on is not None and "entity_embeddings" not in on
        return self.penalty_of(super().lookup if spares_entities else self.lookup, hrt)

    def encoded(self) -> "Encoded":
        """This model with its entities encoded now, for all the scores, losses and penalties of one step."""
        return Encoded(self)


class Encoded(Model):
    """A model's decoder on one result of its encoder. Gradients reach all of the model's parameters.

    Like any result it keeps the values that it was computed from, so make a new one for each step.
    """

    vectors: Tensor

    def __init__(self, model: EncoderModel) -> None:
        model.refuse_overrides("score_hrt", "score_t", "score_h", "score_r")
        _refuse_override(model, "entity_rows")
        super().__init__(model.num_entities, model.num_relations, model.interaction, model.inverse_relations)
        self.model, self.training = model, model.training
        self.register_buffer("vectors", model.encode(), persistent=False)

    def _lookup(self, names: Sequence[str], ids: Sequence[Tensor | None]) -> list[list[Rows]]:
        if names != self.model.entity_table_names:
            return self.model.lookup(names, ids)
        return [[Rows(self.vectors, some)] for some in ids]

    def entity_rows(self, *ids: Tensor | None) -> list[Sequence[Rows]]:
        names, rate = self.model.entity_table_names, self.model.entity_dropout
        return [self.model.dropped(names, rows, rate) for rows in self._lookup(names, ids)]

    def relation_rows(self, rows: Tensor) -> Sequence[Rows]:
        return self.model.relation_rows(rows)

    def penalty(self, hrt: Tensor) -> Tensor:
        _refuse_override(self.model, "penalty")
        return self.model.penalty_of(self._lookup, hrt)

    def post_parameter_update(self) -> None:
        self.model.post_parameter_update()

    def train(self, mode: bool = True) -> "Encoded":
        if mode != self.training:
            raise RuntimeError(
                f"these entities were encoded in {'training' if self.training else 'eval'} mode; "
                "switch the model itself, and use that or call its encoded() again"
            )
        return super().train(mode)


def overrides(model: Model, base: type, method: str) -> bool:
    return method in model.__dict__ or getattr(type(model), method) is not getattr(base, method)


def _refuse_override(model: EncoderModel, method: str) -> None:
    if overrides(model, EncoderModel, method):
        raise TypeError(
            f"{type(model).__name__} overrides {method}, which encoded() would not call: use the model's"
        )


def beside(name: str, data: Tensor, table: Tensor) -> torch.device:
    """The device for a model's constants. They stay where they are while the table has no values."""
    if data.is_meta:
        raise ValueError(f"{name} must have values, got a tensor on the meta device")
    return data.device if table.is_meta else table.device
