"""Clocks and peak memory."""

import contextlib
import ctypes
import re
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def seconds(run: Callable[[], Any], enough: float = 0.0) -> float:
    """The best time among the calls that fill ``enough`` seconds; one call at least."""
    times: list[float] = []
    while not times or sum(times) < enough:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


def busy_seconds(run: Callable[[], Any]) -> float:
    """For how long a call's kernels and copies keep the GPU busy. The rest of its time is the host's."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    return sum(event.device_time_total for event in profile.key_averages()) / 1e6


def waits(run: Callable[[], Any]) -> bool:
    """Whether a call makes the host wait for the GPU, once it has been compiled."""
    run()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def graphs_compiled() -> int:
    """A call during which this changes was slowed by ``torch.compile``, and must be repeated."""
    utils = sys.modules.get("torch._dynamo.utils")
    return utils.counters["stats"]["unique_graphs"] if utils else 0


class PeakMemory:
    """Bytes in use at the peak of a block, above those at its start; None where the system cannot tell.

    On the CPU this is resident memory, so it counts what kernels allocate outside PyTorch too.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.start: int | None = None
        self.bytes: int | None = None

    def __enter__(self) -> "PeakMemory":
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            self.start = torch.cuda.memory_allocated(self.device)
        elif self.device.type == "cpu":
            with contextlib.suppress(OSError, AttributeError):
                # Freed pages that stay resident would hide new allocations.
                ctypes.CDLL(None).malloc_trim(0)
                Path("/proc/self/clear_refs").write_text("5")
                self.start = _resident_peak()
        return self

    def __exit__(self, *error: object) -> None:
        if self.start is not None:
            on_gpu = self.device.type == "cuda"
            peak = torch.cuda.max_memory_allocated(self.device) if on_gpu else _resident_peak()
            self.bytes = max(0, peak - self.start)


def _resident_peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
