"""``accelerate``: our scoring methods on one instance, in a way that pickles never see."""

import contextlib
import copy
from types import MethodType
from typing import Any

from .inspection import CannotConvert, check_known_model, check_pykeen_model
from .scoring import METHODS


def accelerate_model(model: Any) -> None:
    check_pykeen_model(model)
    # PyKEEN's filtered model scores through one that it holds.
    for part in model.modules():
        with contextlib.suppress(CannotConvert):
            check_known_model(part)
            _bind(part)


def _bind(model: Any) -> None:
    vars(model).update({name: MethodType(function, model) for name, function in _OVERRIDES.items()})


def _is_bound(model: Any, name: str) -> bool:
    return name in _OVERRIDES and getattr(getattr(model, name, None), "__func__", None) is _OVERRIDES[name]


def is_accelerated(model: Any) -> bool:
    return any(_is_bound(model, name) for name in METHODS)


def _plain_state(model: Any) -> dict[str, Any]:
    cls: Any = type(model)
    return {name: x for name, x in cls.__getstate__(model).items() if not _is_bound(model, name)}


def _deepcopy(model: Any, memo: dict[int, Any]) -> Any:
    cls: Any = type(model)
    if hasattr(cls, "__deepcopy__"):
        clone = cls.__deepcopy__(model, memo)
    else:
        clone = memo[id(model)] = cls.__new__(cls)
        clone.__setstate__(copy.deepcopy(_plain_state(model), memo))
    accelerate_model(clone)
    return clone


_OVERRIDES: dict[str, Any] = METHODS | {"__getstate__": _plain_state, "__deepcopy__": _deepcopy}
