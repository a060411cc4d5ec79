"""Records that kernels take as ``tl.constexpr``: how the mathematics is injected into a skeleton.

In a kernel, a field that is itself a record must be named (``X: tl.constexpr = F.x``) or come from a method
before it is passed on.
"""

import dataclasses
import functools
import hashlib
from typing import Any, dataclass_transform

import triton.language as tl

from .internals import source_key

#: A compile-time integer within a record. Reusing the object spares each launch a comparison in Python.
fixed = functools.lru_cache(maxsize=4096)(tl.constexpr)


@dataclass_transform(eq_default=False)
class Constant:
    """A frozen dataclass that hashes by identity, which keeps launches cheap: cache whatever builds one."""

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)

    @functools.cached_property
    def _digest(self) -> str:
        values: list[Any] = [getattr(self, name) for name in vars(type(self))["__dataclass_fields__"]]
        text = repr(list(map(source_key, values)))
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    def __repr__(self) -> str:
        """Triton keys its compiled kernels on this, so it covers the source of injected functions."""
        return f"{type(self).__name__}_{self._digest}"
