"""Initialisers of an interaction's own weights, given as functions or by name."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

Initializer = str | Callable[..., Any] | None


def xavier_uniform_(x: Tensor, gain: float = 1.0) -> Tensor:
    """Xavier's bound by the size of a row alone, so that vectors and scalars have one too."""
    bound = gain * math.sqrt(6 / math.prod(x.shape[1:]))
    return nn.init.uniform_(x, -bound, bound)


def xavier_normal_(x: Tensor, gain: float = 1.0) -> Tensor:
    return nn.init.normal_(x, std=gain * math.sqrt(2 / math.prod(x.shape[1:])))


def make_initializer(name: str, hint: Initializer, kwargs: Mapping[str, Any] | None) -> Callable[..., Any]:
    """Resolve a function, or the name of one here or in ``torch.nn.init``."""
    function = hint
    if isinstance(hint, str):
        key = hint.lower().replace("-", "_").rstrip("_") + "_"
        own = {"xavier_uniform_": xavier_uniform_, "xavier_normal_": xavier_normal_}
        function = own.get(key, getattr(nn.init, key, None))
    if not callable(function):
        raise ValueError(f"{name} must be a function or the name of one in torch.nn.init, got {hint!r}")
    return functools.partial(function, **kwargs) if kwargs else function
