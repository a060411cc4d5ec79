"""Initialisers. Each fills an ``nn.Embedding`` and returns it.

Unlike ``torch.nn.init``'s Xavier rules, these don't shrink as a table gains rows.
"""

import math

import torch
from torch import nn

__all__ = [
    "embedding_normal_",
    "embedding_phases_",
    "embedding_uniform_",
    "embedding_xavier_normal_",
    "embedding_xavier_uniform_",
]


def embedding_normal_(embedding: nn.Embedding, std: float = 1.0) -> nn.Embedding:
    nn.init.normal_(embedding.weight, std=std)
    return embedding


def embedding_uniform_(embedding: nn.Embedding, low: float = 0.0, high: float = 1.0) -> nn.Embedding:
    nn.init.uniform_(embedding.weight, low, high)
    return embedding


def embedding_xavier_normal_(embedding: nn.Embedding, gain: float = 1.0) -> nn.Embedding:
    """Normal with standard deviation ``gain * sqrt(2 / embedding_dim)``."""
    return embedding_normal_(embedding, gain * math.sqrt(2 / embedding.embedding_dim))


def embedding_xavier_uniform_(embedding: nn.Embedding, gain: float = 1.0) -> nn.Embedding:
    """Uniform with bound ``gain * sqrt(6 / embedding_dim)``."""
    bound = gain * math.sqrt(6 / embedding.embedding_dim)
    return embedding_uniform_(embedding, -bound, bound)


@torch.no_grad()
def embedding_phases_(embedding: nn.Embedding) -> nn.Embedding:
    """Interleaved complex numbers, uniform on the unit circle."""
    if embedding.embedding_dim % 2:
        raise ValueError(f"embedding must have an even width, got {embedding.embedding_dim}")
    real, imaginary = embedding.weight[:, 0::2], embedding.weight[:, 1::2]
    phases = 2 * math.pi * torch.rand_like(real)
    real.copy_(phases.cos())
    imaginary.copy_(phases.sin())
    return embedding
