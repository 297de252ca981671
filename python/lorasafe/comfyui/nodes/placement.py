"""`Placement_LoRASafe`."""

from __future__ import annotations

from typing import Any

from lorasafe import native
from lorasafe.comfyui.nodes import CATEGORY

BUDGETS = (
    "The most memory to use on each device. auto is every GPU's free memory less a reserve. Otherwise one budget "
    'per GPU, as in "16GiB; 80%", or by name, as in "cuda:1=15.5; cuda:0=auto". The first device runs the sampler.'
)
TEXT_ENCODERS = 'Where the text encoders run: auto (the first device), a device, or "t5xxl=cpu; clip_l=cuda:0".'


class Placement:
    CATEGORY = CATEGORY
    DESCRIPTION = "Fits a model into a memory budget: split over GPUs, streamed from RAM, or run in chunks."
    SEARCH_ALIASES = ("vram", "low vram", "out of memory", "offload", "block swap", "multi gpu")
    RETURN_TYPES = ("MODEL", "CLIP")
    FUNCTION = "apply"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "model": (
                    "MODEL",
                    {"tooltip": "A model that the compile node fuses, such as Flux, Wan or Qwen-Image."},
                ),
                "budgets": ("STRING", {"default": "auto", "tooltip": BUDGETS}),
            },
            "optional": {
                "clip": ("CLIP", {"tooltip": "Text encoders to fit into the same budgets."}),
                "text_encoders": ("STRING", {"default": "auto", "tooltip": TEXT_ENCODERS}),
            },
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    def apply(
        self,
        model: Any,
        budgets: str = "auto",
        clip: Any = None,
        text_encoders: str = "auto",
        unique_id: str | None = None,
    ) -> tuple[Any, Any]:
        if problem := native.problem():
            raise RuntimeError(problem)
        from lorasafe.comfyui.placement.encoders import place_clip
        from lorasafe.comfyui.placement.hardware import Budgets
        from lorasafe.comfyui.sampling.placed import place_model

        shared = Budgets(budgets)
        return place_model(model, shared, unique_id), None if clip is None else place_clip(clip, shared, text_encoders)
