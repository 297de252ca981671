"""ComfyUI's int8 layout and its ConvRot, in torch. `Rotation` in `rust/core/src/dtype.rs` defines the rotation."""

from __future__ import annotations

import torch
from torch import Tensor


def rotated(rows: Tensor, group: int) -> Tensor:
    """`rows` with each `group` values of the last axis rotated, in its own dtype. Rotating twice changes nothing."""
    stride = 1
    while stride < group:
        fours = rows.unflatten(-1, (-1, 4, stride))
        rows = (fours.sum(-2, keepdim=True) / 2 - fours.flip(-2)).flatten(-3)
        stride *= 4
    return rows


def int8_fault(codes: Tensor, scale: Tensor | None, group: int | None, shape: tuple[int, int]) -> str | None:
    """Why these are not the codes and scales of a weight of `shape`."""
    outputs, inputs = shape
    if codes.dtype != torch.int8 or codes.shape != shape:
        return f"{codes.dtype} codes of shape {list(codes.shape)}, in a layer of {list(shape)}"
    if scale is None:
        return "no scale"
    if scale.numel() not in (1, outputs):
        return f"a scale of shape {list(scale.shape)}, for {outputs} outputs"
    if group is not None and (group < 4 or group != 4 ** (group.bit_length() // 2)):
        return f"a rotation group of {group}, which is no power of 4"
    if group is not None and inputs % group:
        return f"a rotation group of {group}, which does not divide {inputs} inputs"
    return None
