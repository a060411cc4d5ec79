"""Work in bounded pieces, for formulas whose intermediate arrays would be too large to keep."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ..definitions import recording
from ..definitions.internals import leaves, map_tensors, version
from .library import as_now, traits
from .tracing import is_undecided

#: How many elements the largest intermediate array of a chunk may hold, before a back end's ``chunk_scale``.
CHUNK_ELEMENTS = 1 << 22
#: A graph for all batch sizes has as many pieces as this batch would. They grow and shrink with the batch.
PLANNED_BATCH = 1024
#: Each piece adds to the time that such a graph takes to compile.
MOST_PLANNED = 64

#: Some rows of a batch: a range of them, or their positions.
Piece = slice | Tensor
T = TypeVar("T")


def elements(like: Tensor) -> int:
    return CHUNK_ELEMENTS * traits(like).chunk_scale


def slices(count: int, elements_each: int, like: Tensor) -> list[slice]:
    """Cut ``range(count)`` into chunks. There is always one, so that empty results keep their shape."""
    size = max(1, elements(like) // max(1, elements_each))
    if count <= size:
        return [slice(0, count)]
    full = (count - 1) // size
    return [*[slice(i * size, (i + 1) * size) for i in range(full)], slice(full * size, count)]


def _planned(elements_each: int, like: Tensor) -> int:
    """The number of pieces for a batch of unknown size."""
    needed = (PLANNED_BATCH * elements_each - 1) // elements(like) + 1
    # Counting makes it a constant where the widths are symbolic too.
    return MOST_PLANNED if needed >= MOST_PLANNED else max(1, len(range(needed)))


def cut(count: int, elements_each: int, like: Tensor, rows_each: int = 1) -> Sequence[Piece]:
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


def columns(count: int, rows: int, elements_each: int, like: Tensor) -> list[slice]:
    """Cut the ``count`` scores in each row of a piece, if each takes so many elements to compute."""
    if not is_undecided(rows):
        return slices(count, rows * elements_each, like)
    number = _planned(count * elements_each // _planned(count, like), like)
    if count < number:
        number = max(1, count)
    return [slice(i * count // number, (i + 1) * count // number) for i in range(number)]


def split(x: Tensor, pieces: Sequence[Any], rows_each: int = 1) -> Sequence[Tensor]:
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
    if torch.compiler.is_compiling():
        return [checkpoint(function, piece, use_reentrant=False) for piece in pieces]
    recording.refuse()
    return [checkpoint(function, piece, use_reentrant=False, context_fn=_passes) for piece in pieces]


class _Reading(TorchFunctionMode):
    """Notes the tensors that a function takes from outside, each with its values and version."""

    def __init__(self) -> None:
        self.made: set[int] = set()
        self.inputs: dict[int, tuple[Tensor, Tensor, int]] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in leaves((args, kwargs)):
            if isinstance(x, Tensor) and id(x) not in self.made and not x.is_inference():
                self.inputs.setdefault(id(x), (x, as_now(x).requires_grad_(x.requires_grad), version(x)))
        results = function(*args, **(kwargs or {}))
        self.made.update(map(id, leaves(results)))
        return results

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        # What the function itself changes, such as a count of its calls, is no input.
        self.inputs = {key: entry for key, entry in self.inputs.items() if version(entry[0]) == entry[2]}


class _Rereading(TorchFunctionMode):
    """Gives backward's call the values that the first call read, or raises if they are overwritten."""

    def __init__(self, first: _Reading) -> None:
        self.first = first

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(self._as_read, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _as_read(self, x: Tensor) -> Tensor:
        _, values, first = self.first.inputs.get(id(x), (x, x, None))
        if first is not None and version(values) != first:
            raise RuntimeError(
                f"a tensor of shape {tuple(values.shape)} that is needed for gradient computation has been "
                "modified by an inplace operation"
            )
        return values


def _passes() -> tuple[_Reading, _Rereading]:
    first = _Reading()
    return first, _Rereading(first)


def join(parts: list[Tensor], dim: int = 0) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def rejoin(parts: list[Tensor], count: int) -> Tensor:
    """The ``count`` rows of results, from those of each piece that ``cut`` made."""
    rows = join(parts)
    if len(parts) == 1 or not is_undecided(count):
        return rows
    # A slice would make the compiler compare the two sizes.
    return rows.index_select(0, torch.arange(count, device=rows.device))
