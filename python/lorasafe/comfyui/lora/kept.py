"""Keeps a model's packed factors on its device from one run to the next, so that a new strength uploads only scales."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from lorasafe.comfyui.internals.loaded_models import LoadedData
from lorasafe.engine.branch import Stack

_ATTRIBUTE = "lorasafe_kept_factors"
"""On the base model, which all clones share. The factors go when it does."""


def keep(base: Any, device: torch.device, stacks: Mapping[str, Stack]) -> None:
    inherit(base, {})  # Frees the factors of any run that a sampler made in the middle of this one.
    kept = {path: stack.kept() for path, stack in stacks.items() if stack.groups}
    if size := sum(factors.nbytes() for factors in kept.values()):
        vars(base)[_ATTRIBUTE] = LoadedData(kept, size, device)


def inherit(base: Any, stacks: Mapping[str, Stack]) -> int:
    """Gives each unchanged stack its factors, and frees the rest. Returns how many bytes are already in place."""
    loaded = vars(base).pop(_ATTRIBUTE, None)
    kept = loaded.leave() if loaded else {}
    return sum(factors.nbytes() for path, factors in kept.items() if path in stacks and stacks[path].inherit(factors))
