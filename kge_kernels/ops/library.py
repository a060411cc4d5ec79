"""Registration: one implementation per op, handed to the back end of its tensors' device."""

import importlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

LIBRARY = torch.library.Library("kge_kernels", "DEF")

#: Gets the op's arguments, its statistics, its results' gradients and ``slots``; returns a gradient per slot.
Backward = Callable[[tuple[Any, ...], tuple[Tensor, ...], tuple[Tensor, ...], list[int]], Sequence[Tensor]]


#: The module of kernels for CPU tensors and for GPU tensors. Tests put interpreted Triton in the CPU's place.
BACKENDS = {"cpu": "kge_kernels.ops.cpu", "cuda": "kge_kernels.gpu"}
_load = cache(importlib.import_module)


def backend(tensor: Tensor) -> Any:
    """Triton is imported only when a GPU tensor first arrives."""
    return _load(BACKENDS["cpu" if tensor.is_cpu else "cuda"])


def define(schema: str, allocate: Callable[..., Any], launch: Callable[..., None]) -> Any:
    """Define an op from its two halves.

    ``allocate(*args)`` checks the arguments and returns empty results; it is also the fake kernel.
    ``launch(results, *args)`` fills them.
    """

    def kernel(*args: Any) -> Any:
        results = allocate(*args)
        launch(results, *args)
        return results

    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("CPU", "CUDA"):
        LIBRARY.impl(name, kernel, key)
    torch.library.register_fake(f"kge_kernels::{name}", allocate, lib=LIBRARY)
    return getattr(torch.ops.kge_kernels, name).default


def no_gradient(op: Any) -> None:
    """For ops that only count or select."""
    LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")


def no_second_derivative(*_: Any) -> Sequence[Tensor]:
    raise NotImplementedError("kge_kernels' fused scores have no second derivative")


def differentiable(op: Any, tables: int, backward: Backward, statistics: bool = False) -> None:
    """Register ``backward`` for an op whose first ``tables`` arguments are tensors, lists of them or None.

    ``slots`` has one entry for each of those tensors: -1 if it needs no gradient, else the position of
    its gradient in the result. A table passed twice, as heads and as tails, has one slot, so its
    gradient is written once. With ``statistics``, the results after the first are kept for ``backward``.

    ``torch.library.register_autograd`` flattens list arguments with pytrees, which costs more than a small
    batch's kernels, and cannot return None for a list of optional ids.
    """

    def below_autograd(keyset: torch.DispatchKeySet, args: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)

    def forward(ctx: Any, keyset: torch.DispatchKeySet, args: tuple[Any, ...], *distinct: Tensor) -> Any:
        results = below_autograd(keyset, args)
        position = {id(table): i for i, table in enumerate(distinct)}
        ctx.slots = [position.get(id(table), -1) for table in _tensors(args[:tables])]
        saved = _tensors(args)
        ctx.template = _replace(args, Tensor, iter([_Saved()] * len(saved)))
        if statistics:
            saved += results[1:]
            ctx.mark_non_differentiable(*results[1:])
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        # Autograd does not look into a list, so its tensors would pass for constants.
        return tuple(results) if type(results) is list else results

    def run_backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if statistics and grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = iter(ctx.saved_tensors)
        args = _replace(ctx.template, _Saved, saved)
        return None, None, *backward(args, tuple(saved), grads, ctx.slots)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(run_backward)}
    function: Any = type(op._opname.title().replace("_", ""), (torch.autograd.Function,), methods)

    def kernel(keyset: torch.DispatchKeySet, *args: Any) -> Any:
        if torch.autograd.forward_ad._current_level >= 0:
            raise NotImplementedError("kge_kernels' ops have no forward-mode derivative")
        if torch.is_grad_enabled():
            distinct = {id(table): table for table in _tensors(args[:tables]) if table.requires_grad}
            if distinct:
                return function.apply(keyset, args, *distinct.values())
        return below_autograd(keyset, args)

    LIBRARY.impl(op, kernel, "Autograd", with_keyset=True)


def allocate_gradients(tables: Sequence[Tensor], slots: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    """One empty gradient per slot, in the compute dtype; autograd casts it to the table's."""
    used = set(slots) - {-1}
    if len(slots) != len(tables) or used != set(range(len(used))):
        raise ValueError(f"slots must give each of {len(tables)} tables -1 or a position, got {list(slots)}")
    owners = [tables[slots.index(slot)] for slot in range(len(used))]
    for table, slot in zip(tables, slots, strict=True):
        if slot >= 0 and table.shape != owners[slot].shape:
            raise ValueError(f"tables that share a slot must have one shape, got slots {list(slots)}")
    return [owner.new_empty(owner.shape, dtype=dtype) for owner in owners]


def optional(tensor: Tensor | None) -> list[Tensor]:
    return [] if tensor is None else [tensor]


class _Saved:
    """Marks where a saved tensor goes back into the arguments."""


def _tensors(args: Sequence[Any]) -> list[Tensor]:
    return [x for arg in args for x in (arg if type(arg) is list else (arg,)) if isinstance(x, Tensor)]


def _replace(args: Sequence[Any], kind: type, values: Any) -> tuple[Any, ...]:
    def swap(x: Any) -> Any:
        return next(values) if isinstance(x, kind) else x

    return tuple([[swap(x) for x in arg] if type(arg) is list else swap(arg) for arg in args])
