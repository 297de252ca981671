"""Memory that is allocated inside a block and outlives it, such as packed factors, a cache or the autotuner's buffers.

ComfyUI's allocation planner records what each block allocates and reuses that memory for the next. It aborts the
process if any of it is still held. ComfyUI versions without a planner need nothing.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

_thread = threading.local()


def planner_is_on(device: torch.device) -> bool:
    """Whether a model on `device` may run inside the planner. It starts there, within the model's own `forward`."""
    enabled = getattr(sys.modules.get("comfy.model_prefetch"), "malloc_graph_enabled", None)
    return bool(enabled and enabled(device))


def count_pauses(undo: ExitStack) -> None:
    """Until `undo` closes, the planner resumes only when its outermost pause ends.

    It keeps one flag. So the end of our pause would end ComfyUI's around it, such as that of Qwen Image 2.1's first
    pass, and the end of comfy-kitchen's would end ours.
    """
    planner = getattr(sys.modules.get("comfy_aimdo.malloc_graph"), "MallocGraph", None)
    if planner is None:
        return
    depths, original_pause, original_resume = WeakKeyDictionary[Any, int](), planner.pause, planner.resume

    def pause(graph: Any, *args: Any, **kwargs: Any) -> None:
        original_pause(graph, *args, **kwargs)
        depths[graph] = depths.get(graph, 0) + 1

    def resume(graph: Any, *args: Any, **kwargs: Any) -> None:
        depths[graph] = max(depths.get(graph, 0) - 1, 0)
        if not depths[graph]:
            original_resume(graph, *args, **kwargs)

    for name, ours in (("pause", pause), ("resume", resume)):
        undo.callback(setattr, planner, name, getattr(planner, name))
        setattr(planner, name, ours)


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
