"""``distinct``: ``torch.unique(ids, return_inverse=True)`` on the CPU, for ids of a table of ``limit`` rows.

It sorts only where the table has many rows for each id.
"""

import torch
from torch import Tensor

from .. import cpu
from .checks import check_ids
from .library import LIBRARY

_CPU = torch.device("cpu")


def _allocate(ids: Tensor, count: int | torch.SymInt) -> tuple[Tensor, Tensor]:
    check_ids("ids", ids, _CPU)
    return ids.new_empty((count,), dtype=torch.int64), ids.new_empty(ids.shape, dtype=torch.int64)


def _kernel(ids: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    used, places = _allocate(ids, ids.numel())
    return used[: cpu.distinct(used, places, ids, limit)], places


LIBRARY.define(
    "distinct(Tensor ids, SymInt limit) -> (Tensor, Tensor)", tags=(torch.Tag.dynamic_output_shape,)
)
LIBRARY.impl("distinct", _kernel, "CPU")
torch.library.register_fake(
    "kge_kernels::distinct",
    lambda ids, limit: _allocate(ids, torch.library.get_ctx().new_dynamic_size()),
    lib=LIBRARY,
)
distinct = torch.ops.kge_kernels.distinct.default
