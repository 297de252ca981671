"""The attention kernels that a checkpoint or a LoRA asks for, on ComfyUI versions that let a file do so."""

from __future__ import annotations

from typing import Any


def named_attention(model: Any) -> list[str]:
    """Those that ComfyUI found on this machine, and would run if nothing overrode them."""
    settings = (module for name, module in model.named_modules() if name.endswith("comfy_attention"))
    return sorted({getattr(each, "method", None) or "a kernel" for each in settings if getattr(each, "function", None)})
