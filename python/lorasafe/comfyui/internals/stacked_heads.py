"""MiniMax H3's output layers, which a PDD LoRA grows into one head for each interval of the schedule."""

from __future__ import annotations

import inspect
from collections.abc import Collection

from lorasafe.comfyui.internals.protocols import Patcher

TOO_OLD = "is a PDD LoRA, whose added output heads this ComfyUI cannot sample. Update ComfyUI, or pick another file."
_FINAL_LAYER = "diffusion_model.final_layer"
_WITHOUT_THE_SCHEDULE = ["x", "t_emb", "video_seg", "audio_seg"]


def cannot_sample(patcher: Patcher, widened: Collection[str]) -> bool:
    """Whether the heads are among the `widened` weights, and the final layer is not told which step it is at."""
    if f"{_FINAL_LAYER}.video_out.weight" not in widened:
        return False
    forward = patcher.get_model_object(f"{_FINAL_LAYER}.forward")
    return list(inspect.signature(forward).parameters) == _WITHOUT_THE_SCHEDULE
