"""Products with a core tensor ``Z_ijk``, which makes a matrix of each relation ``r_j``."""

from torch import Tensor

from .. import ops
from ..ops import chunks
from ..ops.library import runs_in_cpp
from ..ops.tracing import has_values
from .distinct import distinct, merge_copies
from .rows import Rows, no_autocast, relation_matmul, split_rows, vector, widen

#: Gathered relations that turn out to be few get their matrices at once, up to this many chunks of them.
_CHUNKS_OF_MATRICES = 8


def core_matrices(core: Tensor, r: Rows) -> Tensor:
    if not core.is_cuda:
        return relation_matmul(r, vector(core), slices=core.shape[0]).table
    # Backward sums over a whole matrix for a few rows, which cuBLAS spreads over the card.
    with no_autocast():
        return (widen(r.gather()) @ widen(core)).transpose(0, 1).flatten(1)


def _product(core: Tensor, x: Rows, relations: Rows, ids: Tensor | None, transpose: bool) -> Rows:
    if not runs_in_cpp(core):
        return relation_matmul(x, Rows(core_matrices(core, relations), ids), transpose=transpose)
    return Rows(ops.core_product(x.table, relations.gather(), core.flatten(1), x.ids, ids, transpose)[0])


def core_product(core: Tensor, x: Rows, r: Rows, transpose: bool = False) -> Rows:
    """Each row times its relation's matrix, which is made once for each distinct relation."""
    size = core.shape[0] * core.shape[2]
    if r.ids is None and r.table.is_cpu and has_values(r.table):
        merged = merge_copies(r)
        r = merged if len(chunks.slices(merged.table.shape[0], size)) <= _CHUNKS_OF_MATRICES else r
    if r.ids is not None:
        used, ids = distinct(r)
        return _product(core, x, used, ids, transpose)
    pieces = chunks.cut(r.size, size, core)
    xs, rs = split_rows(x, pieces), split_rows(r, pieces)

    def multiply(i: int) -> Tensor:
        return _product(core, xs[i], rs[i], None, transpose).table

    return Rows(chunks.rejoin(chunks.recomputed(multiply, list(range(len(pieces)))), r.size))
