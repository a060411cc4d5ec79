"""All that is taken from Triton's undocumented parts: chiefly launching a kernel without its binder."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import triton
from torch import Tensor

#: The versions whose ``CompiledKernel.run`` takes the arguments that ``replay_of`` gives it.
_KNOWN = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "7"], ["3", "8"], ["3", "9"])
INTERPRETED: bool = triton.knobs.runtime.interpret


def source_key(value: Any) -> Any:
    """For a Triton function, a hash of its source and of all that it calls. Other values stay as they are."""
    return getattr(value, "cache_key", value)


def can_replay(compiled: Any) -> bool:
    """The interpreter compiles nothing, and a replay would pass over a profiler's hooks."""
    hooks = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    return _KNOWN and compiled is not None and not any(getattr(hook, "calls", hook) for hook in hooks)


def _holds_tensor(value: Any) -> bool:
    return any(map(_holds_tensor, value)) if isinstance(value, tuple) else isinstance(value, Tensor)


def replay_of(
    compiled: Any, programs: int, arguments: tuple[Any, ...], locate: Callable[[Tensor], tuple[int, int]]
) -> Callable[[list[int]], None]:
    """A function that repeats a launch on the current device. It takes the address of each slot.

    ``locate`` gives a tensor's slot and its offset in bytes. The replay fills one flat list: with the stream
    and the constants, then the pointers, then each tuple that holds a pointer, from the inside out.
    """
    constants: list[Any] = [None]
    places: list[tuple[int, int]] = []
    tuples: list[list[tuple[int, int]]] = []
    sections: tuple[list[Any], ...] = constants, places, tuples

    def add(value: Any) -> tuple[int, int]:
        """Returns the value's section of the list, and its position there."""
        if isinstance(value, Tensor):
            section, value = 1, locate(value)
        elif _holds_tensor(value):
            section, value = 2, list(map(add, value))
        else:
            section = 0
        sections[section].append(value)
        return section, len(sections[section]) - 1

    # The grid, the stream, the kernel, and neither launch metadata nor hooks.
    add((programs, 1, 1, None, compiled.function, compiled.packed_metadata, None, None, None, *arguments))
    tuples[-1][3] = 0, 0
    starts = 0, len(constants), len(constants) + len(places)
    *inner, outer = [_picker([starts[section] + i for section, i in items]) for items in tuples]
    run, driver = compiled.run, triton.runtime.driver.active
    stream, device = driver.get_current_stream, driver.get_current_device()

    # The default keeps the kernel loaded.
    def replay(addresses: list[int], _: Any = compiled) -> None:
        values = constants.copy()
        values[0] = stream(device)
        for slot, offset in places:
            values.append(addresses[slot] + offset)
        for pick in inner:
            values.append(pick(values))
        run(*outer(values))

    return replay


def _picker(positions: list[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    only = positions[0]
    return itemgetter(*positions) if len(positions) > 1 else lambda values: (values[only],)
