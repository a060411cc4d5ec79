"""``conve_layers``: ConvE's convolution, ReLU and dense layer on the CPU, with no array of features.

A row of ``heads`` or of ``relations`` is an image, and a query stacks its head above its relation. A row of
``filters`` is a flat ``(channels, kernel_height, kernel_width)`` kernel and then its bias. ``dense`` takes
the flat ``(filters, rows, columns)`` output of the convolution, and has no bias. Only the rows from
``first_row`` up to ``end_row`` of that output count. Those that see only one of the two images are computed
once for each distinct id. A query's result does not depend on its batch.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import cpu
from .checks import batch_size, broadcast_ids, check_like, check_tables, dense_rows
from .library import allocate_gradients, define, differentiable, no_second_derivative


class Sizes(NamedTuple):
    channels: int
    height: int
    width: int
    kernel_height: int
    kernel_width: int
    first_row: int
    end_row: int


def _check(
    heads: Tensor,
    relations: Tensor,
    filters: Tensor,
    dense: Tensor,
    head_ids: Tensor | None,
    relation_ids: Tensor | None,
    *numbers: int,
) -> tuple[tuple[int, int], torch.dtype]:
    dtype, device = check_tables(heads=[heads], relations=[relations], filters=[filters], dense=[dense])
    if device.type not in ("cpu", "meta"):
        raise ValueError(f"conve_layers takes CPU tensors, got some on {device}")
    sizes = Sizes(*numbers)
    rows, columns = 2 * sizes.height - sizes.kernel_height + 1, sizes.width - sizes.kernel_width + 1
    if any([n < 1 for n in (*sizes[:5], rows, columns)]) or not 0 <= sizes.first_row <= sizes.end_row <= rows:
        raise ValueError(f"the kernel and the rows must fit the stacked images, got {sizes}")
    pixels = sizes.channels * sizes.height * sizes.width
    for name, table, width in (
        ("heads", heads, pixels),
        ("relations", relations, pixels),
        ("filters", filters, sizes.channels * sizes.kernel_height * sizes.kernel_width + 1),
        ("dense", dense, filters.shape[0] * rows * columns),
    ):
        if table.shape[1] != width:
            raise ValueError(f"{name} must have the width {width} for {sizes}, got {table.shape[1]}")
    if not dense.shape[0]:
        raise ValueError(f"dense must have a row, got shape {tuple(dense.shape)}")
    queries = batch_size("head_ids and relation_ids", [heads, relations], [head_ids, relation_ids], device)
    return (queries, dense.shape[0]), dtype


def _allocate(*args: Any) -> Tensor:
    shape, dtype = _check(*args)
    return args[0].new_empty(shape, dtype=dtype)


def _kernel_arguments(like: Tensor, args: tuple[Any, ...]) -> tuple[Any, ...]:
    tables = [*args[:2], *[weights.to(like.dtype) for weights in args[2:4]]]
    return *map(dense_rows, tables), *broadcast_ids(args[:2], args[4:6], like.shape[0]), args[6:]


def _launch(out: Tensor, *args: Any) -> None:
    cpu.conve_layers(out, *_kernel_arguments(out, args))


def _allocate_backward(grad: Tensor, *args: Any) -> list[Tensor]:
    check_like("grad", grad, *_check(*args[:-1]), args[0].device)
    slots = args[-1]
    if any([slot >= 0 and slots.count(slot) > 1 for slot in slots[2:]]):
        raise ValueError(f"filters and dense must have gradients of their own, got slots {list(slots)}")
    return allocate_gradients(args[:4], slots, grad.dtype)


def _launch_backward(grads: list[Tensor], grad: Tensor, *args: Any) -> None:
    cpu.conve_layers_backward(grads, args[-1], dense_rows(grad), *_kernel_arguments(grad, args[:-1]))


_ARGUMENTS = (
    "Tensor heads, Tensor relations, Tensor filters, Tensor dense, Tensor? head_ids, Tensor? relation_ids, "
    + ", ".join(f"SymInt {name}" for name in Sizes._fields)
)
#: Returns the dense layer's output for each query.
conve_layers = define(f"conve_layers({_ARGUMENTS}) -> Tensor", _allocate, _launch)
conve_layers_backward = define(
    f"conve_layers_backward(Tensor grad, {_ARGUMENTS}, int[] slots) -> Tensor[]",
    _allocate_backward,
    _launch_backward,
)
differentiable(conve_layers, 4, lambda args, _, grads, slots: conve_layers_backward(grads[0], *args, slots))
differentiable(conve_layers_backward, 5, no_second_derivative)
