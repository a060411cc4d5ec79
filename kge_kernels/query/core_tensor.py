"""Products with a core tensor ``Z_ijk``, which makes a matrix of each relation ``r_j``."""

from torch import Tensor

from .. import ops
from ..ops import chunks, core_matrices
from ..ops.tracing import is_readable
from .distinct import FEW_ROWS, distinct, merge_copies
from .rows import Rows, split_rows

#: Gathered relations that turn out to be few get their matrices at once, up to this many chunks of them.
_CHUNKS_OF_MATRICES = 8


def matrices_of(core: Tensor, r: Rows) -> Rows:
    """Each relation's matrix, made once for each distinct one."""
    used, ids = distinct(r)
    return Rows(core_matrices(used.table, used.ids, core), ids)


def _product(core: Tensor, x: Rows, r: Rows, transpose: bool) -> Tensor:
    used, ids = distinct(r)
    return ops.core_product(x.table, used.gather(), core, x.ids, ids, transpose)


def core_product(core: Tensor, x: Rows, r: Rows, transpose: bool = False) -> Rows:
    """Each row times its relation's matrix."""
    size = core.shape[0] * core.shape[2]
    if r.ids is None and is_readable(r.table) and r.size > FEW_ROWS:
        merged = merge_copies(r)
        r = merged if merged.table.shape[0] * size <= _CHUNKS_OF_MATRICES * chunks.elements(core) else r
    if r.ids is not None:
        return Rows(_product(core, x, r, transpose))
    pieces = chunks.cut(r.size, size, core)
    xs, rs = split_rows(x, pieces), split_rows(r, pieces)

    def multiply(i: int) -> Tensor:
        return _product(core, xs[i], rs[i], transpose)

    return Rows(chunks.rejoin(chunks.recomputed(multiply, list(range(len(pieces)))), r.size))
