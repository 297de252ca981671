"""The methods of ComfyUI's models that we wrap for the length of a run, since it offers no wrapper that serves."""

from __future__ import annotations

from typing import Any

APPLY_MODEL = "apply_model"
"""Of `BaseModel`: one call of the model. A wrapper in the options is lost if another node rewrites them."""
INNER_APPLY_MODEL = "_apply_model"
"""The same, inside every node's wrappers. It takes x, t, the concatenated latent, the text, control and options."""
EXTRA_CONDS = "extra_conds"
"""Of `BaseModel`: prepares a prompt before the first step. Some models run layers of their own there."""
MEMORY_REQUIRED = "memory_required"
"""Of `BaseModel`: the estimate by which ComfyUI decides how much of the model to load."""
PROCESS_TOKENS = "process_tokens"
"""Of a text encoder. It takes the tokens, and the device to put their embeddings on."""


def inside_wrappers(diffusion_model: Any) -> str:
    """The method that does the model's work. Its `forward` first runs other nodes' wrappers, such as EasyCache."""
    return "_forward" if hasattr(diffusion_model, "_forward") and "forward" not in vars(diffusion_model) else "forward"


def has_its_own_loop(diffusion_model: Any) -> bool:
    """Whether the code that calls the blocks is ComfyUI's, and not a pack's."""
    loops = (getattr(diffusion_model, name) for name in ("_forward", "forward_orig") if hasattr(diffusion_model, name))
    return all(getattr(loop, "__globals__", {}).get("__name__", "").startswith("comfy.ldm.") for loop in loops)
