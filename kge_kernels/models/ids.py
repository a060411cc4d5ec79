"""Checks of the id tensors that users pass to models."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops.checks import ID_DTYPES


def check_id_tensor(name: str, ids: Tensor) -> None:
    if not isinstance(ids, Tensor):
        raise TypeError(f"{name} must be a tensor of ids, got {type(ids).__name__}")
    if ids.dtype not in ID_DTYPES:
        raise TypeError(f"{name} must be int64 or int32, got {ids.dtype}")


def columns(name: str, batch: Tensor, count: int) -> Sequence[Tensor]:
    check_id_tensor(name, batch)
    if batch.ndim != 2 or batch.shape[1] != count:
        raise ValueError(f"{name} must have shape (B, {count}), got {tuple(batch.shape)}")
    return batch.unbind(1)


def check_candidates(name: str, ids: Tensor, queries: int) -> None:
    check_id_tensor(name, ids)
    if ids.ndim != 1 and (ids.ndim != 2 or ids.shape[0] != queries):
        raise ValueError(f"{name} must have shape (K,) or ({queries}, K), got {tuple(ids.shape)}")


def check_range(name: str, kind: str, ids: Tensor, count: int) -> None:
    """Raise for an id outside ``range(count)``. This reads the ids, and so waits for a GPU."""
    if ids.numel():
        for value in map(int, torch.aminmax(ids)):
            if not 0 <= value < count:
                raise IndexError(f"{name} holds the {kind} id {value}, outside 0 to {count - 1}") from None


def assert_range(name: str, kind: str, ids: Tensor, count: int) -> None:
    """``check_range`` for ids that no kernel reads. On a GPU or in a graph, it asserts without waiting."""
    if ids.is_cpu and not torch.compiler.is_compiling():
        check_range(name, kind, ids, count)
    else:
        torch._assert_async(((ids >= 0) & (ids < count)).all(), f"{name} holds a {kind} id out of range")
