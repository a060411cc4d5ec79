"""Models whose score is linear in the head and in the tail."""

import warnings
from collections.abc import Mapping
from typing import Any, Unpack

from .. import nn
from ..nn.dropout import with_fused_dropout
from ..nn.simple import DirectedSimplEInteraction
from .constraints import clamp_norm_, unit_norm_
from .embedding import DefaultPenalty, EntityRelationEmbeddingModel, Options
from .tables import Table, check_sizes, xavier

#: The second entity table of the symmetric SimplE, and of the directed one.
_BACKWARD, _TAIL = "entity_backward_embeddings", "entity_tail_embeddings"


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
    """``(sum(h * r * t') + sum(h' * r' * t)) / 2``, with two vectors for each (Kazemi and Poole, 2018).

    ``symmetric`` gives PyKEEN 1.11.1's score, in which h meets t and h' meets t'. A state_dict of that score
    brings it along: its second table is ``entity_backward_embeddings``, not ``entity_tail_embeddings``.
    """

    default_penalty = DefaultPenalty("powersum", 0.03, {"normalize": True})

    def __init__(
        self,
        num_entities: int,
        num_relations: int,
        embedding_dim: int = 200,
        *,
        clamp_score: float | tuple[float | None, float | None] | None = None,
        symmetric: bool = False,
        **options: Unpack[Options],
    ) -> None:
        check_sizes(embedding_dim=embedding_dim)
        symmetric = symmetric or _BACKWARD in ((options.get("regularizer_kwargs") or {}).get("on") or ())
        interaction = _simple(symmetric, clamp_score)
        vectors = Table(embedding_dim)
        entities = {"entity_embeddings": vectors, _BACKWARD if symmetric else _TAIL: vectors}
        relations = {"relation_embeddings": vectors, "relation_backward_embeddings": vectors}
        super().__init__(num_entities, num_relations, interaction, entities, relations, **options)

    @property
    def symmetric(self) -> bool:
        return _BACKWARD in self.tables

    @property
    def config(self) -> dict[str, Any]:
        config = super().config
        return config | {"symmetric": self.symmetric} if "symmetric" in config else config

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}{_BACKWARD}.weight" in state_dict and not self.symmetric:
            warnings.warn(
                "these weights are of the symmetric SimplE, which this model now becomes; "
                "pass symmetric=True to say so, or train anew for the paper's score",
                stacklevel=3,
            )
            clamp_score = getattr(self.interaction, "clamp_score", None)
            self.interaction = _simple(True, clamp_score).train(self.training)
            self.entity_table_names = ("entity_embeddings", _BACKWARD)
            self._modules, self.tables = _renamed(self._modules), _renamed(self.tables)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _renamed(named: dict[str, Any]) -> dict[str, Any]:
    return {_BACKWARD if name == _TAIL else name: value for name, value in named.items()}


def _simple(symmetric: bool, clamp_score: Any) -> nn.Interaction:
    interaction = nn.SimplEInteraction() if symmetric else DirectedSimplEInteraction()
    return interaction if clamp_score is None else nn.ClampedInteraction(interaction, clamp_score=clamp_score)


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
