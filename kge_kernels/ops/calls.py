"""What the ops with one differentiable result have in common: check, allocate, launch, and so in backward."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .checks import check_like, dense_rows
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
) -> tuple[Any, Any]:
    """Define the ops ``name(*args)`` and ``name_backward(grad, *args, slots)``.

    ``named(*args)`` is the call, whose first ``tables`` arguments have gradients. ``portable(call)`` is the
    function that makes the result from other ops, or None to launch the kernel. ``kernels(call)`` is the
    module that has that, if it is not always the back end.
    """
    kernel_name = kernel_name or name

    def allocate(*args: Any) -> Tensor:
        shape, dtype = named(*args).check()
        return flat_tables(args[:tables])[0].new_empty(shape, dtype=dtype)

    def launch(out: Tensor, *args: Any) -> None:
        call = named(*args)
        getattr(kernels(call) if kernels else backend(out), kernel_name)(out, *call.for_kernel(out))

    def composed(*args: Any) -> Tensor | None:
        call = named(*args)
        function = portable and portable(call)
        if function is None:
            return None
        call.check()
        return function(call)

    def allocate_backward(grad: Tensor, *rest: Any) -> list[Tensor]:
        *args, slots = rest
        (shape, dtype), inputs = named(*args).check(), flat_tables(args[:tables])
        check_like("grad", grad, shape, dtype, inputs[0].device)
        return allocate_gradients(inputs, slots, dtype)

    def launch_backward(grads: list[Tensor], grad: Tensor, *rest: Any) -> None:
        *args, slots = rest
        call = named(*args)
        if portable and portable(call):

            def again(leaves: list[Tensor]) -> Any:
                return composed(*with_tables(args[:tables], leaves), *args[tables:])

            return add_gradients([x.zero_() for x in grads], slots, again, flat_tables(args[:tables]), grad)
        kernel = getattr(kernels(call) if kernels else backend(grad), f"{kernel_name}_backward")
        kernel(grads, slots, dense_rows(grad), *call.for_kernel(grad))

    forward = define(f"{name}({schema}) -> Tensor", allocate, launch, portable and composed)
    backward = define(
        f"{name}_backward(Tensor grad, {schema}, int[] slots) -> Tensor[]", allocate_backward, launch_backward
    )
    differentiable(forward, tables, lambda args, _, grads, slots: backward(grads[0], *args, slots))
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


def add_gradients(
    totals: Sequence[Tensor],
    slots: Sequence[int],
    function: Callable[[list[Tensor]], Tensor],
    tables: Sequence[Tensor],
    grad: Tensor,
    rows: Sequence[Tensor | None] | None = None,
) -> None:
    """Add the gradients of ``function(tables)`` to their slots' totals, or to some ``rows`` of those."""
    wanted = [i for i, slot in enumerate(slots) if slot >= 0]
    # This switches autograd on again, which is off inside an op.
    with torch.inference_mode(False):
        leaves = [x.detach().to(grad.dtype).requires_grad_(i in wanted) for i, x in enumerate(tables)]
        result = function(leaves)
        if not result.requires_grad:
            return
        parts = torch.autograd.grad(result, [leaves[i] for i in wanted], grad, materialize_grads=True)
    for i, part in zip(wanted, parts, strict=True):
        if rows is None or (ids := rows[i]) is None:
            totals[slots[i]].add_(part)
        else:
            totals[slots[i]].index_add_(0, ids, part)
