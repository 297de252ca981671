"""Borrows a norm's weight or bias."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from lorasafe.comfyui.internals import casting
from lorasafe.comfyui.weights.layouts import plain


def norm_vector(norm: Any, name: str, x: Tensor) -> Tensor:
    """The norm's `weight` or `bias`, on the device and in the dtype of `x`. Some norms call their weight `scale`."""
    parameters = norm._parameters
    if "scale" in parameters:
        return plain(parameters["scale"]).to(x.device, x.dtype)
    stored = parameters[name]
    if stored.device == x.device and not getattr(norm, f"{name}_function"):
        return plain(stored) if stored.dtype is x.dtype else plain(stored).to(x.dtype)
    # An affine norm is cast for each of its two parts, and any norm again if its block then falls back.
    with casting.repeatable(norm), casting.cast(norm, x) as (weight, bias):
        return plain(weight if name == "weight" else bias).clone()  # ComfyUI reuses its buffers for the next module.
