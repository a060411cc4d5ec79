"""Registration: one implementation per op, handed to the back end of its tensors' device."""

import importlib.util
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..definitions.backends import TRAITS, Traits
from ..definitions.internals import below_autograd, defaults_of, has_tangents

LIBRARY = torch.library.Library("kge_kernels", "DEF")
#: Each op's kernel, and its portable implementation if it has one.
KERNELS: dict[Any, tuple[Callable[..., Any], Callable[..., Any] | None]] = {}

#: Gets the op's arguments, its statistics, its results' gradients and ``slots``; returns a gradient per slot.
Backward = Callable[[tuple[Any, ...], tuple[Tensor, ...], tuple[Tensor, ...], list[int]], Sequence[Tensor]]


#: The module of kernels for CPU tensors and for GPU tensors. Tests put interpreted Triton in the CPU's place.
BACKENDS = {"cpu": "kge_kernels.cpu", "cuda": "kge_kernels.gpu"}
_load = cache(importlib.import_module)


@cache
def why_unsupported(device: torch.device) -> str | None:
    """Why our kernels cannot run on this device; None if they can."""
    if device.type not in BACKENDS:
        return f"kge_kernels has kernels for the CPU and for CUDA, but none for {device.type}"
    if device.type == "cpu":
        return None
    if importlib.util.find_spec("triton") is None:
        return "kge_kernels' GPU kernels need Triton, which comes with torch's CUDA builds for Linux"
    return _load(BACKENDS["cuda"]).why_unsupported(device)


def backend(tensor: Tensor) -> Any:
    """Triton is imported only when a GPU tensor first arrives."""
    if tensor.is_cpu:
        return _load(BACKENDS["cpu"])
    if reason := why_unsupported(tensor.device):
        raise RuntimeError(f'{reason}; move the model with .to("cpu")')
    return _load(BACKENDS["cuda"])


def traits(tensor: Tensor) -> Traits:
    """What its back end lacks, and what work costs there."""
    return TRAITS[BACKENDS["cpu" if tensor.is_cpu else "cuda"]]


def define(
    schema: str,
    allocate: Callable[..., Any],
    launch: Callable[..., None],
    portable: Callable[..., Any] | None = None,
    named: Callable[..., Sequence[Any]] = lambda *args: args,
) -> Any:
    """Define an op in two parts.

    ``allocate(*args)`` checks the arguments and returns empty results; it is also the fake kernel.
    ``launch(results, *args)`` fills them. ``portable(*args)`` comes first: it returns the results, made by
    other ops that autograd follows, or None to leave the call to the kernel. ``named(*args)`` gives the first
    two their arguments.
    """

    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.kge_kernels, name).default
    defaults = defaults_of(op)

    def kernel(*args: Any) -> Any:
        results = allocate(*(call := named(*args)))
        launch(results, *call)
        return results

    def portable_or_kernel(*given: Any) -> Any:
        args = given + defaults[len(given) :]
        results = portable and portable(*args)
        return kernel(*args) if results is None else results

    # The last two have no kernels, and ``backend`` says so.
    for key in ("CPU", "CUDA", "MPS", "XPU"):
        LIBRARY.impl(name, portable_or_kernel, key)
    torch.library.register_fake(
        op, lambda *given: allocate(*named(*given, *defaults[len(given) :])), lib=LIBRARY
    )
    KERNELS[op] = kernel, portable
    return op


def no_gradient(op: Any) -> None:
    """For ops that only count or select."""
    LIBRARY.impl(op, torch.library.fallthrough_kernel, "Autograd")


def no_second_derivative(*_: Any) -> Sequence[Tensor]:
    raise NotImplementedError("kge_kernels' fused scores have no second derivative")


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grads: Sequence[Tensor | None], *_: Tensor) -> tuple[Tensor | None, ...]:
        return tuple([None if grad is None else grad.detach() for grad in grads])

    backward = staticmethod(no_second_derivative)  # type: ignore[assignment]


def final(grads: Sequence[Any], inputs: Sequence[Any] = ()) -> Sequence[Any]:
    """Under ``create_graph``, gradients that raise when differentiated, and never pass for constants.

    That holds for derivatives by ``inputs`` too, which autograd would otherwise find no way to.
    """
    if not torch.is_grad_enabled():
        return grads
    return _Final.apply(grads, torch.empty(0, requires_grad=True), *grads, *inputs)


def differentiable(op: Any, tables: int, backward: Backward, statistics: bool = False) -> None:
    """Register ``backward`` for an op whose first ``tables`` arguments are tensors, lists of them or None.

    ``slots`` has one entry for each of those tensors: -1 if it needs no gradient, else the position of
    its gradient in the result. A table passed twice, as heads and as tails, has one slot, so its
    gradient is written once. With ``statistics``, the results after the first are kept for ``backward``.

    ``torch.library.register_autograd`` flattens list arguments with pytrees, which costs more than a small
    batch's kernels, and cannot return None for a list of optional ids.
    """

    (plain, portable), defaults = KERNELS[op], defaults_of(op)

    def forward(
        ctx: Any, keyset: torch.DispatchKeySet, args: tuple[Any, ...], slots: list[int], *trained: Tensor
    ) -> Any:
        results = below_autograd(op, plain, keyset, args)
        saved: list[Tensor] = []
        ctx.slots, ctx.template = slots, _without_tensors(args, saved)
        ctx.leaves = [table for table in trained if table.is_leaf]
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
        saved = ctx.saved_tensors
        rest = iter(saved)
        args = _with_tensors(ctx.template, rest)
        results = backward(tuple(args), tuple(rest), grads, ctx.slots)
        return None, None, None, *final(results, [*ctx.leaves, *saved])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(run_backward)}
    function: Any = type(
        op.overloadpacket.__name__.title().replace("_", ""), (torch.autograd.Function,), methods
    )

    def kernel(keyset: torch.DispatchKeySet, *args: Any) -> Any:
        args += defaults[len(args) :]
        if has_tangents(args[:tables]):
            raise NotImplementedError("kge_kernels' ops have no forward-mode derivative")
        if portable and (results := portable(*args)) is not None:
            return results
        if torch.is_grad_enabled():
            distinct, slots = gradient_slots(args[:tables])
            if distinct:
                return function.apply(keyset, args, slots, *distinct)
        return below_autograd(op, plain, keyset, args)

    LIBRARY.impl(op, kernel, "Autograd", with_keyset=True)


def as_now(tensor: Tensor) -> Tensor:
    """What to save for backward: the values that it has now, even after ``tensor.data = ...``.

    It shares the tensor's version, so that backward still raises after a change in place.
    """
    return tensor.detach()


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


def gradient_slots(arguments: Sequence[Any]) -> tuple[list[Tensor], list[int]]:
    """The distinct tensors that require gradients, and each tensor's position among them or -1."""
    distinct: list[Tensor] = []
    slots = []
    for argument in arguments:
        for table in argument if type(argument) is list else optional(argument):
            slot = -1
            if table.requires_grad:
                slot = len(distinct)
                for i, other in enumerate(distinct):
                    slot = i if other is table else slot
                if slot == len(distinct):
                    distinct.append(table)
            slots.append(slot)
    return distinct, slots


# Ellipsis marks where a saved tensor goes back. isinstance(x, Tensor) is slow to say no, hence the set.
_PLAIN = {type(None), bool, int, float, str}


def _without_tensors(args: Sequence[Any], saved: list[Tensor]) -> list[Any]:
    template = list(args)
    for i, arg in enumerate(args):
        if type(arg) is list:
            template[i] = _without_tensors(arg, saved)
        elif type(arg) not in _PLAIN and isinstance(arg, Tensor):
            saved.append(as_now(arg) if arg.is_leaf else arg)
            template[i] = ...
    return template


def _with_tensors(template: list[Any], saved: Iterator[Tensor]) -> list[Any]:
    return [next(saved) if x is ... else _with_tensors(x, saved) if type(x) is list else x for x in template]
