"""Work in bounded pieces, for formulas whose intermediate arrays would be too large to keep."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

#: How many elements the largest intermediate array of a chunk may hold.
CHUNK_ELEMENTS = 1 << 22
#: A GPU takes so many at once, to outlast their launches.
GPU_CHUNKS = 8

T = TypeVar("T")


def elements(like: torch.Tensor | None) -> int:
    return CHUNK_ELEMENTS if like is None or like.is_cpu else GPU_CHUNKS * CHUNK_ELEMENTS


def slices(count: int, elements_each: int, like: torch.Tensor | None = None) -> list[slice]:
    """Cut ``range(count)`` into chunks. There is always one, so that empty results keep their shape."""
    size = max(1, elements(like) // max(1, elements_each))
    if count <= size:
        return [slice(0, count)]
    # Compiled code then depends on the number of chunks, not on the count.
    full = (count - 1) // size
    return [*[slice(i * size, (i + 1) * size) for i in range(full)], slice(full * size, count)]


def split(x: torch.Tensor, pieces: list[slice], rows_each: int = 1) -> Sequence[torch.Tensor]:
    """The chunks of ``x``. Slices would each get a gradient of the size of the whole."""
    return [x] if len(pieces) == 1 else x.split([(piece.stop - piece.start) * rows_each for piece in pieces])


def recomputed(function: Callable[..., T], pieces: list[Any]) -> list[T]:
    """Call ``function`` on each piece; backward repeats the calls and so keeps none of their arrays."""
    if len(pieces) == 1 or not torch.is_grad_enabled():
        return [function(piece) for piece in pieces]
    return [checkpoint(function, piece, use_reentrant=False) for piece in pieces]


def join(parts: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
