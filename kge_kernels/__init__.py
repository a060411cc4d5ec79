"""Fused kernels to train, rank and serve knowledge-graph embeddings in PyTorch."""

from . import distributed, init, losses, models, nn, ops, pykeen
from .known import KnownTriples
from .prediction import TopK, TopTriples, topk, topk_triples
from .ranking import Evaluation, Metrics, Ranks, evaluate, rank

__all__ = [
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
    "pykeen",
    "rank",
    "topk",
    "topk_triples",
]
