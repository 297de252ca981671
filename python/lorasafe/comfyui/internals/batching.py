"""ComfyUI's joining of prompts into one batch, which it does when its estimate of their memory is under what is free.

The result can depend on it: NAG, for one, acts only when the positive and the negative prompt share a batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import comfy.samplers
from comfy.patcher_extension import WrappersMP, get_all_wrappers

from lorasafe.comfyui.internals.protocols import Patcher
from lorasafe.comfyui.internals.swaps import install


def most_prompts(guider: Any, conds: Mapping[str, Sequence[Any]], model_options: Mapping[str, Any]) -> int:
    """The most that one call of the model can get. At a cfg of 1, ComfyUI's own guider leaves out the negative ones."""
    plain = type(guider) is comfy.samplers.CFGGuider and not always_runs_the_negative(model_options)
    skipped = "negative" if plain and math.isclose(guider.cfg, 1.0) else None
    return max(1, sum(len(group) for name, group in conds.items() if name != skipped))


def always_runs_the_negative(model_options: Mapping[str, Any]) -> bool:
    """Whether a node has asked for the negative prompt even at a cfg of 1, as NAG does."""
    return bool(model_options.get("disable_cfg1_optimization"))


def is_watched(patcher: Patcher, model_options: Mapping[str, Any]) -> bool:
    """Whether another node's code runs inside a call of the model, and so sees which prompts are in it."""
    options = model_options["transformer_options"]
    kinds = (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
    code = [wrapper for kind in kinds for wrapper in get_all_wrappers(kind, options)]
    code += [model_options.get("model_function_wrapper"), options.get("optimized_attention_override")]
    code += [patch for name, patch in patcher.object_patches.items() if name.startswith("diffusion_model")]
    foreign = any(callable(each) and not _is_ours(each) for each in code)
    return foreign or any(any(options.get(name, {}).values()) for name in ("patches", "patches_replace"))


def _is_ours(function: Any) -> bool:
    return str(getattr(getattr(function, "func", function), "__module__", "")).startswith("lorasafe.")


def limit(undo: ExitStack, patcher: Patcher, batch: int, refused: Callable[[int], None]) -> None:
    """Until `undo` closes, prompts are joined up to `batch` images, whatever is free.

    `refused` is told the size of each larger batch that ComfyUI asks for.
    """
    base, estimate = patcher.model, patcher.model.memory_required

    def memory_required(input_shape: Sequence[int], *args: Any, **kwargs: Any) -> float:
        if base.current_patcher is not patcher:  # A sampler may run a sibling in the middle of our run.
            return estimate(input_shape, *args, **kwargs)
        if input_shape[0] <= batch:
            return 0
        refused(input_shape[0])
        return math.inf

    install(undo, base, "memory_required", memory_required)
