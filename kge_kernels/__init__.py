"""Fused kernels to train, rank and serve knowledge-graph embeddings in PyTorch."""

from . import models, nn, ops

__all__ = ["models", "nn", "ops"]
