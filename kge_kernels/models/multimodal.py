"""Models that combine each entity's embedding with its numeric literals (Kristiadi et al., 2019)."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import torch
from torch import Tensor
from torch.nn import Linear, Sequential, Tanh

from .. import nn
from ..nn import Rows
from ..nn.dropout import Dropout
from ..ops.checks import widen
from ..ops.tracing import is_undecided
from ..query.distinct import fewer_rows
from ..query.layers import keeping_values, layers_of, run_layers
from .embedding import EntityRelationEmbeddingModel, Options, Tables
from .encoder import EncoderModel, beside, overrides
from .tables import check_sizes


class MultimodalModel(EncoderModel, EntityRelationEmbeddingModel):
    """Entities are ``combine`` of their embeddings and their rows of the fixed ``(N, L)`` ``literals``."""

    literals: Tensor

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        interaction: nn.Interaction,
        entities: Tables,
        relations: Tables,
        literals: Tensor,
        **options: Unpack[Options],
    ) -> None:
        if len(interaction.entity_shape) != 1:
            raise ValueError(f"interaction must take one tensor for each entity, got {interaction}")
        super().__init__(num_entities, num_relations, interaction, entities, relations, **options)
        self.register_buffer("literals", _checked(literals, self.entity_embeddings.weight))

    @abstractmethod
    def combine(self, embeddings: Tensor, literals: Tensor) -> Tensor:
        """The vectors of some entities, each from its own rows. Complex numbers are interleaved."""

    @property
    def config(self) -> dict[str, Any]:
        config = super().config
        if "literals" in config and len(config["literals"]) != len(self.literals):
            config["literals"] = self.literals.clone()
        return config

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda x: keeping_values(fn, x) if x is self.literals else fn(x), recurse)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name, module in self.named_modules():
            if name and name.split(".")[0] not in (*self.tables, "interaction"):
                getattr(module, "reset_parameters", lambda: None)()

    def encode(self) -> Tensor:
        (embeddings,) = self.weights(self.entity_table_names)
        return self.combine(widen(embeddings), widen(self.literals))

    def encode_rows(self, ids: Sequence[Tensor | None]) -> list[Rows]:
        given = [some for some in ids if some is not None]
        sizes = [some.numel() for some in given]
        many = sum(sizes) > self.num_entities
        whole = len(given) < len(ids) or overrides(self, MultimodalModel, "encode")
        if whole or (not is_undecided(many) and many and not self.sparse):
            return super().encode_rows(ids)
        wanted = torch.cat([some.flatten() for some in given])
        places = torch.arange(wanted.shape[0], device=wanted.device)
        if is_undecided(many):
            used, places = fewer_rows(self.literals, wanted)
            wanted = used.row_ids()
        elif many:
            wanted, places = wanted.unique(return_inverse=True)
        ((embeddings,),) = EntityRelationEmbeddingModel.lookup(self, self.entity_table_names, [wanted])
        vectors = self.combine(embeddings.gather(), Rows(self.literals, wanted).gather())
        return [
            Rows(vectors, part.view(some.shape))
            for part, some in zip(places.split(sizes), given, strict=True)
        ]

    def project(self, layers: Sequential, *parts: Tensor) -> Tensor:
        """Apply layers to rows laid side by side, in the dtype that kernels compute in."""
        return run_layers(layers_of(layers), torch.cat(parts, dim=1), self.literals.dtype)


def _checked(literals: Tensor, table: Tensor) -> Tensor:
    if not isinstance(literals, Tensor) or literals.is_complex():
        kind = literals.dtype if isinstance(literals, Tensor) else type(literals).__name__
        raise TypeError(f"literals must be a tensor of real numbers, got {kind}")
    if literals.ndim != 2 or literals.shape[0] != table.shape[0] or literals.shape[1] == 0:
        raise ValueError(f"literals must have shape ({table.shape[0]}, L > 0), got {tuple(literals.shape)}")
    copy = literals.detach().to(beside("literals", literals, table), table.dtype, copy=True)
    for row, column in (~copy.isfinite()).nonzero()[:1].tolist():
        value = literals[row, column].item()
        raise ValueError(f"literals must be finite in {table.dtype}, got {value} at [{row}, {column}]")
    return copy


def _projection(dim: int, literals: Tensor, dropout: float, *activation: torch.nn.Module) -> Sequential:
    if not 0 <= dropout < 1:
        raise ValueError(f"input_dropout must be at least 0 and below 1, got {dropout}")
    return Sequential(Linear(dim + literals.shape[1], dim), Dropout(dropout), *activation)


class DistMultLiteral(MultimodalModel):
    """DistMult on ``dropout(W [e; l] + b)``."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 50,
        *,
        literals: Tensor,
        input_dropout: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        dim, interaction = embedding_dim, nn.DistMultInteraction()
        super().__init__(num_entities, num_relations, interaction, dim, dim, literals, **options)
        self.projection = _projection(dim, literals, input_dropout)

    def combine(self, embeddings: Tensor, literals: Tensor) -> Tensor:
        return self.project(self.projection, embeddings, literals)


class ComplExLiteral(MultimodalModel):
    """ComplEx on ``tanh(dropout(W [e; l] + b))``, with one W and b for real parts and one for imaginary."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 50,
        *,
        literals: Tensor,
        input_dropout: float = 0.2,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        dim, interaction = embedding_dim, nn.ComplExInteraction()
        super().__init__(num_entities, num_relations, interaction, dim, dim, literals, **options)
        self.real_projection = _projection(dim, literals, input_dropout, Tanh())
        self.imaginary_projection = _projection(dim, literals, input_dropout, Tanh())

    def combine(self, embeddings: Tensor, literals: Tensor) -> Tensor:
        real = self.project(self.real_projection, embeddings[:, 0::2], literals)
        imaginary = self.project(self.imaginary_projection, embeddings[:, 1::2], literals)
        return torch.stack([real, imaginary], dim=2).flatten(1)
