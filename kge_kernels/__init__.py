"""Fused kernels to train, rank and serve knowledge-graph embeddings in PyTorch."""

from . import distributed, init, losses, models, nn, ops, optim, pykeen
from .entity_types import EntityTypes
from .evaluation.prediction import TopK, TopTriples, topk, topk_triples
from .evaluation.ranking import Evaluation, Metrics, Ranks, evaluate, rank
from .known import KnownTriples

__all__ = [
    "EntityTypes",
    "Evaluation",
    "KnownTriples",
    "Metrics",
    "Ranks",
    "TopK",
    "TopTriples",
    "distributed",
    "evaluate",
    "init",
    "losses",
    "models",
    "nn",
    "ops",
    "optim",
    "pykeen",
    "rank",
    "topk",
    "topk_triples",
]
