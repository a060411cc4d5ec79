"""All that a module's Python can read of it, in a form that is quick to compare."""

import copy
from dataclasses import is_dataclass
from functools import partial
from numbers import Number
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import Tensor, nn

_PACKAGE = __name__.partition(".")[0]
_TENSORS = ("_parameters", "_buffers")


class Snapshot:
    """Copies of every container that the module reaches. Parameters and buffers are read anew for each call.

    ``known`` is False if the module holds code of a user, which could read anything.
    """

    def __init__(self, module: nn.Module) -> None:
        self.known = True
        #: Where each parameter and buffer is kept.
        self.places: list[tuple[dict[str, Any], str]] = []
        self.absent: list[tuple[dict[str, Any], str]] = []
        self.filled: list[Any] = []
        self.empty: list[Any] = []
        self.objects: list[Any] = []
        self._visit(module)
        # A reference to the module would keep it alive.
        del self.objects[:1]
        self.copies, self.types = list(map(copy.copy, self.filled)), list(map(type, self.objects))

    def holds(self) -> bool:
        for tensors, name in self.absent:
            if tensors.get(name) is not None:
                return False
        try:
            return (
                self.filled == self.copies
                and not any(self.empty)
                and [*map(type, self.objects)] == self.types
            )
        except (RuntimeError, ValueError):
            # An attribute has become a tensor or an array.
            return False

    def _visit(self, value: Any) -> None:
        if isinstance(value, dict | list | set):
            (self.filled if value else self.empty).append(value)
        if isinstance(value, dict | list | set | tuple):
            for item in list(value.values() if isinstance(value, dict) else value):
                self._visit(item)
        elif isinstance(value, FunctionType | BuiltinFunctionType | partial):
            self.known &= _is_ours(getattr(value, "func", value), "torch")
        elif is_dataclass(value) and _is_ours(type(value)) and value.__dataclass_params__.frozen:  # type: ignore[union-attr]
            pass
        elif _is_ours(type(value), "torch.nn.modules.") and hasattr(value, "__dict__"):
            self._visit_object(value)
        else:
            self.known &= value is None or isinstance(value, Number | str | range | Tensor)

    def _visit_object(self, value: Any) -> None:
        if any([value is other for other in self.objects]):
            return
        self.objects.append(value)
        self.filled.append(value.__dict__)
        for name, item in list(value.__dict__.items()):
            if name in _TENSORS:
                self.places += [(item, key) for key, x in item.items() if x is not None]
                self.absent += [(item, key) for key, x in item.items() if x is None]
            elif name != "_arguments" and "state_dict" not in name:
                self._visit(item)


def _is_ours(code: Any, *others: str) -> bool:
    return (code.__module__ or "").startswith((f"{_PACKAGE}.", *others))
