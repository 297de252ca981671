"""The devices that exist, and what a placement may have of each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import comfy.model_management as management
import torch

from lorasafe import _native
from lorasafe.comfyui.internals.editor import PlacementInputError
from lorasafe.comfyui.internals.loaded_models import reclaimable_bytes
from lorasafe.comfyui.internals.places import RAM
from lorasafe.engine.placement import Budget

NODE = "Placement (LoRA-Safe)"
ALLOCATOR_SLACK = 512 << 20
"""Kept free beyond ComfyUI's reserve: a plan counts tensors, and the allocator holds gaps between them."""
WORKSPACE_BYTES = 96 << 20
"""What cuBLAS, cuBLASLt and cuDNN keep on a GPU."""


def devices() -> list[torch.device]:
    """ComfyUI's own device first."""
    main = management.get_torch_device()
    if main.type not in ("cuda", "xpu"):
        return [RAM] if main.type == "cpu" else []
    others = (torch.device(main.type, index) for index in range(torch.get_device_module(main).device_count()))
    return list(dict.fromkeys([main, *others]))


def workspace_bytes(device: torch.device) -> int:
    return 0 if device.type == "cpu" else WORKSPACE_BYTES


def _available(device: torch.device) -> int:
    """What is free, or held by models that ComfyUI would unload, less the reserve."""
    if device == RAM:
        return int(management.get_total_memory(device))
    reserve = 0 if device.type == "cpu" else management.extra_reserved_memory() + ALLOCATOR_SLACK
    return int(management.get_free_memory(device) + reclaimable_bytes(device) - reserve)


@contextmanager
def blaming(node_input: str) -> Iterator[None]:
    """Names the node input in the errors that Rust raises about its text."""
    try:
        yield
    except ValueError as error:
        raise PlacementInputError(f"{NODE}, {node_input}: {error}") from None


class Budgets:
    """The node's `budgets`. The devices are settled at once, and their sizes anew for each run."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.present = devices()
        if not self.present:
            raise ValueError(f"{NODE} needs a GPU with its own memory, or a CPU. Remove the node.")
        self.devices = [torch.device(budget.device) for budget in self.resolve({})]

    def available(self, others: int = 0) -> dict[str, int]:
        """The most that each device's budget can be now, when `others` bytes of the first one go to other models."""
        first = self.devices[0]
        return {str(device): max(_available(device) - others * (device == first), 0) for device in self.devices}

    def resolve(self, available: Mapping[str, int]) -> list[Budget]:
        """Each device's budget."""

        def measure(device: torch.device) -> tuple[str, int, int]:
            if str(device) not in available:  # Asking a GPU costs a CUDA context on it.
                return str(device), 0, 0
            return str(device), int(management.get_total_memory(device)), available[str(device)]

        with blaming("budgets"):
            resolved = _native.resolve_budgets(self.text, [measure(device) for device in self.present])
        return [Budget(*fields) for fields in resolved]

    def of(self, device: torch.device) -> tuple[Budget, int]:
        """The budget of `device` and what is available, which is its budget where the text gives it none."""
        most = max(_available(device), 0)
        given = (budget for budget in self.resolve({str(device): most}) if budget.device == str(device))
        return next(given, Budget(str(device), most)), most
