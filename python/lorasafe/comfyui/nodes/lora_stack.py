"""The node `LoRAStack_LoRASafe`."""

from __future__ import annotations

import hashlib
from typing import Any

import folder_paths

from lorasafe import native
from lorasafe.comfyui.internals import editor, validation
from lorasafe.comfyui.internals.protocols import Patcher
from lorasafe.comfyui.lora import slots
from lorasafe.comfyui.lora.slots import EMPTY, SLOT_LIKE, STRENGTH_LIMIT, InputError
from lorasafe.comfyui.nodes import CATEGORY
from lorasafe.settings import CHOICES

DECLARED_SLOTS = 8
ON_MISMATCH = ("error", "warn", "apply_what_fits")
LORA_MODES = CHOICES["lora_mode"]
STRENGTH = {"default": 1.0, "min": -STRENGTH_LIMIT, "max": STRENGTH_LIMIT, "step": 0.01}
PART = {"min": 0.0, "max": 1.0, "step": 0.001}
UNDECLARED = {
    "enabled": ("BOOLEAN", {"default": True, "tooltip": "Off: the file is not read, and need not exist."}),
    "clip_strength": ("FLOAT", {**STRENGTH, "tooltip": "For the text encoders. Left out, it follows the strength."}),
    "start": ("FLOAT", {**PART, "default": 0.0, "tooltip": "The part of sampling at which the LoRA starts to act."}),
    "end": ("FLOAT", {**PART, "default": 1.0, "tooltip": "The part of sampling at which the LoRA stops acting."}),
    "blocks": ("STRING", {"default": "", "tooltip": "Multipliers by block, such as blocks.0-7=0.5, blocks.8=0."}),
}
"""A slot's further controls. The editor adds their widgets: declared, they would shift saved workflows' values."""


class AnySlot(dict[str, Any]):
    """Declares a few slots and accepts every other, since ComfyUI drops the inputs that a node does not know."""

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or bool(SLOT_LIKE.match(str(name)))

    def __missing__(self, name: str) -> Any:
        match = SLOT_LIKE.match(name)
        if match is None:
            raise KeyError(name)
        control = match[0].lower()
        return UNDECLARED.get(control) or self[f"{control}_1"]


class LoRAStack:
    CATEGORY = CATEGORY
    DESCRIPTION = (
        "Applies any number of LoRAs, from any trainer, at the scale they were trained with. On int8, fp8 and GGUF "
        "models they are not rounded into the weights, and a new strength reloads nothing."
    )
    SEARCH_ALIASES = ("lora loader", "load lora", "multiple loras", "power lora", "fast lora")
    FUNCTION = "apply"
    RETURN_TYPES = ("MODEL", "CLIP", "STRING")
    RETURN_NAMES = ("MODEL", "CLIP", "report")
    OUTPUT_TOOLTIPS = (
        "The model with the LoRAs.",
        "The text encoders with the LoRAs, if clip is connected.",
        "Each file's format, rank and scale, and the layers that it matched and did not.",
    )

    def __init__(self) -> None:
        self._held: list[Any] = []  # Keeps the last run's files in memory, for a run that only changes strengths.

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        files = [EMPTY, *folder_paths.get_filename_list("loras")]
        mismatch = (
            "A file made for another model stops the run (error), is left out whole (warn), or applies to the layers "
            "that it happens to fit (apply_what_fits)."
        )
        optional = AnySlot(
            clip=("CLIP", {"tooltip": "Connect it to apply the files' text-encoder layers too."}),
            on_mismatch=(list(ON_MISMATCH), {"default": ON_MISMATCH[0], "tooltip": mismatch}),
        )
        for number in range(1, DECLARED_SLOTS + 1):
            optional[f"lora_{number}"] = (files, {"default": EMPTY, "tooltip": "A file in models/loras."})
            optional[f"strength_{number}"] = ("FLOAT", {**STRENGTH, "tooltip": "1 is as trained; 0 skips the file."})
        optional["lora_stack"] = ("LORA_STACK", {"tooltip": "LoRAs listed by another node. They apply first."})
        mode = (
            "For all of this model's LoRAs. branch runs them beside the weights: exact on int8, fp8 and GGUF, and a "
            "new strength is instant. merge writes them into the weights, as ComfyUI does. auto picks for each layer."
        )
        optional["lora_mode"] = (list(LORA_MODES), {"default": LORA_MODES[0], "tooltip": mode})
        return {
            "required": {"model": ("MODEL", {"tooltip": "The model to apply the LoRAs to, in the slots' order."})},
            "optional": optional,
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    @classmethod
    def VALIDATE_INPUTS(cls, on_mismatch: str | None = None, lora_mode: str | None = None, **inputs: Any) -> bool | str:
        """Linked inputs are `None` here, and are checked when the node runs."""
        try:
            _check_choices(on_mismatch or ON_MISMATCH[0], lora_mode or LORA_MODES[0])
            _known_slots(inputs)
        except InputError as error:
            validation.blame(error.name)
            return str(error)
        return True

    @classmethod
    def IS_CHANGED(cls, lora_mode: str | None = None, **inputs: Any) -> str:
        if native.problem():
            return ""
        from lorasafe.comfyui.lora.lora_files import stamp

        paths: list[str | None] = [slot.path for slot in _known_slots(inputs)]
        if any(value is None and name.startswith(("lora_", "enabled_", "clip_")) for name, value in inputs.items()):
            # What is linked is not known yet, so any file may be the one.
            paths = [folder_paths.get_full_path("loras", name) for name in folder_paths.get_filename_list("loras")]
        return hashlib.sha256(ascii([stamp(path) for path in paths if path]).encode()).hexdigest()

    def apply(
        self,
        model: Any,
        clip: Any | None = None,
        on_mismatch: str = ON_MISMATCH[0],
        unique_id: str | None = None,
        lora_stack: Any = None,
        lora_mode: str = LORA_MODES[0],
        **inputs: Any,
    ) -> tuple[Any, Any | None, str]:
        _check_choices(on_mismatch, lora_mode)
        filled = slots.active({name: value for name, value in inputs.items() if value is not None}, lora_stack)
        if not filled:
            self._held = []
            editor.show(unique_id, "No LoRA selected.")
            if lora_mode != "auto":  # It is meant for other loaders' LoRAs.
                model = _with_mode(model.clone(), lora_mode, unique_id)
            return model, clip, "No LoRA selected."
        if problem := native.problem():
            raise RuntimeError(problem)

        from lorasafe.comfyui.lora.stacking import StackedModels

        stack = StackedModels(model, clip, filled, on_mismatch)
        self._held = stack.files
        _with_mode(stack.model, lora_mode, unique_id)
        warnings = [editor.WARNING + warning for warning in stack.warnings]
        editor.show(unique_id, "\n".join([stack.headline(), *warnings, *stack.lines]))
        return stack.model, stack.clip, "\n".join(stack.lines)


def _with_mode(clone: Patcher, lora_mode: str, node: str | None) -> Any:
    """Has runs of `clone` apply its LoRAs in this mode. `auto` keeps the choice of a stack node upstream."""
    from lorasafe.comfyui.sampling import session
    from lorasafe.comfyui.sampling.request import request

    mode = request(clone).stack_mode if lora_mode == "auto" else lora_mode
    session.attach(clone, node=node, topic="loras", stack_mode=mode)
    return clone


def _known_slots(inputs: dict[str, Any]) -> list[slots.Slot]:
    """The active slots, as far as they are known before the node runs."""
    own = {name: value for name, value in inputs.items() if SLOT_LIKE.match(name)}
    return slots.active(own, own.pop("lora_stack", None))


def _check_choices(on_mismatch: str, lora_mode: str) -> None:
    for name, value, choices in (("on_mismatch", on_mismatch, ON_MISMATCH), ("lora_mode", lora_mode, LORA_MODES)):
        if value not in choices:
            raise InputError(name, f"{value!r} is not a choice. Pick one of {', '.join(choices)}.")
