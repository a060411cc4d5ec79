"""A plan as plain data, and its replay.

A replay has a numbered *slot* for each tensor: first the call's inputs, then what its steps make. Torch's ops
take those tensors, and kernels take their addresses, so a view that only kernels read is never made.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..definitions.internals import keeps_graph, quick_apply, set_grad_enabled
from ..ops.library import as_now, final


class Slot(int):
    """Stands for a tensor among an op's arguments."""


class Allocation(NamedTuple):
    slot: int
    make: Callable[[], Tensor]
    #: The slots that lie within it and that only kernels use, each with its offset in bytes.
    parts: tuple[tuple[int, int], ...] = ()


class View(NamedTuple):
    slot: int
    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    #: In bytes, from the base's first element.
    offset: int
    dtype: torch.dtype

    def run(self, tensors: list[Any], addresses: list[int]) -> None:
        slot, place, shape, strides, offset, dtype = self
        base = tensors[place]
        start = (base.storage_offset() * base.itemsize + offset) // dtype.itemsize
        if base.dtype is not dtype:
            base = base.new_empty(0, dtype=dtype).set_(base.untyped_storage())
        tensors[slot] = base.as_strided(shape, strides, start)


class TorchOp(NamedTuple):
    op: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    #: The position, slot and strides of each result that is new memory.
    results: tuple[tuple[int, int, tuple[int, ...]], ...]

    def run(self, tensors: list[Any], addresses: list[int]) -> None:
        op, arguments, keywords, results = self
        if keywords:
            keywords = dict(zip(keywords, _filled(keywords.values(), tensors), strict=True))
        made = op(*_filled(arguments, tensors), **keywords)
        for position, slot, strides in results:
            result = made if type(made) is Tensor else made[position]
            if result.stride() != strides:
                # Torch may choose another layout, by settings that no signature holds.
                result = result.new_empty_strided(result.shape, strides).copy_(result)
            tensors[slot], addresses[slot] = result, result.data_ptr()


def _filled(values: Any, tensors: list[Any]) -> list[Any]:
    return [tensors[x] if type(x) is Slot else _filled(x, tensors) if type(x) is list else x for x in values]


#: Takes the slots' addresses.
Launch = Callable[[list[int]], object]
Step = Allocation | View | TorchOp | Launch


class Pass(NamedTuple):
    """Forward or backward."""

    #: Each step, and the slots that are free after it.
    steps: tuple[tuple[Any, tuple[int, ...]], ...]
    results: tuple[int, ...]

    def run(self, tensors: list[Any], addresses: list[int]) -> list[Tensor]:
        for step, freed in self.steps:
            if type(step) is Allocation:
                slot, make, parts = step
                tensors[slot] = made = make()
                addresses[slot] = address = made.data_ptr()
                for part, offset in parts:
                    addresses[part] = address + offset
            elif callable(step):
                step(addresses)
            else:
                step.run(tensors, addresses)
            for slot in freed:
                tensors[slot] = None
        return [*map(tensors.__getitem__, self.results)]


class Backward(NamedTuple):
    #: Each result is a term of the gradient of the input at that place in ``trained``.
    steps: Pass
    trained: tuple[int, ...]
    #: The slots that it reads: of inputs, of what forward made, and of the result's gradient.
    inputs: tuple[int, ...]
    made: tuple[int, ...]
    upstream: int
    returns_view: bool


class Plan(NamedTuple):
    #: The slots before a replay: empty, except for constants.
    tensors: list[Any]
    addresses: list[int]
    forward: Pass
    #: Whether the call returns a tuple, and not one tensor.
    several: bool
    backward: Backward | None = None

    def replay(self, inputs: list[Tensor], addresses: list[int]) -> Any:
        count = len(inputs)
        tensors, addresses = inputs + self.tensors[count:], addresses + self.addresses[count:]
        if self.backward is not None:
            return _apply(self, tensors, addresses, *map(inputs.__getitem__, self.backward.trained))
        enabled = torch.is_grad_enabled()
        set_grad_enabled(False)
        try:
            results = self.forward.run(tensors, addresses)
        finally:
            set_grad_enabled(enabled)
        return tuple(results) if self.several else results[0]


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, tensors: list[Any], addresses: list[int], *trained: Tensor) -> Tensor:
        (result,), (_, _, inputs, made, _, returns_view) = plan.forward.run(tensors, addresses), plan.backward
        ctx.state = plan, addresses, trained
        ctx.save_for_backward(*map(as_now, map(tensors.__getitem__, inputs)), *map(tensors.__getitem__, made))
        # Autograd forbids changing a function's result in place if it is a view.
        return result.detach() if returns_view else result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Sequence[Tensor | None]:
        saved, (plan, addresses, trained) = ctx.saved_tensors, ctx.state
        if not keeps_graph():
            ctx.state = plan, addresses, ()
        if not grad.is_contiguous() or grad.data_ptr() % ALIGNMENT:
            grad = grad.clone(memory_format=torch.contiguous_format)
        steps, _, inputs, made, upstream, _ = plan.backward
        tensors, addresses = plan.tensors.copy(), addresses.copy()
        tensors[upstream], addresses[upstream] = grad, grad.data_ptr()
        for i, slot in enumerate(inputs + made):
            tensors[slot] = tensor = saved[i]
            addresses[slot] = tensor.data_ptr()
        return None, None, None, *final(steps.run(tensors, addresses), (grad, *trained))


#: Triton compiles a kernel for whether its addresses are multiples of this.
ALIGNMENT = 16
_apply = quick_apply(_Replay)
