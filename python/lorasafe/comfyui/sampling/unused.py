"""Finds the patched layers that a run never used although their block ran.

A ComfyUI that we have not seen, or another node, may multiply by a weight in a way that we cannot intercept. The
layer's LoRAs are then lost, and this is how the user learns of it.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack

from torch import nn

from lorasafe.comfyui.internals.swaps import notice_calls

_OPTIONAL = ("^llm_cond_proj$", "^ref_image_patch_embedder$", "^music_projection$")
"""Layers that Ideogram 4, OmniGen2 and WanDancer run only for a prompt, a reference and music."""


def remedy(dynamic_vram: bool) -> str:
    """Under dynamic VRAM, code that reads a weight itself loses even a merged LoRA, as it does in plain ComfyUI."""
    action = "start ComfyUI with --disable-dynamic-vram" if dynamic_vram else "set lora_mode to merge"
    return f"the block around it did, so other code may have gone around the LoRA. If the image lacks it, {action}"


class Blocks:
    """The block around each patched layer of `model`, and which of those have been called."""

    def __init__(self, model: nn.Module, paths: Iterable[str], optional: Sequence[str]) -> None:
        """`optional` has a regular expression for each group of layers that a block may leave out together."""
        self._model, self._optional = model, (*optional, *_OPTIONAL)
        self._layers: dict[str, list[str]] = {}
        for path in paths:
            self._layers.setdefault(self._block_of(path), []).append(path)
        self.called: set[str] = set()
        """The model itself counts as the block with an empty path."""

    def watch(self, undo: ExitStack) -> None:
        """Notes the calls of blocks. Without this, a block has run only if one of its patched layers was used."""
        for path in filter(None, self._layers):
            notice_calls(undo, self._model.get_submodule(path), self.called, path)

    def unused(self, used: Collection[str]) -> list[str]:
        found: list[str] = []
        for block, paths in self._layers.items():
            idle = {path for path in paths if path not in used}
            if block in self.called or len(idle) < len(paths):
                groups = [{path for path in paths if re.search(pattern, path)} for pattern in self._optional]
                found += idle.difference(*(group for group in groups if group <= idle))
        return found

    def _block_of(self, path: str) -> str:
        """The nearest module around the layer that is in a list of its like. Failing that, the outermost one."""
        names = path.split(".")[:-1]
        for length in range(len(names), 0, -1):
            parent = self._model.get_submodule(".".join(names[: length - 1]))
            if isinstance(parent, nn.ModuleList | nn.ModuleDict) and len(set(map(type, parent.children()))) == 1:
                return ".".join(names[:length])
        return ".".join(names[:1])
