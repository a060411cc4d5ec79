"""What the ops with one differentiable result have in common: check, allocate, launch, and so in backward."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor

from ..definitions import recording
from .checks import check_like, widen
from .library import allocate_gradients, backend, define, differentiable, no_second_derivative, optional

Result = tuple[tuple[int, ...], torch.dtype]


class Call(Protocol):
    """An op's arguments by name, as a named tuple."""

    def check(self) -> Result:
        """Raise for bad arguments; return the result's shape and dtype. It reads no values."""

    def for_kernel(self, result: Tensor) -> Sequence[Any]:
        """What the kernel takes after the result, or after its gradient."""


def define_call(
    name: str,
    schema: str,
    named: Callable[..., Call],
    tables: int,
    portable: Callable[[Any], Callable[[Any], Tensor] | None] | None = None,
    kernels: Callable[[Any], Any] | None = None,
    kernel_name: str = "",
    trailing: Sequence[str] = (),
) -> tuple[Any, Any]:
    """Define the ops ``name(*args, *trailing)`` and ``name_backward(grad, *args, slots, *trailing)``.

    ``named`` makes the call of the first op's arguments, of which the first ``tables`` have gradients.
    ``portable(call)`` is the function that makes the result from other ops, or None to launch the kernel.
    ``kernels(call)`` is the module that has the kernel, if that is not always the back end.
    """
    kernel_name, count = kernel_name or name, schema.count(",") + 1

    def allocate(*args: Any) -> Tensor:
        shape, dtype = named(*args).check()
        return flat_tables(args[:tables])[0].new_empty(shape, dtype=dtype)

    def launch(out: Tensor, *args: Any) -> None:
        call = named(*args)
        getattr(kernels(call) if kernels else backend(out), kernel_name)(out, *call.for_kernel(out))

    def composed(*args: Any) -> Any:
        call = named(*args)
        function = portable and portable(call)
        return function and call.check() and function(call)

    def allocate_backward(grad: Tensor, *args: Any) -> list[Tensor]:
        (shape, dtype), inputs = named(*args[:count], *args[count + 1 :]).check(), flat_tables(args[:tables])
        check_like("grad", grad, shape, dtype, inputs[0].device)
        return allocate_gradients(inputs, args[count], dtype)

    def launch_backward(grads: list[Tensor], grad: Tensor, *given: Any) -> None:
        slots, args = given[count], given[:count] + given[count + 1 :]
        call = named(*args)
        if portable and portable(call):

            def again(leaves: list[Tensor]) -> tuple[Tensor, Tensor]:
                return forward(*with_tables(args[:tables], leaves), *args[tables:]), grad

            return add_gradients(totals_of(grads, slots), flat_tables(args[:tables]), again)
        kernel = getattr(kernels(call) if kernels else backend(grad), f"{kernel_name}_backward")
        kernel(grads, slots, grad.contiguous(), *call.for_kernel(grad))

    end = "".join(f", {argument}" for argument in trailing)
    forward = define(f"{name}({schema}{end}) -> Tensor", allocate, launch, portable and composed)
    backward = define(
        f"{name}_backward(Tensor grad, {schema}, int[] slots{end}) -> Tensor[]",
        allocate_backward,
        launch_backward,
    )
    differentiable(
        forward, tables, lambda args, _, grads, slots: backward(*grads, *args[:count], slots, *args[count:])
    )
    differentiable(backward, tables + 1, no_second_derivative)
    return forward, backward


def nested(outer: Callable[..., Call], last: Any) -> Callable[..., Call]:
    """``named`` for a call whose last field is the named tuple ``last``, which the schema spells out."""
    count = len(last._fields)
    return lambda *args: outer(*args[:-count], last._make(args[-count:]))


def flat_tables(arguments: Sequence[Any]) -> list[Tensor]:
    """The tensors of arguments that are tensors, lists of them or None: one for each of ``slots``."""
    return [table for x in arguments for table in (x if isinstance(x, list) else optional(x))]


def with_tables(arguments: Sequence[Any], tables: Sequence[Tensor]) -> list[Any]:
    """The inverse of ``flat_tables``."""
    rest = iter(tables)
    return [
        [next(rest) for _ in x] if isinstance(x, list) else x if x is None else next(rest) for x in arguments
    ]


def totals_of(grads: Sequence[Tensor], slots: Sequence[int]) -> list[Tensor | None]:
    """Zero the gradients, and return each table's."""
    zeroed = [grad.zero_() for grad in grads]
    return [zeroed[slot] if slot >= 0 else None for slot in slots]


def add_gradients(
    totals: Sequence[Tensor | None],
    tables: Sequence[Tensor],
    function: Callable[[list[Tensor]], tuple[Tensor, Tensor]],
    rows: Sequence[Tensor | None] = (),
) -> None:
    """Add each table's gradient to its total, if it has one, or to some ``rows`` of that.

    ``function(tables)`` returns a result and the result's gradient.
    """
    recording.refuse()
    # This switches autograd on again, which is off inside an op.
    with torch.inference_mode(False):
        leaves = [
            widen(x.detach()).requires_grad_(y is not None) for x, y in zip(tables, totals, strict=True)
        ]
        result, grad = function(leaves)
        wanted = [(x, y, ids) for x, y, ids in zip_longest(leaves, totals, rows) if y is not None]
        if not result.requires_grad:
            return
        parts = torch.autograd.grad(result, [leaf for leaf, _, _ in wanted], grad, allow_unused=True)
    for (_, total, ids), part in zip(wanted, parts, strict=True):
        if part is not None and ids is None:
            total.add_(part)
        elif part is not None:
            total.index_add_(0, ids, part)
