"""PyKEEN collects all garbage after each epoch, which on a small graph takes longer than the epoch."""

import gc
from time import monotonic

#: How many times as long as a collection took must pass before the next.
_PAUSE = 20


class Collector:
    """Stands in for the ``gc`` module in PyKEEN's training loop. Python's own collections go on."""

    def __init__(self) -> None:
        self.due = -float("inf")

    def collect(self) -> None:
        start = monotonic()
        if start >= self.due:
            gc.collect()
            end = monotonic()
            self.due = end + _PAUSE * (end - start)
