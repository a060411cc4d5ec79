"""The argument checks that all ops and both back ends share. They read shapes only, never data."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..definitions.forms import Form, projects
from ..definitions.recording import read_only

#: The dtype in which tables of each dtype are summed, and in which ops return their results.
COMPUTE_DTYPES = {
    torch.float32: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
    torch.float64: torch.float64,
}
ID_DTYPES = (torch.int64, torch.int32)


def check_tables(**arguments: Sequence[Tensor]) -> tuple[torch.dtype, torch.device]:
    """Check that all are real matrices that go together; return the compute dtype and the device."""
    first = None
    for name, tables in arguments.items():
        for table in tables:
            dtype = COMPUTE_DTYPES.get(table.dtype)
            if dtype is None:
                raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, got {table.dtype}")
            if table.ndim != 2 or table.shape[1] == 0:
                raise ValueError(f"{name} must have shape (rows, width > 0), got {tuple(table.shape)}")
            if first is None:
                first, compute_dtype, device = table, dtype, table.device
            elif dtype is not compute_dtype:
                raise TypeError(f"{name} has dtype {table.dtype}, which does not mix with {first.dtype}")
            elif table.device != device:
                raise ValueError(f"{name} is on {table.device}, but the other tensors are on {device}")
    if first is None:
        raise ValueError(f"{' and '.join(arguments)} must hold a table, got none")
    return compute_dtype, device


def check_ids(name: str, ids: Tensor, device: torch.device, ndims: tuple[int, ...] = (1,)) -> None:
    if ids.dtype not in ID_DTYPES:
        raise TypeError(f"{name} must be int64 or int32, got {ids.dtype}")
    if ids.ndim not in ndims:
        expected = " or ".join(map(str, ndims))
        raise ValueError(f"{name} must have {expected} dimensions, got shape {tuple(ids.shape)}")
    if ids.device != device:
        raise ValueError(f"{name} is on {ids.device}, but the tables are on {device}")


def check_relation_ids(form: Form, ids: Tensor | None, queries: int, device: torch.device) -> None:
    if projects(form) != (ids is not None):
        raise ValueError(f"{form.name} {'takes no' if ids is not None else 'needs'} relation_ids")
    if ids is not None:
        check_ids("relation_ids", ids, device)
        if ids.shape[0] != queries:
            raise ValueError(f"relation_ids must have one id for each of {queries} queries, got {len(ids)}")


def check_like(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
        raise ValueError(
            f"{name} must be {dtype} of shape {shape} on {device}, "
            f"got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )


def batch_size(
    name: str, tables: Sequence[Tensor], ids: Sequence[Tensor | None], device: torch.device
) -> int:
    """Return how many rows the operands select. An operand that selects one row broadcasts."""
    if len(ids) != len(tables):
        raise ValueError(f"{name} must have one entry for each of {len(tables)} tables, got {len(ids)}")
    size = 1
    for table, selection in zip(tables, ids, strict=True):
        if selection is None:
            rows = table.shape[0]
        else:
            check_ids(name, selection, device)
            rows = selection.shape[0]
        if rows != 1:
            if size != 1 and rows != size:
                raise ValueError(f"{name} must select equally many rows, or one, got {size} and {rows}")
            size = rows
    return size


def broadcast_ids(tables: Sequence[Tensor], ids: Sequence[Tensor | None], size: int) -> list[Tensor | None]:
    """Spell out broadcasts as ids of stride 0, so that kernels need no case for them."""
    result = list(ids)
    for i, selection in enumerate(ids):
        if (tables[i] if selection is None else selection).shape[0] != size:
            selection = (
                read_only(tables[i].new_zeros(1, dtype=torch.int64)) if selection is None else selection
            )
            result[i] = selection.expand(size)
    return result


def dense_rows(table: Tensor) -> Tensor:
    """Kernels take any stride between rows, but none within a row."""
    return table if table.stride(1) == 1 else table.contiguous()


def widen(x: Tensor) -> Tensor:
    """``x`` in the dtype that kernels compute in, for torch's ops.

    They would save a weight itself, and after ``weight.data = ...`` read other values. A view keeps these.
    """
    dtype = COMPUTE_DTYPES.get(x.dtype, x.dtype)
    return x.to(dtype) if dtype is not x.dtype else x.view_as(x) if isinstance(x, torch.nn.Parameter) else x
