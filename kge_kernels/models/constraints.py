"""Constraints. Each moves a matrix of rows back into its feasible set, in place.

Those here are one kernel, and also take the ids of the only rows to move. Pickled models name them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..ops.updates import constrain_rows

Constraint = Callable[[Tensor], object]


def unit_norm_(rows: Tensor, *, ids: Tensor | None = None) -> None:
    constrain_rows(rows, ids, "unit_norm")


def unit_modulus_(rows: Tensor, *, ids: Tensor | None = None) -> None:
    """Put each interleaved complex number on the unit circle."""
    constrain_rows(rows, ids, "unit_modulus")


def clamp_norm_(rows: Tensor, p: float = 2, limit: float = 1.0, *, ids: Tensor | None = None) -> None:
    constrain_rows(rows, ids, "clamp_norm", p, limit)


def clamp_(rows: Tensor, low: float, high: float, *, ids: Tensor | None = None) -> None:
    constrain_rows(rows, ids, "clamp", low, high)


@torch.no_grad()
def constrain_updated(table: Tensor, constraint: Any) -> None:
    """Constrain the rows that a sparse gradient names, or all where there is no such record of the step."""
    gradient = table.grad
    if gradient is None or not gradient.is_sparse or not gradient._nnz():
        return constraint(table)
    ids = gradient._indices()[0]
    if getattr(constraint, "func", constraint) in (unit_norm_, unit_modulus_, clamp_norm_, clamp_):
        return constraint(table, ids=ids)
    # An id may come twice, and then both copies write the same row.
    rows = table.index_select(0, ids)
    constraint(rows)
    table.index_copy_(0, ids, rows)
