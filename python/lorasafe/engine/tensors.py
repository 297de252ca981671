"""What we need to know of torch's types. This module loads without the native one."""

import torch
from torch import Tensor

DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype}
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
"""A subclass may report a dtype or shape that its memory does not have."""


def stored_weight(layer: torch.nn.Module) -> Tensor:
    """The layer's own weight. During a run, its `weight` and `_parameters` give other code one with its LoRAs."""
    return dict.get(layer._parameters, "weight")  # type: ignore[arg-type, return-value]


def stored_parameters(module: torch.nn.Module) -> list[tuple[str, Tensor]]:
    """The same for all of a module's own parameters, by name."""
    return [(name, value) for name, value in dict.items(module._parameters) if value is not None]
