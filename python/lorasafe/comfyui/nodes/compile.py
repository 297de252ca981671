"""`TorchCompileModel_LoRASafe`."""

from __future__ import annotations

import dataclasses
from typing import Any

from lorasafe.comfyui.nodes import CATEGORY
from lorasafe.settings import CHOICES, CompileSettings

_REQUIRED = ("backend", "mode", "fullgraph", "dynamic")
_FIRST = ("engine", "lora_mode", "matmul")
"""The editor shows these, and folds the others away."""
_TOOLTIPS = {
    "backend": "inductor works everywhere. cudagraphs also replays the qkv layers from CUDA graphs. "
    "cudagraphs and nvfuser need an NVIDIA GPU.",
    "mode": "torch.compile's mode. On the Rust engine, max-autotune searches longer for the fastest way.",
    "fullgraph": "Stop with an error, naming the block and the reason, instead of letting ComfyUI run a part "
    "that cannot be fused.",
    "dynamic": "torch.compile's flag for changing sizes. The Rust engine takes any size without it.",
    "disable_cudagraphs": "With inductor: turn this off to use CUDA graphs. They hold the qkv layers only.",
    "compile_transformer_only": "Fuse only attention's layers, not the MLPs. "
    "On torch.compile: those layers of Flux, and each transformer block of any other model.",
    "debug_torch_logs": "Print how each layer runs, or on the torch engine, torch's compile logs. "
    "A TORCH_LOGS that is already set wins.",
    "skip_dynamic_cudagraphs": "Capture no CUDA graph while sizes or weight addresses keep changing.",
    "allow_flux_inferred_targets": "With compile_transformer_only: add the MLP layers, and layers found by pattern "
    "in Flux variants. Ignored while CUDA graphs are on.",
    "fallback_to_full_model_if_no_targets": "If compile_transformer_only finds nothing to compile: compile the "
    "whole model, instead of skipping with a warning.",
    "engine": "auto uses our fused kernels for the models that they cover, on a CPU or NVIDIA GPU, and "
    "torch.compile, where it can run, for the rest. rust and torch stop with an error where they cannot run.",
    "lora_mode": "branch runs LoRAs beside the weights: exact on int8, fp8 and GGUF, and a new strength is "
    "instant. merge folds them in once. auto picks for each layer.",
    "matmul": "as_loaded keeps the precision that ComfyUI would use. fp8 (RTX 40 and later) and int8 "
    "(RTX 20 and later, or a CPU) are faster and lossy. Loading the model as int8 spares quantising it on every step.",
}


class TorchCompileModelLoRASafe:
    CATEGORY = CATEGORY
    DESCRIPTION = "Speeds up a model with fused kernels and keeps every LoRA and patch, before or after this node."
    SEARCH_ALIASES = ("speed", "speed up", "fast", "faster", "accelerate", "optimize", "torch compile")
    FUNCTION = "apply"
    RETURN_TYPES = ("MODEL",)
    OUTPUT_TOOLTIPS = ("The same model, to be run through the chosen engine.",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, Any]]:
        inputs: dict[str, dict[str, Any]] = {
            "required": {
                "model": ("MODEL", {"tooltip": "LoRAs and other patches may come before or after this node."})
            },
            "optional": {},
            "hidden": {"unique_id": "UNIQUE_ID"},
        }
        for field in dataclasses.fields(CompileSettings):
            kind = list(CHOICES[field.name]) if field.name in CHOICES else "BOOLEAN"
            options = {"default": field.default, "tooltip": _TOOLTIPS[field.name], "advanced": field.name not in _FIRST}
            inputs["required" if field.name in _REQUIRED else "optional"][field.name] = (kind, options)
        return inputs

    def apply(self, model: Any, *values: Any, unique_id: str | None = None, **inputs: Any) -> tuple[Any]:
        from lorasafe.comfyui.sampling import engines

        return (engines.compiled(model, CompileSettings(*values, **inputs), unique_id),)
