"""Memory that is allocated inside a block and outlives it, such as packed factors, a cache or a tuner's buffers.

ComfyUI's allocation planner records what each block allocates and reuses that memory for the next. It aborts the
process if any of it is still held. Hosts without a planner need nothing.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_thread = threading.local()


def planner_is_on(device: torch.device) -> bool:
    """Whether a model on `device` may run inside the planner. It starts there, within the model's own `forward`."""
    enabled = getattr(sys.modules.get("comfy.model_prefetch"), "malloc_graph_enabled", None)
    return bool(enabled and enabled(device))


@contextmanager
def lasting_allocations() -> Iterator[None]:
    """Keeps what is allocated inside out of the planner's record. It may be nested."""
    pause = getattr(sys.modules.get("comfy.model_prefetch"), "pause_malloc_graph", None)
    if pause is None or getattr(_thread, "paused", False):
        yield
        return
    _thread.paused = True
    try:
        with pause():
            yield
    finally:
        _thread.paused = False
