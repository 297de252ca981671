"""The clock, the memory gauge and the measured limits of a device."""

from __future__ import annotations

import ctypes
import gc
import platform
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from lorasafe.engine import devices
from lorasafe.engine.formats import OF_DTYPE
from lorasafe.engine.regions import Leaf

POLL_SECONDS = 0.01


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    executor = devices.executor_for(device)
    return f"CPU: {executor.identity()}, {executor.circumstances()}"


def now(device: torch.device) -> float:
    """The time in seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def time_calls(device: torch.device, work: Callable[[], object], rounds: int) -> list[float]:
    """Seconds per warm call. A GPU takes calls in batches, which hides the cost of launching and waiting."""
    calls = 20 if device.type == "cuda" else 1
    work()
    times = []
    for _ in range(rounds):
        start = now(device)
        for _ in range(calls):
            work()
        times.append((now(device) - start) / calls)
    return times


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s that torch's matmul or ours reaches on a square problem."""
    side = 8192 if device.type == "cuda" else 1536
    x, weight = torch.randn(2, side, side, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    out, leaf, executor = torch.empty_like(x), Leaf(weight, OF_DTYPE[dtype]), devices.executor_for(device)
    times = time_calls(device, lambda: torch.mm(x, weight.T, out=out), 3)
    return 2 * side**3 / min(times + time_calls(device, lambda: executor.run(x, leaf, out), 5))


def bandwidth(device: torch.device) -> float:
    """The best bytes per second, read plus written, of a copy that no cache holds."""
    source, target = torch.ones(2, 1 << 26, device=device)
    return 2 * source.nbytes / min(time_calls(device, lambda: target.copy_(source), 3))


def release_memory() -> None:
    """Returns what earlier runs freed, so that it does not count against the next."""
    gc.collect()
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def peak_memory(device: torch.device, peaks: list[int]) -> Iterator[None]:
    """Appends the most bytes in use meanwhile: torch's allocations on a GPU, the process's resident set on a CPU."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield
        peaks.append(torch.cuda.max_memory_allocated(device))
        return
    import psutil  # type: ignore[import-untyped, unused-ignore]

    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def poll() -> None:
        while not done.wait(POLL_SECONDS):
            seen.append(process.memory_info().rss)

    poller = threading.Thread(target=poll)
    poller.start()
    try:
        yield
    finally:
        done.set()
        poller.join()
    peaks.append(max(seen))
