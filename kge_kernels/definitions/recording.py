"""How a back end tells the plan that is being recorded about its launches. See ``plans/``."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

from torch import Tensor


class Recorder(Protocol):
    def locate(self, tensor: Tensor) -> tuple[int, int]:
        """The tensor's place in a replay's list of addresses, and its offset from there in bytes."""

    def add(self, replay: Callable[[list[int]], object]) -> None:
        """Append a launch, whose tensors have just been located."""

    def keep(self, tensor: Tensor) -> None:
        """No kernel will write to this new tensor, so the plan may hold it."""

    def refuse(self) -> None:
        """Give up on the plan. The call itself goes on."""


RECORDER: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
current = RECORDER.get


def refuse() -> None:
    """For work that a replay would not repeat."""
    if (recorder := current()) is not None:
        recorder.refuse()


def read_only(tensor: Tensor) -> Tensor:
    """For a constant that an op makes for its kernel."""
    if (recorder := current()) is not None:
        recorder.keep(tensor)
    return tensor
