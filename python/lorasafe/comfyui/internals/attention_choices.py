"""A LoRA's `*.comfy_attention.config` keys, with which it chooses attention kernels on ComfyUI versions after 0.33."""

from __future__ import annotations

from typing import Any

import comfy.sd
import torch

from lorasafe.comfyui.internals.protocols import Patcher


def load(patcher: Patcher, choices: dict[str, bytes], strength: float) -> tuple[Any, int]:
    """`patcher` after ComfyUI's own loader has read the choices for the modules that it has, and their count."""
    modules = dict(patcher.model.named_modules())
    tensors = {
        f"{path}.config": torch.tensor(list(choice), dtype=torch.uint8)
        for path, choice in choices.items()
        if path in modules
    }
    if not tensors:
        return patcher, 0
    return comfy.sd.load_lora_for_models(patcher, None, tensors, strength, 0)[0], len(tensors)
