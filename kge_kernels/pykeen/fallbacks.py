"""What is left to PyKEEN is logged once for each reason, or else told to ``explain``."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from .inspection import CannotConvert

_logger = logging.getLogger("kge_kernels.pykeen")
_logged: set[str] = set()
_listener: ContextVar[dict[str, str] | None] = ContextVar("listener", default=None)


@torch.compiler.assume_constant_result
def note(job: str, reason: str) -> None:
    """Say that PyKEEN does this part of a call."""
    if (notes := _listener.get()) is not None:
        notes.setdefault(job, reason)
    elif reason not in _logged:
        _logged.add(reason)
        _logger.warning("kge_kernels leaves %s to PyKEEN: %s", job, reason)


@contextmanager
def attempt(job: str) -> Iterator[None]:
    """A ``CannotConvert`` ends the block, after which the caller takes PyKEEN's way."""
    try:
        yield
    except CannotConvert as reason:
        if _listener.get() is not None:
            raise
        note(job, str(reason))


def require(condition: object, reason: str) -> None:
    if not condition:
        raise CannotConvert(reason)


@contextmanager
def listening(notes: dict[str, str]) -> Iterator[None]:
    """Collect each part's reason in place of logging it. A failed attempt raises, and PyKEEN never runs."""
    token = _listener.set(notes)
    try:
        yield
    finally:
        _listener.reset(token)
