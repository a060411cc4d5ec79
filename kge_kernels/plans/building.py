"""From a call to its plan."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from ..definitions import internals
from .plan import Allocation, Backward, Pass, Plan, TorchOp, View
from .recorder import Recorder, Steps, maker

#: In bytes: the largest array that shares an allocation with others, and its alignment there.
_MOST_SHARED, _LINE = 1 << 20, 128


def record(call: Callable[[], Any], inputs: Sequence[Tensor]) -> tuple[Any, Plan | None]:
    """Make the call, and return its result with a plan, or None if it can have none."""
    recorder = Recorder(inputs)
    with recorder.active():
        result = call()
    several = isinstance(result, tuple)
    forward, results = recorder.finish(result if several else [result], len(inputs))
    if recorder.refused or (several and any([x.requires_grad for x in result])):
        return result, None
    if several or not result.requires_grad:
        return result, Plan(*_blank(recorder), _as_pass(recorder, forward, results, [])[0], several)

    # A trial run records backward, and leaves no gradient behind.
    wanted = {get_gradient_edge(x).node: i for i, x in enumerate(inputs) if x.requires_grad}
    trained = [inputs[i] for i in wanted.values()]
    if sum([x.nbytes for x in trained]) > recorder.room:
        return result, None
    try:
        upstream = recorder.new_slot(grad := result.new_ones(result.shape))
        with _terms(result, wanted) as terms, recorder.active():
            internals.gradients(result, grad, trained)
    except RuntimeError:
        # The caller's own backward, if there is one, will say why.
        return result, None
    recorder.refused |= any([slot <= upstream for slot in recorder.written])
    backward, gradients = recorder.finish([term for _, term in terms], upstream + 1)
    first, kept = _as_pass(recorder, forward, results, backward)
    second = Backward(
        _as_pass(recorder, backward, gradients, [])[0],
        trained=tuple([i for i, _ in terms]),
        inputs=tuple([slot for slot in kept if slot < len(inputs)]),
        made=tuple([slot for slot in kept if len(inputs) <= slot < upstream]),
        upstream=upstream,
        returns_view=any([type(step) is View and step.slot == results[0] for step, _ in forward]),
    )
    return result, None if recorder.refused else Plan(*_blank(recorder), first, False, second)


@contextmanager
def _terms(result: Tensor, inputs: dict[Node, int]) -> Iterator[list[tuple[int, Tensor]]]:
    """Takes each term of an input's gradient away from autograd, before it is added.

    A replay hands them over one by one, so a sum over several calls rounds as it does without plans.
    """
    terms: list[tuple[int, Tensor]] = []

    def take(places: list[int | None], grads: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
        pairs = list(zip(places, grads, strict=True))
        terms.extend([(i, grad) for i, grad in pairs if i is not None and grad is not None])
        return tuple([grad if i is None else None for i, grad in pairs])

    with ExitStack() as hooks:
        nodes: list[Any] = [result.grad_fn]
        for node in nodes:
            following = [x for x, _ in node.next_functions]
            hooks.enter_context(node.register_hook(partial(take, list(map(inputs.get, following)))))
            nodes += {x for x in following if x is not None and x not in inputs and x not in nodes}
        yield terms


def _blank(recorder: Recorder) -> tuple[list[Any], list[int]]:
    """The slots' tensors and addresses before a replay."""
    tensors = [recorder.constants.get(slot) for slot in range(recorder.slots)]
    return tensors, [0 if x is None else x.data_ptr() for x in tensors]


def _as_pass(recorder: Recorder, steps: Steps, results: list[int], later: Steps) -> tuple[Pass, set[int]]:
    """The pass, and the slots that it keeps for ``later`` steps. Others are freed after their last use."""
    kept = set[int]().union(*[used for _, used in later])
    as_tensors = set(results).union(*[used for step, used in steps + later if type(step) in (View, TorchOp)])
    offsets, size = {}, 0
    for slot in [step.slot for step, _ in steps if type(step) is Allocation and step.slot not in as_tensors]:
        if recorder.sizes[slot] <= _MOST_SHARED:
            offsets[slot], size = size, size + -(-recorder.sizes[slot] // _LINE) * _LINE
    needed: list[tuple[Any, tuple[int, ...]]] = []
    live = {*results, *kept, *offsets}
    for step, used in reversed(steps):
        match step:
            case TorchOp(results=[(_, slot, _)]) if slot in recorder.constants:
                continue
            case View(slot) if slot not in live:
                continue
            case Allocation(slot) if slot in offsets:
                continue
        needed.append((step, tuple(used - live)))
        live |= used
    if offsets:
        make, first = maker((size,), (1,), torch.uint8, recorder.device), min(offsets)
        needed.append((Allocation(first, make, tuple(offsets.items())), ()))
        kept = {first if slot in offsets else slot for slot in kept}
    return Pass(tuple(reversed(needed)), tuple(results)), kept - recorder.constants.keys()
