"""The LoRAs of ComfyUI's bypass loader, which wrap a layer's `forward` and keep their own factors."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import torch

from lorasafe.comfyui.internals.protocols import Patcher
from lorasafe.comfyui.internals.swaps import install


def hooks(patcher: Patcher) -> Iterator[Any]:
    """Each has a `module` and an `adapter`. Only the closure of an injection knows them before the model loads."""
    for injections in patcher.injections.values():
        for inject in (injection.inject for injection in injections if inspect.isfunction(injection.inject)):
            for captured in inspect.getclosurevars(inject).nonlocals.values():
                if type(captured).__name__ == "BypassInjectionManager":
                    yield from captured.hooks


def factor_bytes(hook: Any) -> int:
    """The most that the hook's factors take, since ComfyUI casts them to the layer's dtype."""
    adapter = hook.adapter
    factors = adapter.parameters() if isinstance(adapter, torch.nn.Module) else adapter.weights
    least = hook.module.weight.dtype.itemsize
    return sum(factor.numel() * max(factor.itemsize, least) for factor in factors if isinstance(factor, torch.Tensor))


def keep_on(undo: ExitStack, hook: Any, device: torch.device) -> None:
    """Each load moves the factors to ComfyUI's main device. Until `undo` closes, they go to `device` instead."""
    move = functools.partial(hook._move_adapter_weights_to_device, device)
    install(undo, hook, "_move_adapter_weights_to_device", lambda _, dtype=None: move(dtype))
