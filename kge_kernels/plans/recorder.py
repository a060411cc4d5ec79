"""Recording a plan, while the call runs on the ordinary path."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from ..definitions import internals
from ..definitions.recording import RECORDER
from ..ops.library import traits
from .plan import Allocation, Backward, Launch, Pass, Plan, Slot, Step, TorchOp, View

#: A call that allocates more, times the square of its back end's ``chunk_scale``, does not wait for Python.
MOST_BYTES = 8 << 20
MOST_STEPS = 512
_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
#: These read only the layout of their tensor.
_FILLS = (_aten.new_full, _aten.new_ones, _aten.new_zeros, _aten.full_like, _aten.ones_like, _aten.zeros_like)
_MOST_CONSTANT_BYTES = 1 << 16
#: Steps, each with the slots that it reads or makes.
_Steps = list[tuple[Step, set[int]]]


class _Memory(NamedTuple):
    slot: int
    address: int
    layout: tuple[Any, ...]


def _layout(x: Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.stride(), x.dtype


class Recorder:
    """Follows tensors by their storage. It refuses a call that reads values, or unknown memory."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.memory: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()
        self.views: dict[tuple[Any, ...], int] = {}
        self.steps: _Steps = []
        self.used: set[int] = set()
        self.written: set[int] = set()
        #: What follows from no input, and so is made once.
        self.constants: dict[int, Tensor] = {}
        self.slots, self.refused, self.in_our_op = 0, False, False
        self.room = MOST_BYTES * traits(inputs[0]).chunk_scale ** 2
        for x in inputs:
            # Which of two inputs a view belongs to would be a guess.
            self.refused |= x.untyped_storage() in self.memory
            self.new_slot(x)

    def refuse(self) -> None:
        self.refused = True

    def new_slot(self, x: Tensor) -> int:
        self.memory[x.untyped_storage()] = _Memory(self.slots, x.data_ptr(), _layout(x))
        self.slots += 1
        return self.slots - 1

    def locate(self, tensor: Tensor) -> tuple[int, int]:
        memory = self.memory.get(tensor.untyped_storage()) if tensor.layout == torch.strided else None
        if memory is None or tensor.is_conj() or tensor.is_neg():
            self.refuse()
            return 0, 0
        self.used.add(memory.slot)
        return memory.slot, tensor.data_ptr() - memory.address if tensor.numel() else 0

    def keep(self, tensor: Tensor) -> None:
        if memory := self.memory.get(tensor.untyped_storage()):
            self.constants[memory.slot] = tensor

    def add(self, replay: Callable[[list[int]], object]) -> None:
        self._append(Launch(replay))

    def _append(self, step: Step, *made: int) -> None:
        self.refused |= len(self.steps) == MOST_STEPS
        if not self.refused:
            self.steps.append((step, self.used.union(made)))
        self.used = set()

    def slot_of(self, x: Tensor) -> Slot:
        """The slot that holds this very view."""
        base, offset = self.locate(x)
        if self.refused or (not offset and _layout(x) == self.memory[x.untyped_storage()].layout):
            return Slot(base)
        shape, strides, dtype = _layout(x)
        key = (base, shape, strides, offset, dtype)
        if key not in self.views:
            self.views[key], self.slots = self.slots, self.slots + 1
            self.steps.append((View(self.views[key], *key), {base, self.views[key]}))
        self.used.add(self.views[key])
        return Slot(self.views[key])

    def _with_slots(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._with_slots(x) for x in value]
        return self.slot_of(value) if isinstance(value, Tensor) else value

    @contextmanager
    def active(self, in_our_op: bool = False) -> Iterator[None]:
        token, outer = RECORDER.set(self), self.in_our_op
        self.in_our_op |= in_our_op
        try:
            with internals.dispatching(self):
                yield
        finally:
            RECORDER.reset(token)
            self.in_our_op = outer

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.refused and (composite := internals.composite(op)):
            # Again, since torch has just left this mode, and runs a GPU's backward in another thread.
            with self.active(op.namespace == "kge_kernels"):
                return composite(*args, **kwargs)
        result = op(*args, **kwargs)
        if not self.refused:
            self._note(op, args, kwargs, result)
        return result

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = result if isinstance(result, list | tuple) else [result]
        plain = all([x is None or (isinstance(x, Tensor) and x.layout == torch.strided) for x in results])
        if (
            not plain
            or torch.Tag.inplace_view in op.tags
            or _has_dynamic_shape(op, args)
            or op.namespace != "aten"
        ):
            return self.refuse()
        new = []
        for position, x in enumerate(results):
            if x is not None and x.untyped_storage() not in self.memory:
                self.room -= x.nbytes
                new.append((position, self.new_slot(x), x.stride()))
        # torch.tensor makes its data outside of any op.
        self.refused |= self.room < 0 or (bool(new) and op.is_view)
        if op.overloadpacket in _ALLOCATIONS and new:
            return self._append(Allocation(new[0][1], *_layout(result), result.device), new[0][1])
        changed = [
            args[i] if i < len(args) else kwargs.get(name) for i, name in internals.written_arguments(op)
        ]
        self.refused |= any([isinstance(x, list | tuple) for x in changed])
        written = {self.locate(x)[0] for x in changed if isinstance(x, Tensor)}
        if not (new or written or result is None):
            return None
        keywords = dict(zip(kwargs, self._with_slots(list(kwargs.values())), strict=True))
        step = TorchOp(internals.quick_call(op), tuple(self._with_slots(args)), keywords, tuple(new))
        read = set() if op.overloadpacket in _FILLS else self.used - set(self.views.values())
        # Within our ops, a kernel may yet write to it.
        fixed = not (self.in_our_op or written or torch.Tag.nondeterministic_seeded in op.tags)
        if fixed and read <= self.constants.keys():
            small = [(slot, results[i]) for i, slot, _ in new if results[i].nbytes <= _MOST_CONSTANT_BYTES]
            self.constants.update(small if len(small) == 1 == len(new) else [])
        self._vary(written)
        self.written |= written
        return self._append(step, *[slot for _, slot, _ in new])

    def _vary(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self.constants.pop(slot, None)

    def finish(self, results: Sequence[Tensor], first_own: int) -> tuple[_Steps, list[int]]:
        """End a pass, whose results must be memory that it made. Returns its steps, and their slots."""
        bases = [self.locate(x)[0] for x in results]
        self.refused |= any([slot < first_own for slot in bases])
        self._vary(bases)
        slots = [int(self.slot_of(x)) for x in results]
        steps, self.steps, self.views, self.used, self.written = self.steps, [], {}, set(), set()
        return steps, slots

    def as_pass(self, steps: _Steps, results: list[int], kept: set[int]) -> Pass:
        """Without the steps that made constants. A slot is freed after its last use, unless it is ``kept``.

        ``kept`` gains the slots that the pass uses.
        """
        timed = []
        kept.update(results)
        for step, used in reversed(steps):
            is_made = type(step) is TorchOp and step.results and step.results[0][1] in self.constants
            if not (is_made or (type(step) is View and step.slot not in kept)):
                timed.append((step.run, tuple(used - kept)))
                kept |= used
        return Pass(tuple(reversed(timed)), tuple(results))

    def blank(self) -> tuple[list[Any], list[int]]:
        """The slots' tensors and addresses before a replay."""
        tensors = [self.constants.get(slot) for slot in range(self.slots)]
        return tensors, [0 if x is None else x.data_ptr() for x in tensors]


def _has_dynamic_shape(op: Any, args: Any) -> bool:
    if op is _aten.index.Tensor:
        return any([x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1]])
    return torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags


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


def record(call: Callable[[], Any], inputs: Sequence[Tensor]) -> tuple[Any, Plan | None]:
    """Make the call, and return its result with a plan, or None if it can have none.

    Backward is recorded by a trial run, which leaves no gradient behind.
    """
    recorder = Recorder(inputs)
    with recorder.active():
        result = call()
    several = isinstance(result, tuple)
    forward, results = recorder.finish(result if several else [result], len(inputs))
    if recorder.refused or (several and any([x.requires_grad for x in result])):
        return result, None
    if several or not result.requires_grad:
        return result, Plan(*recorder.blank(), recorder.as_pass(forward, results, set()), several)

    wanted = [i for i, x in enumerate(inputs) if x.requires_grad]
    if sum([inputs[i].nbytes for i in wanted]) > recorder.room:
        return result, None
    grad = result.new_ones(result.shape)
    upstream = recorder.new_slot(grad)
    with _terms(result, {get_gradient_edge(inputs[i]).node: i for i in wanted}) as terms, recorder.active():
        internals.gradients(result, grad, [inputs[i] for i in wanted])
    recorder.refused |= any([slot <= upstream for slot in recorder.written])
    used: set[int] = set()
    backward = recorder.as_pass(*recorder.finish([term for _, term in terms], upstream + 1), used)
    saved = {slot for slot in used if slot < upstream and slot not in recorder.constants}
    returns_view = any([type(step) is View and step.slot == results[0] for step, _ in forward])
    gradient = Backward(backward, tuple([i for i, _ in terms]), tuple(saved), upstream, returns_view)
    plan = Plan(*recorder.blank(), recorder.as_pass(forward, results, saved), False, gradient)
    return result, None if recorder.refused else plan
