"""Finding repeated rows, so that costly work on them is done once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.grouped import unique_rows
from ..ops.tracing import is_readable, is_undecided
from .rows import Rows

#: Among so few rows, finding the repeats takes longer than it saves.
FEW_ROWS = 64


def distinct(rows: Rows) -> tuple[Rows, Tensor | None]:
    """Return rows with few repeats and the ids that pick ``rows`` from them, or None if they are ``rows``.

    Small batches, traced code and GPUs choose by shape alone, between the selected rows and the whole table.
    """
    table, ids = rows.table, rows.ids
    if ids is None:
        return rows, None
    count, height = ids.numel(), table.shape[0]
    # With many ids for each row, few rows are left out.
    if is_readable(ids) and height > FEW_ROWS and FEW_ROWS < count < 8 * height:
        used, places = _unique(ids, height)
        return Rows(table, used), places
    if is_undecided(count > height):
        return fewer_rows(table, ids)
    return (Rows(table), ids) if count > height else (rows, None)


def _unique(ids: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Counting beats sorting, unless the table dwarfs the batch. A bad id is left for a kernel to name."""
    low, high = map(int, ids.aminmax())
    if low < 0 or high >= min(limit, 16 * ids.numel()):
        return ids.unique(return_inverse=True)
    present = ids.flatten().bincount() > 0
    return present.nonzero().squeeze(1), (present.cumsum(0) - 1).index_select(0, ids.flatten()).view(
        ids.shape
    )


def fewer_rows(table: Tensor, ids: Tensor) -> tuple[Rows, Tensor]:
    """The selected rows or the whole table, whichever are fewer, chosen by arithmetic on ids."""
    places = torch.arange(ids.numel(), device=ids.device)
    first = torch.arange(torch.sym_min(ids.numel(), table.shape[0]), device=ids.device)
    whole = places.new_full((), ids.numel()) > table.shape[0]
    used = torch.where(whole, first, ids.flatten()[first])
    return Rows(table, used), torch.where(whole, ids, places.view(ids.shape))


def distinct_parts(parts: Sequence[Rows]) -> tuple[Sequence[Rows], Tensor | None]:
    """``distinct`` for the tensors of an interaction that ``joins_relation``. They have equal ids, if any."""
    rows = parts[0].table.shape[0]
    if any([part.ids is None or part.table.shape[0] != rows for part in parts]):
        return parts, None
    used, ids = distinct(parts[0])
    return [Rows(part.table, used.ids) for part in parts], ids


def merge_copies(rows: Rows) -> Rows:
    """Undo a gather that the caller made, unless each copy needs a gradient of its own."""
    table = rows.table
    if rows.ids is not None or table.shape[0] < 2 or (table.requires_grad and torch.is_grad_enabled()):
        return rows
    return Rows(*unique_rows(table))
