"""ComfyUI's release and libraries, as far as the speed of its own blocks depends on them."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import sys
from contextlib import suppress


@functools.cache
def describe() -> str:
    parts = []
    with suppress(ImportError):
        parts.append(f"ComfyUI {importlib.import_module('comfyui_version').__version__}")
    with suppress(ImportError, KeyError, AttributeError):
        back_ends = sys.modules["comfy_kitchen"].list_backends()
        active = sorted(name for name, state in back_ends.items() if state["available"] and not state["disabled"])
        parts.append(f"comfy-kitchen {importlib.metadata.version('comfy-kitchen')} ({', '.join(active)})")
    return ", ".join(parts)
