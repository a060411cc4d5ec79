"""What a model says about each of its tables, and the lookup of just the rows that a batch uses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..init import embedding_xavier_uniform_
from ..nn import Rows
from ..ops.tracing import is_readable
from ..query import layers
from .constraints import Constraint

HUGE_TABLE = 1 << 23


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


def source_of(name: str, layer: Any, rows: int) -> Tensor | nn.Module:
    """A table's weight; or the layer itself, if it has hooks, options or a ``forward`` of its own."""
    plain = layers.letter(layer) == "e"
    if not plain and getattr(layer, "scale_grad_by_freq", False):
        raise ValueError(f"{name} must not have scale_grad_by_freq, which the kernels do not apply")
    source = layer.weight if plain else layer
    held = source.shape[0] if plain else getattr(layer, "num_embeddings", rows)
    if held != rows:
        raise ValueError(f"{name} must have the model's {rows} rows, got {held}")
    return source


def any_weight(layer: Any) -> Tensor:
    """For the layer's dtype and device."""
    return layer.weight if hasattr(layer, "weight") else next(layer.parameters())


def all_rows(source: Tensor | nn.Module, rows: int) -> Tensor:
    return (
        source if isinstance(source, Tensor) else source(torch.arange(rows, device=any_weight(source).device))
    )


def dwarfs(table: Tensor, ids: Sequence[Tensor]) -> bool:
    """Whether the table's gradient would take longer than the work on its rows.

    Each op that reads the table makes one of its own, and a 16-bit table's is made in float32 first.
    """
    if not (is_readable(table) and table.requires_grad and table.numel() >= HUGE_TABLE):
        return False
    return 32 * sum([x.numel() for x in ids]) <= len(table)


def compact(
    tables: Sequence[Tensor | nn.Module], ids: Sequence[Tensor], sparse: bool, rows: int, may_repeat: bool
) -> tuple[list[Tensor], Sequence[Tensor | None]]:
    """Tables of just the rows that ``ids`` name, and ids into those. It never waits for a GPU."""
    flat = ids[0].flatten() if len(ids) == 1 else torch.cat([some.flatten() for some in ids])
    # Where few ids repeat, finding them would take longer than it saves. The optimiser adds them up anyway.
    if sparse and may_repeat and len(flat) <= rows and all([isinstance(x, Tensor) for x in tables]):
        # The gradient keeps these, and the caller may write to its own before the step.
        wanted, places = flat.to(torch.int64, copy=True), torch.arange(len(flat), device=flat.device)
        if len(ids) == 1 == ids[0].ndim:
            return [_gather(table, wanted, sparse) for table in tables], [None]
    else:
        wanted, places = _distinct(flat, rows)
    parts = places.split([some.numel() for some in ids])
    return (
        [_gather(table, wanted, sparse) for table in tables],
        [part.view(some.shape) for part, some in zip(parts, ids, strict=True)],
    )


def _distinct(ids: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """``torch.unique`` with its inverse. Where their number would take a wait, repeats fill up the result."""
    if is_readable(ids):
        return torch.unique(ids, return_inverse=True)
    ordered, order = ids.sort()
    places = (ordered.diff(prepend=ordered[:1]) != 0).cumsum(0)
    return ordered[:rows].scatter(0, places, ordered), places.scatter(0, order, places)


def _gather(table: Tensor | nn.Module, ids: Tensor, sparse: bool) -> Tensor:
    if not isinstance(table, Tensor):
        return table(ids)
    # Our kernel fills a dense gradient faster, but only in 32 bits or more.
    if sparse or table.itemsize < 4:
        return functional.embedding(ids, table, sparse=sparse and table.is_leaf)
    return Rows(table, ids).gather()
