"""All that a module's Python can read of it, in a form that is quick to compare."""

import copy
from dataclasses import is_dataclass
from functools import partial
from numbers import Number
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import Tensor, nn

_PACKAGE = __name__.partition(".")[0] + "."
#: The modules of torch whose functions depend on their arguments alone.
_PURE = ("torch", "torch._C._nn", "torch.nn.functional", "torch.nn.init")
#: Comparing a larger container on each call would take longer than a plan saves.
_MOST_ITEMS = 256


class Snapshot:
    """Copies of every container that the module reaches. Parameters and buffers are read anew for each call.

    ``known`` is False if the module holds code of a user, which could read anything.
    """

    def __init__(self, module: nn.Module) -> None:
        self.known = True
        #: Where each parameter and buffer is kept, and where one is None.
        self.places: list[tuple[dict[str, Any], str]] = []
        self.absent: list[tuple[dict[str, Any], str]] = []
        self.filled: list[Any] = []
        self.empty: list[Any] = []
        self.objects: list[Any] = []
        self._visit(module)
        # The module and its own attributes are not held, since they would keep it alive.
        self.attributes = dict(module.__dict__)
        del self.objects[:1], self.filled[:1]
        self.copies, self.types = list(map(copy.copy, self.filled)), list(map(type, self.objects))

    def holds(self, module: nn.Module) -> bool:
        for tensors, name in self.absent:
            if tensors.get(name) is not None:
                return False
        try:
            same = module.__dict__ == self.attributes and self.filled == self.copies and not any(self.empty)
        except (RuntimeError, ValueError):
            # An attribute has become a tensor or an array.
            return False
        return same and [*map(type, self.objects)] == self.types

    def _visit(self, value: Any) -> None:
        if isinstance(value, dict | list | set | tuple):
            self.known &= len(value) <= _MOST_ITEMS
            if self.known and not isinstance(value, tuple):
                (self.filled if value else self.empty).append(value)
            for item in list(value.values() if isinstance(value, dict) else value) if self.known else ():
                self._visit(item)
        elif type(value).__module__.startswith((_PACKAGE, "torch.nn.modules.")) and not isinstance(
            value, type
        ):
            if not (is_dataclass(value) and value.__dataclass_params__.frozen):  # type: ignore[union-attr]
                self._visit_object(value)
        elif callable(value):
            self.known &= _is_pure(value.func if isinstance(value, partial) else value)
        else:
            self.known &= value is None or isinstance(value, Number | str | range | Tensor)

    def _visit_object(self, value: Any) -> None:
        if any([value is other for other in self.objects]):
            self.known &= value is not self.objects[0]
            return
        self.objects.append(value)
        self.filled.append(attributes := getattr(value, "__dict__", {}))
        self.known &= bool(attributes)
        for name, item in list(attributes.items()):
            if name in ("_parameters", "_buffers"):
                for key, x in item.items():
                    (self.absent if x is None else self.places).append((item, key))
            elif name != "_arguments" and "state_dict" not in name:
                self._visit(item)


def _is_pure(function: Any) -> bool:
    # A wrapper takes over the __module__ of what it wraps, but not its globals.
    home = function.__globals__.get("__name__") if type(function) is FunctionType else None
    home = function.__module__ if type(function) is BuiltinFunctionType else home
    return home in _PURE or (home or "").startswith(_PACKAGE)
