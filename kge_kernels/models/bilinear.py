"""Models whose score is linear in the head and in the tail."""

from typing import Unpack

from .. import nn
from ..nn.dropout import with_fused_dropout
from .constraints import clamp_norm_, unit_norm_
from .embedding import DefaultPenalty, EntityRelationEmbeddingModel, Options
from .tables import Table, check_sizes, xavier


class DistMult(EntityRelationEmbeddingModel):
    """``sum(h * r * t)`` with entities of unit length (Yang et al., 2015)."""

    default_penalty = DefaultPenalty("lp", 0.1, {"normalize": True, "on": ["relation_embeddings"]})

    def __init__(
        self, num_entities: int, num_relations: int, embedding_dim: int = 50, **options: Unpack[Options]
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction, entities = nn.DistMultInteraction(), Table(embedding_dim, constraint=unit_norm_)
        super().__init__(num_entities, num_relations, interaction, entities, embedding_dim, **options)


class ComplEx(EntityRelationEmbeddingModel):
    """``Re(sum(h * r * conj(t)))`` on complex vectors (Trouillon et al., 2016)."""

    default_penalty = DefaultPenalty("lp", 0.01, {"normalize": True})

    def __init__(
        self, num_entities: int, num_relations: int, embedding_dim: int = 200, **options: Unpack[Options]
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction = nn.ComplExInteraction()
        super().__init__(num_entities, num_relations, interaction, embedding_dim, embedding_dim, **options)


class RESCAL(EntityRelationEmbeddingModel):
    """``h^T R t`` (Nickel et al., 2011)."""

    default_penalty = DefaultPenalty("lp", 0.1, {"normalize": True})

    def __init__(
        self, num_entities: int, num_relations: int, embedding_dim: int = 50, **options: Unpack[Options]
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction, matrices = nn.RESCALInteraction(), Table((embedding_dim, embedding_dim))
        super().__init__(num_entities, num_relations, interaction, embedding_dim, matrices, **options)


class HolE(EntityRelationEmbeddingModel):
    """``r . correlation(h, t)`` with entities in the unit ball (Nickel et al., 2016)."""

    def __init__(
        self, num_entities: int, num_relations: int, embedding_dim: int = 200, **options: Unpack[Options]
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction = nn.HolEInteraction()
        entities, relations = Table(embedding_dim, xavier(0.1), clamp_norm_), Table(embedding_dim, xavier(4))
        super().__init__(num_entities, num_relations, interaction, entities, relations, **options)


class SimplE(EntityRelationEmbeddingModel):
    """PyKEEN's reading of Kazemi and Poole (2018): the mean of DistMult on two sets of tables."""

    default_penalty = DefaultPenalty("powersum", 0.03, {"normalize": True})

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 200,
        *,
        clamp_score: float | tuple[float | None, float | None] | None = None,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction: nn.Interaction = nn.SimplEInteraction()
        if clamp_score is not None:
            interaction = nn.ClampedInteraction(interaction, clamp_score=clamp_score)
        vectors = Table(embedding_dim)
        entities = {"entity_embeddings": vectors, "entity_backward_embeddings": vectors}
        relations = {"relation_embeddings": vectors, "relation_backward_embeddings": vectors}
        super().__init__(num_entities, num_relations, interaction, entities, relations, **options)


class TuckER(EntityRelationEmbeddingModel):
    """A core tensor contracted with h, r and t (Balazevic et al., 2019)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 200,
        *,
        relation_dim: int | None = None,
        dropout_0: float = 0.3,
        dropout_1: float = 0.4,
        dropout_2: float = 0.5,
        apply_batch_normalization: bool = True,
        **options: Unpack[Options],
    ) -> None:
        relation_dim = embedding_dim if relation_dim is None else relation_dim
        check_sizes(embedding_dim=embedding_dim, relation_dim=relation_dim)
        interaction = nn.TuckERInteraction(
            embedding_dim, relation_dim, dropout_0, dropout_1, dropout_2, apply_batch_normalization
        )
        entities = Table(embedding_dim, xavier(0.1))
        super().__init__(
            num_entities, num_relations, with_fused_dropout(interaction), entities, relation_dim, **options
        )
