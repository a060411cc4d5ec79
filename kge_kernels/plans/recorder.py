"""Noting the steps of a call, while it runs on the ordinary path."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..definitions import internals
from ..definitions.recording import RECORDER
from ..ops.library import traits
from .plan import Allocation, Launch, Slot, Step, TorchOp, View

#: A call that allocates more, times the square of its back end's ``chunk_scale``, does not wait for Python.
MOST_BYTES = 8 << 20
MOST_STEPS = 512
_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided)
#: These read only the layout of their tensor.
_FILLS = (_aten.new_full, _aten.new_ones, _aten.new_zeros, _aten.full_like, _aten.ones_like, _aten.zeros_like)
_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}
_MOST_CONSTANT_BYTES = 1 << 16
#: Steps, each with the slots that it reads or makes.
Steps = list[tuple[Step, set[int]]]


class _Memory(NamedTuple):
    slot: int
    address: int
    layout: tuple[Any, ...]


def _layout(x: Tensor) -> tuple[Any, ...]:
    return tuple(x.shape), x.stride(), x.dtype


def maker(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


class Recorder:
    """Follows tensors by their storage. It refuses a call that reads values, or unknown memory."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.memory: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()
        self.views: dict[tuple[Any, ...], int] = {}
        self.steps: Steps = []
        self.used: set[int] = set()
        self.written: set[int] = set()
        #: What follows from no input, and so is made once.
        self.constants: dict[int, Tensor] = {}
        #: Of allocations, in bytes.
        self.sizes: dict[int, int] = {}
        self.device = inputs[0].device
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

    def add(self, replay: Launch) -> None:
        self._append(replay)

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
        if not _is_repeatable(op, args, results):
            return self.refuse()
        new = []
        for position, x in enumerate(results):
            if x is not None and x.untyped_storage() not in self.memory:
                self.room -= x.nbytes
                new.append((position, self.new_slot(x), x.stride()))
        # torch.tensor makes its data outside of any op.
        foreign = [op.is_view or results[i].device != self.device for i, _, _ in new]
        self.refused |= self.room < 0 or any(foreign)
        if op.overloadpacket in _ALLOCATIONS and new:
            slot = new[0][1]
            self.sizes[slot] = result.untyped_storage().nbytes()
            return self._append(
                Allocation(slot, maker(result.shape, result.stride(), result.dtype, self.device)), slot
            )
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

    def finish(self, results: Sequence[Tensor], first_own: int) -> tuple[Steps, list[int]]:
        """End a pass, whose results must be memory that it made. Returns its steps, and their slots."""
        bases = [self.locate(x)[0] for x in results]
        self.refused |= any([slot < first_own for slot in bases])
        self._vary(bases)
        slots = [int(self.slot_of(x)) for x in results]
        steps, self.steps, self.views, self.used, self.written = self.steps, [], {}, set(), set()
        return steps, slots


def _is_repeatable(op: Any, args: Any, results: Sequence[Any]) -> bool:
    """Whether it gives dense tensors, of shapes that follow from its arguments' shapes."""
    if op is _aten.index.Tensor:
        return not any([x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1]])
    dense = all([x is None or (isinstance(x, Tensor) and x.layout == torch.strided) for x in results])
    return dense and op.namespace == "aten" and not _UNREPEATABLE.intersection(op.tags)
