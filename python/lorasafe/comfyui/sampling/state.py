"""The states of a sampling run: how far it has come, and who has its model at the moment."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from lorasafe.comfyui.internals import patcher_calls
from lorasafe.comfyui.internals.protocols import Patcher


class Phase(Enum):
    """A run passes through these once, in this order."""

    LOADING = auto()
    """Its patches are split into ours and ComfyUI's, and ComfyUI loads the model. A placement is planned now."""
    PREPARING = auto()
    """Our patches are installed on the loaded model, and ComfyUI prepares the prompts."""
    SAMPLING = auto()
    """The model has been called."""
    ENDED = auto()
    """The model is as it was. Wrappers of ours that other code has kept do nothing."""


class Owner(Enum):
    """Who has the model. All clones of a MODEL share it, and any node may load one of them at any moment."""

    RUN = auto()
    """Our patches are installed, and blocks are fused."""
    RELOADED = auto()
    """Another node has loaded the user's MODEL, with its LoRAs merged. Only hooks are still ours to apply."""
    PATCHER = auto()
    """A patcher is at work on the weights, and must find nothing of ours."""
    OTHER = auto()
    """Another clone is being sampled, or the run has ended."""

    @property
    def is_sampled(self) -> bool:
        """Whether a call of the model now belongs to this run."""
        return self in (Owner.RUN, Owner.RELOADED)


class Ownership:
    """Follows the patchers that load the model `base`, from the moment that the run's own has."""

    def __init__(self, base: Any, is_ours: Callable[[Any], bool], has_patches: bool) -> None:
        self._base, self._is_ours, self._has_patches = base, is_ours, has_patches
        self._loaded_uuid = base.current_weight_patches_uuid
        self._patchers_at_work = 0
        self.other_loader: Any = None
        """The patcher that loaded the model last, unless it is ours."""

    def owner(self) -> Owner:
        if self._base is None:
            return Owner.OTHER
        if self._patchers_at_work:
            return Owner.PATCHER
        if self.other_loader is None:
            return Owner.RUN
        sampled = self._base.current_patcher
        if sampled is not None and not self._is_ours(sampled):
            return Owner.OTHER
        return Owner.RELOADED if self.was_reloaded() else Owner.RUN

    def was_reloaded(self) -> bool:
        """Whether the weights have another patcher's patches in them, where we have some of our own to add."""
        changed = self._base.current_weight_patches_uuid not in (None, self._loaded_uuid)
        return changed and self.other_loader is not None and self._has_patches

    @contextmanager
    def patcher_at_work(self, patcher: Patcher, method: str) -> Iterator[None]:
        works = method != "pre_run"  # That only says who samples, and its callbacks may call the model.
        self._patchers_at_work += works
        try:
            yield
        finally:
            self._patchers_at_work -= works
            if not self._patchers_at_work and method in patcher_calls.LOADS:
                self.other_loader = None if self._is_ours(patcher) else patcher

    def end(self) -> None:
        self._base = self.other_loader = None
