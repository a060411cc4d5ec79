"""Layers whose fastest way differs between the back ends: ours on one, and torch's own on the other."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .checks import COMPUTE_DTYPES, batch_size, widen
from .fold import fold, gather
from .library import traits
from .relation_matmul import relation_matmul
from .tracing import literal


def is_autocast(like: Tensor) -> bool:
    return torch.is_autocast_enabled("cpu" if like.is_cpu else "cuda")


def no_autocast(like: Tensor) -> AbstractContextManager[Any]:
    return (
        torch.autocast("cpu" if like.is_cpu else "cuda", enabled=False)
        if is_autocast(like)
        else nullcontext()
    )


def linear(x: Tensor, ids: Tensor | None, weight: Tensor) -> Tensor:
    """``x[ids] weight^T``. Our kernel gathers as it reads, and keeps equal rows exactly equal."""
    if not traits(weight).prefers_torch:
        return relation_matmul(x, weight.reshape(1, -1), ids, None, 1, True)
    with no_autocast(weight):
        return widen(gather(x, ids)) @ widen(weight.reshape(-1, x.shape[1])).T


def _hashed(step: str, rate: float, tables: list[Tensor], ids: list[Tensor | None]) -> Tensor:
    """The step of dropout, with 48 bits from torch's generator for each row's mask."""
    like = tables[0]
    count = batch_size("ids", tables, ids, like.device)
    keys = torch.rand(count, 2, dtype=COMPUTE_DTYPES[like.dtype], device=like.device)
    return fold([keys, *tables], [None, *ids], f"row {'row ' * len(tables)}{step}:{literal(float(rate))}")


def dropout(x: Tensor, ids: Tensor | None, rate: float) -> Tensor:
    """``x[ids]``, each row with a mask of its own."""
    if not 0 < rate < 1:
        return functional.dropout(gather(x, ids), rate)
    return _hashed("dropout", rate, [x], [ids])


def dropped_product(
    x: Tensor, matrices: Tensor, x_ids: Tensor | None, ids: Tensor | None, rate: float
) -> Tensor:
    """Each row of ``x[x_ids]`` times its own ``dropout(matrices[ids])``, which a kernel does not copy."""
    if "dropped_product" in traits(x).lacks or not 0 < rate < 1:
        # A fold gives each row to one warp, and these rows are long.
        return relation_matmul(x, functional.dropout(gather(matrices, ids), rate), x_ids, None, 1, False)
    return _hashed("dropped_product", rate, [matrices, x], [ids, x_ids])
