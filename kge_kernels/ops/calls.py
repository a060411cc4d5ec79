"""What the ops have in common: check, allocate and launch, and the same for backward."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, Protocol

import torch
from torch import Tensor

from ..definitions import recording
from .checks import check_like, widen
from .library import (
    allocate_gradients,
    backend,
    define,
    differentiable,
    no_gradient,
    no_second_derivative,
    optional,
)

#: A shape and a dtype.
Result = tuple[tuple[int, ...], torch.dtype]


class Call(Protocol):
    """An op's arguments by name, as a named tuple."""

    def check(self) -> Any:
        """Raise for bad arguments, reading no values. Return a ``Result``, or a list with one for each."""

    def for_kernel(self, result: Tensor) -> Sequence[Any]:
        """What the kernel takes after the results, or after the first one's gradient."""


def define_call(
    name: str,
    schema: str,
    named: Callable[..., Call],
    tables: int,
    portable: Callable[[Any], Callable[[Any], Any] | None] | None = None,
    kernels: Callable[[Any, str], Any] | None = None,
    kernel_name: str = "",
    trailing: Sequence[str] = (),
    results: Sequence[str] = (),
) -> Any:
    """Define ``name(*args, *trailing)``, and ``name_backward(grad, *results, *args, slots, *trailing)``.

    ``named`` makes the call of the op's arguments, of which the first ``tables`` have gradients; without any,
    there is no backward op. ``results`` names those after the first, which have no gradients.
    ``portable(call)`` is the function that makes the results from other ops, or None to launch the kernel.
    ``kernels(call, "forward" or "backward")`` is the module with the kernel, if not always the back end.
    """
    count, leading = schema.count(",") + 1, ["grad", *results]

    def kernel(call: Call, like: Tensor, suffix: str = "") -> Any:
        module = kernels(call, suffix[1:] or "forward") if kernels else backend(like)
        return getattr(module, (kernel_name or name) + suffix)

    def allocate(call: Call, first: Any) -> Any:
        wanted, like = call.check(), first[0] if isinstance(first, list) and first else first
        made = [like.new_empty(shape, dtype=dtype) for shape, dtype in (wanted if results else [wanted])]
        return tuple(made) if results else made[0]

    def launch(made: Any, call: Call, _: Any) -> None:
        outs = made if results else [made]
        kernel(call, outs[0])(*outs, *call.for_kernel(outs[0]))

    def composed(*args: Any) -> Any:
        function = portable and portable(call := named(*args))
        return function and call.check() and function(call)

    def parts(given: Sequence[Any]) -> tuple[Sequence[Tensor], Sequence[Any], list[int]]:
        """The backward op's leading tensors, the forward op's arguments, and the slots."""
        args = list(given[len(leading) :])
        return given[: len(leading)], args, args.pop(count)

    def allocate_backward(*given: Any) -> list[Tensor]:
        tensors, args, slots = parts(given)
        wanted, inputs = named(*args).check(), flat_tables(args[:tables])
        for label, tensor, like in zip(leading, tensors, wanted if results else [wanted], strict=True):
            check_like(label, tensor, like[0], like[1], inputs[0].device)
        return allocate_gradients(inputs, slots, tensors[0].dtype)

    def launch_backward(grads: list[Tensor], *given: Any) -> None:
        (grad, *statistics), args, slots = parts(given)
        call = named(*args)
        if portable and not statistics and portable(call):

            def again(leaves: list[Tensor]) -> tuple[Tensor, Tensor]:
                return forward(*with_tables(args[:tables], leaves), *args[tables:]), grad

            return add_gradients(totals_of(grads, slots), flat_tables(args[:tables]), again)
        tensors = [x.contiguous() for x in (grad, *statistics)]
        kernel(call, grad, "_backward")(grads, slots, *tensors, *call.for_kernel(grad))

    def gradients(args: Any, statistics: Sequence[Tensor], grads: Sequence[Tensor], slots: list[int]) -> Any:
        return backward(grads[0], *statistics, *args[:count], slots, *args[count:])

    returns = f"({', '.join(['Tensor'] * len(leading))})"
    forward = define(
        f"{name}({', '.join([schema, *trailing])}) -> {returns}",
        allocate,
        launch,
        portable and composed,
        lambda *args: (named(*args), args[0]),
    )
    if not tables:
        no_gradient(forward)
        return forward
    arguments = ", ".join([*[f"Tensor {tensor}" for tensor in leading], schema, "int[] slots", *trailing])
    backward = define(f"{name}_backward({arguments}) -> Tensor[]", allocate_backward, launch_backward)
    differentiable(forward, tables, gradients, statistics=bool(results))
    differentiable(backward, len(leading) + tables, no_second_derivative)
    return forward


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
