"""A module tree as the planner sees it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lorasafe.comfyui.internals import bypass
from lorasafe.comfyui.internals.placed_patcher import Placed
from lorasafe.comfyui.internals.places import can_stream, placed_dtype, stored_bytes
from lorasafe.engine.placement.streaming import parts
from lorasafe.engine.tensors import PLAIN_TENSORS


def describe(
    patcher: Placed, root: str, compute: torch.dtype, stacks: Mapping[str, Mapping[str, int]]
) -> Iterator[dict[str, Any]]:
    """The parameters under the module `root`, named from there. `stacks` has what LoRAs add, by layer."""
    patched = {*patcher.patches, *patcher.weight_wrapper_patches}.union(*patcher.hook_patches.values())
    bypassed = Counter[nn.Module]()
    for hook in bypass.hooks(patcher):
        bypassed[hook.module] += bypass.factor_bytes(hook)
    for path, module in patcher.get_model_object(root).named_modules():
        for name, tensor in module.named_parameters(prefix=path, recurse=False):
            matrix = name.endswith(".weight") and hasattr(module, "in_features")
            dtype = placed_dtype(module, name.rpartition(".")[2], tensor) if patcher.dynamic_source else tensor.dtype
            added = dict(stacks.get(path, {})) if matrix else {}
            if matrix and bypassed[module]:
                added["patch_bytes"] = added.get("patch_bytes", 0) + bypassed[module]
            yield {
                "name": name,
                "shape": [module.out_features, module.in_features] if matrix else list(tensor.shape),
                "bytes": stored_bytes(tensor) if dtype == tensor.dtype else tensor.numel() * dtype.itemsize,
                "stays": not can_stream(module),
                "widened": dtype != compute or type(tensor) not in PLAIN_TENSORS,
                "int8": matrix and stored_bytes(tensor) >= tensor.numel() and _has_int8_codes(tensor),
                "patched": f"{root}.{name}" in patched,
                **added,
            }


def _has_int8_codes(tensor: Tensor) -> bool:
    return any(part.dtype == torch.int8 for part in parts(tensor).values())
