"""Which plan a call takes, and when one is recorded."""

from abc import ABCMeta
from collections.abc import Callable, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..definitions import internals
from ..ops.library import traits
from .building import record
from .plan import ALIGNMENT, Plan
from .snapshot import Snapshot

Result = TypeVar("Result")
#: Recording costs about as much as ten calls, so a signature must first come up this often.
SIGHTINGS = 3
#: For each module and mode. Further signatures stay on the ordinary path.
MOST_PLANS = 256
#: A module whose plans were dropped before so many replays waits twice as long for the next.
_WORTHWHILE = 64
_PLAIN = (Tensor, nn.Parameter)
_VALUES = {tuple, type(None), bool, int, float, str}
_address = Tensor.data_ptr


class _Plans(Snapshot):
    """The plans for a module as it is now."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        #: For each signature, guards of the inputs and their plans. None marks a call that can have none.
        self.plans: dict[Any, list[tuple[Callable[..., bool], Plan | None]]] = {}
        self.sightings: dict[Any, int] = {}
        self.count = self.replays = 0

    def is_due(self, signature: Any) -> bool:
        if len(self.sightings) >= 4 * MOST_PLANS:
            self.sightings.clear()
        seen = self.sightings[signature] = self.sightings.get(signature, 0) % SIGHTINGS + 1
        return seen == SIGHTINGS and self.count < MOST_PLANS


class _Cache:
    """A module's plans for each mode, and how many calls pass before it gets new ones."""

    def __init__(self) -> None:
        self.modes: dict[bool, _Plans] = {}
        self.patience = self.wait = 1

    def renew(self, module: nn.Module, stale: _Plans | None) -> None:
        if stale is None and self.wait > 0:
            self.wait -= 1
        elif stale is None and (plans := _Plans(module)).known:
            self.modes[module.training] = plans
        else:
            paid = stale is not None and stale.replays >= _WORTHWHILE
            self.modes = {}
            self.wait = self.patience = 1 if paid else min(2 * self.patience, 4096)


_CACHES: WeakKeyDictionary[nn.Module, _Cache] = WeakKeyDictionary()


class Watched(ABCMeta):
    """The type of classes whose change drops all plans."""

    def __setattr__(cls, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        _CACHES.clear()

    def __delattr__(cls, name: str) -> None:
        super().__delattr__(name)
        _CACHES.clear()


def planned(function: Callable[..., Result], module: nn.Module, *args: Any) -> Result:
    """``function(module, *args)``, replayed from a plan where there is one.

    ``function`` is this package's, lives as long as it, and depends on its arguments alone. Those are
    tensors, or numbers, strings, None and plain tuples of those. It returns a tensor, or a tuple of tensors
    without gradients.
    """
    if torch.compiler.is_compiling() or type(type(module)) is not Watched or internals.is_intercepted():
        return function(module, *args)
    cache = _CACHES.get(module) or _CACHES.setdefault(module, _Cache())
    plans = cache.modes.get(module.training)
    if plans is None or not plans.holds(module):
        cache.renew(module, plans)
        return function(module, *args)
    try:
        inputs, values = [], []
        for x in args:
            if type(x) in _VALUES:
                values.append(x)
            else:
                inputs.append(x)
                values.append(x.shape)
        for tensors, name in plans.places:
            inputs.append(tensors[name])
        addresses = [*map(_address, inputs)]
        if traits(inputs[-1]).synchronous:
            settings = None
        else:
            settings = internals.gpu_settings(inputs[-1]), *[address % ALIGNMENT for address in addresses]
        signature = (
            function,
            type(module),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            settings,
            *values,
        )
        known = plans.plans.get(signature, ())
    except (AttributeError, LookupError, RuntimeError, TypeError):
        # A weight is gone, or an argument is no dense tensor. The ordinary path knows what to say.
        known = None
    for fits, plan in known or ():
        if fits(*inputs):
            if plan is None:
                return function(module, *args)
            plans.replays += 1
            return plan.replay(inputs, addresses)
    if known is None or not plans.is_due(signature) or not _can_record(args, inputs):
        return function(module, *args)
    # Backward's trial run must not reach into the caller's graph.
    args = tuple([x.view_as(x) if type(x) in _PLAIN and x.requires_grad else x for x in args])
    given, fits = [x for x in args if type(x) in _PLAIN], internals.guard(inputs)
    result, plan = record(lambda: function(module, *args), given + inputs[len(given) :])
    if plans.holds(module):
        plans.plans[signature] = [*known, (fits, plan)]
        plans.count += 1
    return result


def _can_record(args: Sequence[Any], inputs: Sequence[Tensor]) -> bool:
    if any([type(x) not in _PLAIN or x.device != inputs[0].device or x.is_meta for x in inputs]):
        return False
    if inputs[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    # Backward's trial run would call a weight's hooks.
    weights = inputs[sum([type(x) in _PLAIN for x in args]) :]
    return all([x.is_leaf and not internals.has_hooks(x) for x in weights])
