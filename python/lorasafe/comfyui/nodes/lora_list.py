"""The node `LoRAList_LoRASafe`."""

from __future__ import annotations

import logging
from typing import Any

from lorasafe.comfyui.internals import editor
from lorasafe.comfyui.lora import slots
from lorasafe.comfyui.nodes import CATEGORY


class LoRAList:
    CATEGORY = CATEGORY
    DESCRIPTION = "Gives the trigger words and the list of the LoRAs that the stack nodes before it apply."
    SEARCH_ALIASES = ("trigger words", "lora stack")
    FUNCTION = "apply"
    RETURN_TYPES = ("STRING", "LORA_STACK")
    RETURN_NAMES = ("trigger_words", "lora_stack")
    OUTPUT_TOOLTIPS = (
        "The trigger words in the files' metadata, joined by commas, each once.",
        "Each file with its model and CLIP strengths. Only a LoRA Stack node reads its ranges and block weights.",
    )

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"model": ("MODEL", {"tooltip": "A model that has passed through LoRA Stack nodes."})},
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    def apply(self, model: Any, unique_id: str | None = None) -> tuple[str, list[tuple[str, float, float]]]:
        applied = [file for file in slots.applied(model) if not file.left_out]
        warnings = [_lost_elsewhere(file.slot) for file in applied if file.slot.has_range or file.slot.blocks]
        for warning in warnings:
            logging.warning("%s", warning)
        headline = f"{len(applied)} LoRA{'s' * (len(applied) != 1)} listed."
        editor.show(unique_id, "\n".join([headline, *(editor.WARNING + warning for warning in warnings)]))
        if not applied:
            return "", []
        from lorasafe import _native  # A stack node has used it already.

        words = dict.fromkeys(word for file in applied for word in _native.lora_trigger_words(file.metadata))
        return ", ".join(words), [_entry(file.slot) for file in applied]


def _entry(slot: slots.Slot) -> tuple[str, float, float]:
    if not (slot.has_range or slot.blocks):
        return slot.name, slot.strength, slot.clip_strength
    return slot.name, slots.ControlledStrength(slot.strength, slot.start, slot.end, slot.blocks), slot.clip_strength


def _lost_elsewhere(slot: slots.Slot) -> str:
    controls = " and ".join(["range"] * slot.has_range + ["block weights"] * bool(slot.blocks))
    return f"Other packs apply {slot.name} without its {controls}. Only a LoRA Stack node reads that from lora_stack."
