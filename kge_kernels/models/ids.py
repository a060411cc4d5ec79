"""Checks of the id tensors that users pass to models."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from .. import cpu
from ..definitions import recording
from ..ops.checks import ID_DTYPES
from ..ops.tracing import is_readable

_KINDS = {"e": "entity", "r": "relation", "i": "row"}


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


def check_ranges(name: str, ids: Tensor, kinds: str, counts: Sequence[int]) -> None:
    """Raise for an id out of range. Each column, or all of them, has a kind (of ``_KINDS``) and a count."""
    if is_readable(ids):
        with suppress(IndexError):
            return cpu.check_ids(ids, counts)
    recording.refuse()
    # One wait for a GPU.
    extremes = torch.stack(ids.reshape(-1, len(kinds)).aminmax(dim=0), 1).tolist() if ids.numel() else []
    for kind, count, values in zip(kinds, counts, extremes, strict=False):
        for value in values:
            if not 0 <= value < count:
                raise IndexError(
                    f"{name} holds the {_KINDS[kind]} id {value}, outside 0 to {count - 1}"
                ) from None


def assert_range(name: str, kind: str, ids: Tensor, count: int) -> None:
    """``check_ranges`` for ids that no kernel reads. On a GPU or in a graph, it asserts without waiting."""
    if is_readable(ids):
        check_ranges(name, ids, kind, [count])
    else:
        torch._assert_async(
            (ids.clamp(0, count - 1) == ids).all(), f"{name} holds a {_KINDS[kind]} id out of range"
        )
