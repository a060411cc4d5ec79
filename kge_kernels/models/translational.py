"""Models that score by a distance."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Unpack

from torch import Tensor
from torch.nn import Module

from .. import nn
from ..init import embedding_phases_, embedding_uniform_
from ..nn.pairre import NormalizedPairREInteraction
from ..nn.rotate import UnitRotatEInteraction
from .constraints import clamp_, clamp_norm_, unit_modulus_, unit_norm_
from .embedding import DefaultPenalty, EntityEmbeddingModel, EntityRelationEmbeddingModel, Options
from .tables import Table, check_sizes, xavier


class TransE(EntityRelationEmbeddingModel):
    """``-norm_p(h + r - t)`` with entities of unit length (Bordes et al., 2013)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 50,
        *,
        scoring_fct_norm: float = 1,
        power_norm: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction = nn.TransEInteraction(scoring_fct_norm, power_norm)
        entities = Table(embedding_dim, constraint=unit_norm_)
        super().__init__(num_entities, num_relations, interaction, entities, embedding_dim, **options)


class UM(EntityEmbeddingModel):
    """The unstructured model ``-norm_p(h - t)``, which ignores the relation (Bordes et al., 2014)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 50,
        *,
        scoring_fct_norm: float = 1,
        power_norm: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction = nn.UMInteraction(scoring_fct_norm, power_norm)
        entities = Table(embedding_dim, xavier(4))
        super().__init__(num_entities, num_relations, interaction, entities, **options)


class SE(EntityEmbeddingModel):
    """Structured embedding ``-norm_p(Mh h - Mt t)`` with entities of unit length (Bordes et al., 2011)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 50,
        *,
        scoring_fct_norm: float = 1,
        power_norm: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction = nn.SEInteraction(scoring_fct_norm, power_norm)
        entities = Table(embedding_dim, constraint=unit_norm_)
        matrices = Table((embedding_dim, embedding_dim), xavier(math.sqrt(embedding_dim / 8)))
        relations = {"relation_head_projections": matrices, "relation_tail_projections": matrices}
        super().__init__(num_entities, num_relations, interaction, entities, relations, **options)


class TransH(EntityRelationEmbeddingModel):
    """TransE in the hyperplane of each relation, whose normal has unit length (Wang et al., 2014)."""

    default_penalty = DefaultPenalty("orthogonality", 0.05)

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 50,
        *,
        scoring_fct_norm: float = 2,
        power_norm: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction = nn.TransHInteraction(scoring_fct_norm, power_norm)
        relations = {
            "relation_normals": Table(embedding_dim, constraint=unit_norm_, dropout=False),
            "relation_embeddings": Table(embedding_dim),
        }
        super().__init__(num_entities, num_relations, interaction, embedding_dim, relations, **options)


class TransR(EntityRelationEmbeddingModel):
    """TransE after each relation's matrix projects the entities (Lin et al., 2015)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 50,
        *,
        relation_dim: int = 30,
        max_projection_norm: float = 1.0,
        scoring_fct_norm: float = 1,
        power_norm: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim, relation_dim=relation_dim)
        interaction = nn.TransRInteraction(scoring_fct_norm, power_norm, max_projection_norm)
        in_ball = partial(clamp_norm_, p=scoring_fct_norm, limit=max_projection_norm)
        entities = Table(embedding_dim, constraint=in_ball)
        relations = {
            "relation_embeddings": Table(relation_dim, constraint=in_ball),
            "relation_projections": Table((embedding_dim, relation_dim)),
        }
        super().__init__(num_entities, num_relations, interaction, entities, relations, **options)


class TransD(EntityRelationEmbeddingModel):
    """TransE after the projection ``(r_p e_p^T + I) e`` of each entity (Ji et al., 2015)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 50,
        *,
        relation_dim: int | None = None,
        interaction_kwargs: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> None:
        relation_dim = embedding_dim if relation_dim is None else relation_dim
        check_sizes(embedding_dim=embedding_dim, relation_dim=relation_dim)
        interaction = nn.TransDInteraction(**(interaction_kwargs or {}))
        entities = {
            "entity_embeddings": Table(embedding_dim, constraint=clamp_norm_),
            "entity_projections": Table(embedding_dim),
        }
        relations = {
            "relation_embeddings": Table(relation_dim, constraint=clamp_norm_),
            "relation_projections": Table(relation_dim),
        }
        super().__init__(num_entities, num_relations, interaction, entities, relations, **options)


class RotatE(EntityRelationEmbeddingModel):
    """``-norm_p(h * r - t)`` on complex vectors, where only r's angles count (Sun et al., 2019)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 200,
        *,
        p: float = 2,
        power_norm: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction = UnitRotatEInteraction(p, power_norm)
        relations = Table(embedding_dim, embedding_phases_, unit_modulus_)
        super().__init__(num_entities, num_relations, interaction, embedding_dim, relations, **options)


class PairRE(EntityEmbeddingModel):
    """``-norm_p(h * rh - t * rt)``, with entities normalised as they are read (Chao et al., 2021)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 200,
        *,
        p: float = 1,
        power_norm: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        interaction = NormalizedPairREInteraction(p, power_norm)
        entities = Table(embedding_dim, xavier(0.1))
        scales = Table(embedding_dim, xavier(0.5))
        relations = {"relation_head_scales": scales, "relation_tail_scales": scales}
        super().__init__(num_entities, num_relations, interaction, entities, relations, **options)

    def entity_vectors(self, part: int = 0) -> Tensor:
        vectors = super().entity_vectors(part)
        unit_norm_(vectors)
        return vectors


class KG2E(EntityRelationEmbeddingModel):
    """The KL divergence or expected likelihood of the Gaussians ``h - t`` and ``r`` (He et al., 2015)."""

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 50,
        *,
        dist_similarity: str | type[Module] | Module | None = None,
        dist_similarity_kwargs: Mapping[str, Any] | None = None,
        c_min: float = 0.05,
        c_max: float = 5.0,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        if not 0 < c_min <= c_max < math.inf:
            raise ValueError(f"variances need 0 < c_min <= c_max < inf, got c_min={c_min} and c_max={c_max}")
        interaction = nn.KG2EInteraction(dist_similarity, dist_similarity_kwargs)
        means = Table(embedding_dim, constraint=clamp_norm_)
        variances = Table(
            embedding_dim, embedding_uniform_, partial(clamp_, low=c_min, high=c_max), dropout=False
        )
        entities = {"entity_embeddings": means, "entity_variances": variances}
        relations = {"relation_embeddings": means, "relation_variances": variances}
        super().__init__(num_entities, num_relations, interaction, entities, relations, **options)
