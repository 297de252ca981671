"""What ComfyUI knows of a model's file."""

from __future__ import annotations

from lorasafe.comfyui.internals.protocols import Patcher


def source_file(patcher: Patcher) -> str | None:
    """The path that the stock loader read, on ComfyUI versions that keep it for loading the model again."""
    _, arguments, *_ = getattr(patcher, "cached_patcher_init", None) or (None, ())
    return arguments[0] if arguments and isinstance(arguments[0], str) else None
