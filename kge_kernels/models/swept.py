"""One gradient for a table that gives a sweep both its queries' rows and its candidates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..nn import Rows
from ..ops.tracing import is_readable

#: From this size, zeroing and adding a second gradient takes longer than avoiding it.
_LARGE_TABLE = 1 << 18


class _Gather(torch.autograd.Function):
    """Some rows, and the whole table again. Backward adds in place, so only a kernel may read the latter."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(ids)
        return table.index_select(0, ids), table.view_as(table)

    @staticmethod
    def backward(ctx: Any, of_rows: Tensor, of_table: Tensor) -> tuple[Tensor, None]:
        (ids,) = ctx.saved_tensors
        return of_table.index_add_(0, ids, of_rows), None


def gather_beside(entities: Sequence[Rows], tables: Sequence[Tensor]) -> tuple[list[Rows], list[Tensor]]:
    """The same rows, and the same tables for a kernel to sweep."""
    parts, swept = list(entities), list(tables)
    for i, rows in enumerate(entities):
        for j, table in enumerate(swept):
            if table is rows.table and _pays(table, rows.ids):
                gathered, swept[j] = _Gather.apply(table, rows.ids)
                parts[i] = Rows(gathered)
                break
    return parts, swept


def _pays(table: Tensor, ids: Tensor | None) -> bool:
    if ids is None or not (is_readable(table) and table.requires_grad):
        return False
    # A 16-bit sum of many rows would round each time.
    return table.itemsize >= 4 and table.numel() >= _LARGE_TABLE and 4 * len(ids) <= len(table)
