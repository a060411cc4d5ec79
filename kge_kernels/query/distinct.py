"""Finding repeated rows, so that costly work on them is done once."""

import torch
from torch import Tensor

from .. import ops
from ..ops.tracing import has_values, is_undecided
from .rows import Rows, widen


def distinct(rows: Rows) -> tuple[Rows, Tensor | None]:
    """Return rows with few repeats and the ids that pick ``rows`` from them, or None if they are ``rows``.

    Traced code and GPUs choose by shape alone, between the selected rows and the whole table.
    """
    table, ids = rows.table, rows.ids
    if ids is None:
        return rows, None
    # With many ids for each row, few rows are left out.
    if ids.is_cpu and has_values(ids) and 1 < ids.numel() < 8 * table.shape[0]:
        used, inverse = ops.distinct(ids.flatten(), table.shape[0])
        return Rows(table, used), inverse.view(ids.shape)
    if is_undecided(ids.numel() > table.shape[0]):
        return fewer_rows(table, ids)
    return (Rows(table), ids) if ids.numel() > table.shape[0] else (rows, None)


def fewer_rows(table: Tensor, ids: Tensor) -> tuple[Rows, Tensor]:
    """The selected rows or the whole table, whichever are fewer, chosen by arithmetic on ids."""
    places = torch.arange(ids.numel(), device=ids.device)
    first = torch.arange(torch.sym_min(ids.numel(), table.shape[0]), device=ids.device)
    whole = places.new_full((), ids.numel()) > table.shape[0]
    used = torch.where(whole, first, ids.flatten()[first])
    return Rows(table, used), torch.where(whole, ids, places.view(ids.shape))


def merge_copies(rows: Rows) -> Rows:
    """Undo a gather that the caller made, unless each copy needs a gradient of its own."""
    table = rows.table
    if rows.ids is not None or table.shape[0] < 2 or (table.requires_grad and torch.is_grad_enabled()):
        return rows
    # Bits have a total order even where there is a NaN.
    wide = widen(table.detach()).contiguous()
    bits, ids = torch.unique(wide.view(torch.int32), dim=0, return_inverse=True)
    return Rows(bits.view(wide.dtype), ids)
