"""A place for each module of a tree, and what ComfyUI's loading allows of a module."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from lorasafe.engine.placement import Share
from lorasafe.engine.placement.routing import Stop
from lorasafe.engine.placement.streaming import parts
from lorasafe.engine.tensors import PLAIN_TENSORS

RAM = torch.device("cpu")


def can_stream(module: nn.Module) -> bool:
    """Whether it has a matrix that ComfyUI can leave in RAM and patch on each call."""
    weight = module._parameters.get("weight")
    return hasattr(module, "comfy_cast_weights") and weight is not None and weight.ndim >= 2


def stored_bytes(tensor: Tensor) -> int:
    return sum(part.nbytes for part in parts(tensor).values())


def placed_dtype(module: nn.Module, name: str, tensor: Tensor) -> torch.dtype:
    """The dtype that a parameter gets when it is taken from dynamic VRAM, whose loader leaves it in the file's."""
    dtype = getattr(module, f"{name}_comfy_model_dtype", None) or tensor.dtype
    converts = dtype.itemsize < tensor.itemsize or not hasattr(module, "comfy_cast_weights")
    return dtype if converts and type(tensor) in PLAIN_TENSORS else tensor.dtype


@dataclass
class ModulePlaces:
    """Modules are named by their paths from the patcher's model. One that is not named goes with its parent."""

    places: dict[str, tuple[torch.device, bool]] = field(default_factory=dict)
    """The device, and whether the weights are streamed to it."""
    peaks: dict[torch.device, int] = field(default_factory=dict, compare=False)
    spare: dict[torch.device, int] = field(default_factory=dict, compare=False)
    """What each device's peak leaves of its budget."""

    def add(self, share: Share, device: torch.device, budget: int, prefix: str = "") -> None:
        self.peaks[device], self.spare[device] = share.peak_bytes, budget - share.peak_bytes
        self.places |= {prefix + name: (device, False) for name in share.resident}
        self.places |= {prefix + name: (device, True) for name in share.streamed}

    def on_one_device(self) -> ModulePlaces:
        """This layout, with the blocks of other devices streamed to the first. It needs none of our routing."""
        home = self.places[""][0]
        places = {path: (home, streamed or device != home) for path, (device, streamed) in self.places.items()}
        return ModulePlaces(places, {home: self.peaks[home]}, {home: self.spare[home]})

    def place(self, path: str) -> tuple[torch.device, bool]:
        while path not in self.places:
            path = path.rpartition(".")[0]
        return self.places[path]

    def stop(self, model: nn.Module, path: str) -> Stop:
        module = model.get_submodule(path)
        device, streamed = self.place(path)
        return Stop(module, device, [layer for layer in module.modules() if can_stream(layer)] if streamed else ())
