"""What we need to know of torch's types. This module loads without the native one."""

from typing import Any

import torch
from torch import Tensor

DTYPE_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in vars(torch).values() if type(dtype) is torch.dtype}
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
"""A subclass may report a dtype or shape that its memory does not have."""


def stored_parameters(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own `_parameters`. During a run, that attribute gives other code a weight with its LoRAs."""
    return getattr(module._parameters, "stored", module._parameters)


def stored_weight(layer: torch.nn.Module) -> Tensor:
    return stored_parameters(layer).get("weight")  # type: ignore[return-value]
