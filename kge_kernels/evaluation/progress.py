"""A progress bar that costs a short call nothing: making one takes longer than serving a query."""

import time
from typing import Self

from tqdm.auto import tqdm

#: Seconds after which a run shows its progress unasked.
DELAY = 2.0


class Progress:
    """Counts queries. ``shown=None`` shows them once the run has turned out long."""

    def __init__(self, description: str, total: int, shown: bool | None) -> None:
        if shown not in (None, True, False):
            raise TypeError(f"progress must be True, False or None, got {shown!r}")
        self.description, self.total, self.done = description, total, 0
        self.due = time.monotonic() + DELAY if shown is None else float("inf")
        self.bar = self._open() if shown else None

    def advance(self, count: int) -> None:
        self.done += count
        if self.bar is not None:
            self.bar.update(count)
        elif time.monotonic() >= self.due:
            self.bar = self._open()

    def _open(self) -> tqdm:
        return tqdm(
            desc=self.description, total=self.total, initial=self.done, unit=" queries", unit_scale=True
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()
