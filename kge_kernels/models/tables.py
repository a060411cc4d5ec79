"""What a model says about each of its tables, and the lookup that gives them sparse gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..init import embedding_xavier_uniform_
from ..nn import layers
from .constraints import Constraint


@dataclass(frozen=True)
class Table:
    """One tensor for each entity or relation. It is stored as a real, flat row of an ``nn.Embedding``."""

    #: The shape of one tensor; complex models count complex numbers.
    shape: int | tuple[int, ...]
    initializer: Callable[[nn.Embedding], object] = embedding_xavier_uniform_
    constraint: Constraint | None = None
    #: Whether ``entity_dropout`` or ``relation_dropout`` acts on it.
    dropout: bool = True

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.shape if isinstance(self.shape, tuple) else (self.shape,)


def xavier(gain: float) -> Callable[[nn.Embedding], object]:
    return partial(embedding_xavier_uniform_, gain=gain)


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"{name} must be an integer, got {size!r}")
    layers.check_sizes(**sizes)


def compact(tables: Sequence[Tensor], ids: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Tables of just the distinct rows that ``ids`` name, with sparse gradients, and ids into those."""
    distinct, inverse = torch.unique(torch.cat([some.flatten() for some in ids]), return_inverse=True)
    parts = inverse.split([some.numel() for some in ids])
    return (
        [functional.embedding(distinct, table, sparse=True) for table in tables],
        [part.view(some.shape) for part, some in zip(parts, ids, strict=True)],
    )
