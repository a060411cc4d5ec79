"""Work in bounded pieces, for formulas whose intermediate arrays would be too large to keep."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from .library import traits
from .tracing import is_undecided

#: How many elements the largest intermediate array of a chunk may hold, before a back end's ``chunk_scale``.
CHUNK_ELEMENTS = 1 << 22
#: A graph for all batch sizes has as many pieces as this batch would. They grow and shrink with the batch.
PLANNED_BATCH = 1024
#: Each piece adds to the time that such a graph takes to compile.
MOST_PLANNED = 64

#: Some rows of a batch: a range of them, or their positions.
Piece = slice | torch.Tensor
T = TypeVar("T")


def elements(like: torch.Tensor) -> int:
    return CHUNK_ELEMENTS * traits(like).chunk_scale


def slices(count: int, elements_each: int, like: torch.Tensor) -> list[slice]:
    """Cut ``range(count)`` into chunks. There is always one, so that empty results keep their shape."""
    size = max(1, elements(like) // max(1, elements_each))
    if count <= size:
        return [slice(0, count)]
    full = (count - 1) // size
    return [*[slice(i * size, (i + 1) * size) for i in range(full)], slice(full * size, count)]


def _planned(elements_each: int, like: torch.Tensor) -> int:
    """The number of pieces for a batch of unknown size."""
    needed = (PLANNED_BATCH * elements_each - 1) // elements(like) + 1
    # Counting makes it a constant where the widths are symbolic too.
    return MOST_PLANNED if needed >= MOST_PLANNED else max(1, len(range(needed)))


def cut(count: int, elements_each: int, like: torch.Tensor, rows_each: int = 1) -> Sequence[Piece]:
    """Cut a batch of ``count`` rows, ``rows_each`` for each query, so that its size does not shape a graph.

    The last pieces may repeat the last row; ``rejoin`` drops the results of the repeats.
    """
    if not is_undecided(count):
        return slices(count, elements_each, like)
    number = _planned(rows_each * elements_each, like)
    if number == 1:
        return [slice(0, count)]
    # The compiler would set pieces of fewer than two rows apart.
    length = count // number + 2
    positions = torch.arange(number * length, device=like.device).clamp(max=count - 1)
    return positions.view(number, length).unbind()


def columns(count: int, rows: int, elements_each: int, like: torch.Tensor) -> list[slice]:
    """Cut the ``count`` scores in each row of a piece, if each takes so many elements to compute."""
    if not is_undecided(rows):
        return slices(count, rows * elements_each, like)
    number = _planned(count * elements_each // _planned(count, like), like)
    if count < number:
        number = max(1, count)
    return [slice(i * count // number, (i + 1) * count // number) for i in range(number)]


def split(x: torch.Tensor, pieces: Sequence[Any], rows_each: int = 1) -> Sequence[torch.Tensor]:
    """The chunks of ``x``. Slices would each get a gradient of the size of the whole."""
    if len(pieces) == 1:
        return [x]
    if isinstance(pieces[0], slice):
        return x.split([(piece.stop - piece.start) * rows_each for piece in pieces])
    rows = torch.stack(list(pieces)).unsqueeze(2) * rows_each + torch.arange(rows_each, device=x.device)
    return x[rows.flatten(1)].unbind()


def recomputed(function: Callable[..., T], pieces: Sequence[Any]) -> list[T]:
    """Call ``function`` on each piece; backward repeats the calls and so keeps none of their arrays."""
    if len(pieces) == 1 or not torch.is_grad_enabled():
        return [function(piece) for piece in pieces]
    if torch.compiler.is_dynamo_compiling():
        # Checkpoints cannot share a float that is first read in one of them. The compiler drops this call.
        function(pieces[0])
    return [checkpoint(function, piece, use_reentrant=False) for piece in pieces]


def join(parts: list[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def rejoin(parts: list[torch.Tensor], count: int) -> torch.Tensor:
    """The ``count`` rows of results, from those of each piece that ``cut`` made."""
    rows = join(parts)
    if len(parts) == 1 or not is_undecided(count):
        return rows
    # A slice would make the compiler compare the two sizes.
    return rows.index_select(0, torch.arange(count, device=rows.device))
