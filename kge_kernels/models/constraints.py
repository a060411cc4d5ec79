"""Constraints. Each moves a matrix of rows back into its feasible set, in place."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..ops.checks import COMPUTE_DTYPES
from ..ops.library import traits

Constraint = Callable[[Tensor], object]

#: A block of this many elements stays in the CPU's cache between finding its norms and scaling by them.
_BLOCK_ELEMENTS = 1 << 18
_SMALLEST_NORM = 1e-12


def _norms(rows: Tensor, p: float) -> Tensor:
    return torch.linalg.vector_norm(rows, p, dim=-1, keepdim=True, dtype=COMPUTE_DTYPES[rows.dtype])


def unit_norm_(rows: Tensor) -> None:
    rows.div_(_norms(rows, 2).clamp_(min=_SMALLEST_NORM))


def unit_modulus_(rows: Tensor) -> None:
    """Put each interleaved complex number on the unit circle."""
    unit_norm_(rows.unflatten(-1, (-1, 2)))


def clamp_norm_(rows: Tensor, p: float = 2, limit: float = 1.0) -> None:
    rows.div_(_norms(rows, p).div_(limit).clamp_(min=1))


def clamp_(rows: Tensor, low: float, high: float) -> None:
    rows.clamp_(low, high)


@torch.no_grad()
def constrain_all(table: Tensor, constraint: Constraint) -> None:
    rows = max(1, _BLOCK_ELEMENTS // table.shape[1])
    for block in table.split(rows) if traits(table).synchronous else [table]:
        constraint(block)


@torch.no_grad()
def constrain_updated(table: Tensor, constraint: Constraint) -> None:
    """Constrain the rows that a sparse gradient names, or all where there is no such record of the step."""
    gradient = table.grad
    if gradient is None or not gradient.is_sparse or not gradient._nnz():
        constrain_all(table, constraint)
        return
    # An id may come twice, and then both copies write the same row.
    ids = gradient._indices()[0]
    rows = table.index_select(0, ids)
    constraint(rows)
    table.index_copy_(0, ids, rows)
