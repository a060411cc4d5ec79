"""Models that score by a neural network."""

from collections.abc import Mapping
from typing import Any, Unpack

from .. import nn
from ..nn.dropout import with_fused_dropout
from ..query.activations import Activation
from .embedding import DefaultPenalty, EntityEmbeddingModel, EntityRelationEmbeddingModel, Options
from .tables import Table, check_sizes, xavier

_zeros = xavier(0)


class NTN(EntityEmbeddingModel):
    """Neural tensor network ``u . act(h W t + Vh h + Vt t + b)`` (Socher et al., 2013)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 100,
        *,
        num_slices: int = 4,
        non_linearity: Activation = None,
        non_linearity_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim, num_slices=num_slices)
        d, k = embedding_dim, num_slices
        interaction = nn.NTNInteraction(non_linearity, non_linearity_kwargs)
        relations = {
            "relation_tensors": Table((k, d, d)),
            "relation_head_weights": Table((k, d)),
            "relation_tail_weights": Table((k, d)),
            "relation_biases": Table(k, _zeros, dropout=False),
            "relation_output_weights": Table(k, dropout=False),
        }
        super().__init__(num_entities, num_relations, interaction, d, relations, **options)


class ProjE(EntityRelationEmbeddingModel):
    """``outer(t . inner(de * h + dr * r + bc) + bp)`` (Shi and Weninger, 2017)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 50,
        *,
        inner_non_linearity: Activation = None,
        inner_non_linearity_kwargs: Mapping[str, Any] | None = None,
        outer_non_linearity: Activation = None,
        outer_non_linearity_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction = nn.ProjEInteraction(
            embedding_dim,
            inner_non_linearity,
            inner_non_linearity_kwargs,
            outer_non_linearity,
            outer_non_linearity_kwargs,
        )
        vectors = Table(embedding_dim, xavier(0.1))
        super().__init__(num_entities, num_relations, interaction, vectors, vectors, **options)


class ERMLP(EntityRelationEmbeddingModel):
    """One hidden layer on the concatenation of h, r and t (Dong et al., 2014)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 64,
        *,
        hidden_dim: int | None = None,
        activation: Activation = "relu",
        activation_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction = nn.ERMLPInteraction(embedding_dim, hidden_dim, activation, activation_kwargs)
        super().__init__(num_entities, num_relations, interaction, embedding_dim, embedding_dim, **options)


class ERMLPE(EntityRelationEmbeddingModel):
    """``t . mlp(h, r)`` with two layers, dropout and batch normalisation (Sharifzadeh et al., 2019)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 256,
        *,
        hidden_dim: int | None = None,
        input_dropout: float = 0.2,
        hidden_dropout: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction = with_fused_dropout(
            nn.ERMLPEInteraction(embedding_dim, input_dropout, hidden_dim, hidden_dropout)
        )
        super().__init__(num_entities, num_relations, interaction, embedding_dim, embedding_dim, **options)


class ConvKB(EntityRelationEmbeddingModel):
    """A linear layer on ``1 x 3`` convolutions of the columns h, r and t (Nguyen et al., 2018)."""

    default_penalty = DefaultPenalty(
        "lp", 0.0005, {"normalize": True, "on": ["interaction.linear.weight", "interaction.linear.bias"]}
    )

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 200,
        *,
        num_filters: int = 400,
        hidden_dropout_rate: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim, num_filters=num_filters)
        interaction = with_fused_dropout(
            nn.ConvKBInteraction(hidden_dropout_rate, embedding_dim, num_filters)
        )
        super().__init__(num_entities, num_relations, interaction, embedding_dim, embedding_dim, **options)


class ConvE(EntityRelationEmbeddingModel):
    """``t . net(h, r) + bias_t``, where the net convolves h and r as one image (Dettmers et al., 2018)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int | None = 200,
        *,
        input_channels: int | None = None,
        output_channels: int = 32,
        embedding_height: int | None = None,
        embedding_width: int | None = None,
        kernel_height: int = 3,
        kernel_width: int = 3,
        input_dropout: float = 0.2,
        output_dropout: float = 0.3,
        feature_map_dropout: float = 0.2,
        apply_batch_normalization: bool = True,
        **options: Unpack[Options],
    ) -> None:
        interaction = nn.ConvEInteraction(
            input_channels=input_channels,
            output_channels=output_channels,
            embedding_height=embedding_height,
            embedding_width=embedding_width,
            kernel_width=kernel_width,
            kernel_height=kernel_height,
            input_dropout=input_dropout,
            feature_map_dropout=feature_map_dropout,
            output_dropout=output_dropout,
            embedding_dim=embedding_dim,
            apply_batch_normalization=apply_batch_normalization,
        )
        d = interaction.shape_info.embedding_dim
        entities = {
            "entity_embeddings": Table(d, xavier(0.1)),
            "entity_biases": Table(1, _zeros, dropout=False),
        }
        super().__init__(num_entities, num_relations, with_fused_dropout(interaction), entities, d, **options)
