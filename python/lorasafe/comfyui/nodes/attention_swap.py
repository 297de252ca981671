"""`AttentionSwap_LoRASafe`."""

from __future__ import annotations

from typing import Any

from lorasafe.comfyui.internals.clones import clone_whole
from lorasafe.comfyui.nodes import CATEGORY

_TOOLTIP = (
    "auto times the exact back ends on the first call of each size, checks them and keeps the fastest. sage and "
    "comfy_kitchen_int8 are lossy, and run only when picked. Calls that a back end cannot serve go to the previous "
    "attention."
)


class AttentionSwapLoRASafe:
    CATEGORY = CATEGORY
    DESCRIPTION = "Runs this model's attention on another back end, with or without the compile node."
    SEARCH_ALIASES = ("sage attention", "flash attention", "fast attention", "speed")
    FUNCTION = "apply"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The same model with the chosen attention. Other branches keep theirs.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        from lorasafe.engine.attention import kernels

        return {
            "required": {
                "model": ("MODEL", {"tooltip": "Other attention patches may come before or after this node."}),
                "attention": (["auto", *kernels.available()], {"default": "auto", "tooltip": _TOOLTIP}),
            },
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    @classmethod
    def VALIDATE_INPUTS(cls, attention: str | None = None) -> bool | str:
        """Replaces the server's "not in list", which names no remedy. A linked input has no value yet."""
        return attention is None or _problem_with(attention) or True

    def apply(self, model: Any, attention: str = "auto", unique_id: str | None = None) -> tuple[Any]:
        if problem := _problem_with(attention):
            raise ValueError(problem)
        from lorasafe.comfyui.sampling.attention import attach

        clone = clone_whole(model)
        attach(clone, attention, unique_id)
        return (clone,)


def _problem_with(attention: str) -> str | None:
    from lorasafe import native
    from lorasafe.engine.attention import kernels

    return native.problem() or kernels.problem_with(attention)
