"""ComfyUI's `QuantizedTensor`, which reports a dtype that its memory does not have, and the layer that holds one."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import comfy.ops
import comfy.quant_ops
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from lorasafe.comfyui.internals.casting import REQUANTISES
from lorasafe.comfyui.internals.protocols import Linear
from lorasafe.comfyui.internals.swaps import install

INT8_FORMAT = "int8_tensorwise"
HAS_INT8 = INT8_FORMAT in comfy.quant_ops.QUANT_ALGOS
FULL_PRECISION = "full_precision_matrix_mult"
"""The entry of a layer's `comfy_quant` that asks for its input to stay unquantised."""
INT8_LAYOUT = "TensorWiseINT8Layout"
FP8_LAYOUTS = ("TensorCoreFP8Layout", "TensorCoreFP8E4M3Layout", "TensorCoreFP8E5M2Layout")
_INT8_SETTINGS = {"scale", "orig_dtype", "orig_shape", "is_weight", "convrot", "convrot_groupsize"}


def codes_and_scale(weight: Any) -> tuple[Tensor, Tensor | None]:
    return weight._qdata, weight._params.scale if hasattr(weight, "_params") else weight._layout_params["scale"]


def values(weight: Any, dtype: torch.dtype) -> Tensor:
    """The weight's values in a new tensor of `dtype`, not first rounded to the dtype that it reports."""
    if hasattr(weight, "_params"):
        settings: dict[str, Any] = {"orig_dtype": dtype}
        if weight._layout_cls == INT8_LAYOUT and weight._params.scale.numel() > 1:
            # ComfyUI's matmul reads a flat vector as a scale per output, but its `dequantize` as one per input.
            settings["scale"] = weight._params.scale.reshape(-1, 1)
        weight = QuantizedTensor(weight._qdata, weight._layout_cls, dataclasses.replace(weight._params, **settings))
    return weight.dequantize().to(dtype)


def int8_group(weight: Any) -> int | None:
    """The size of the groups in which an int8 weight was rotated, or `None` if it was not."""
    return weight._params.convrot_groupsize if weight._params.convrot else None


def unknown_int8_setting(weight: Any) -> str | None:
    """The name of a setting that may change what the codes mean, such as `transposed` or one of a newer ComfyUI."""
    fields = (field for field in dataclasses.fields(weight._params) if field.name not in _INT8_SETTINGS)
    return next((field.name for field in fields if getattr(weight._params, field.name) != field.default), None)


def widens(layer: Linear) -> bool:
    """Whether the layer widens its weight, whatever its format, and so leaves its input unquantised."""
    return bool(layer.weight_function or getattr(layer, "comfy_force_cast_weights", False))


def multiplies_in_fp8(layer: Linear) -> bool:
    wide = layer._full_precision_mm or widens(layer)
    if not REQUANTISES:  # ComfyUI versions this old quantise only inputs for which the file has a scale.
        wide = wide or layer.comfy_cast_weights or getattr(layer, "input_scale", None) is None
    return getattr(layer, "layout_type", None) in FP8_LAYOUTS and not wide


def leave_input_unquantised(undo: ExitStack, layer: Linear) -> bool:
    """Until `undo` closes. It acts only on a mixed-precision layer that multiplies in fp8, and says if it did."""
    quantises = "_full_precision_mm" in vars(layer) and multiplies_in_fp8(layer)
    if quantises:
        install(undo, layer, "_full_precision_mm", True)
    return quantises


def int8_linear(x: Tensor, codes: Tensor, scale: Tensor, bias: Tensor | None, group: int) -> Tensor:
    """ComfyUI's own int8 matmul. It needs `HAS_INT8`."""
    return comfy.quant_ops.ck.int8_linear(x.contiguous(), codes, scale, bias, x.dtype, group > 1, group)


def described(settings: Mapping[str, Any]) -> Tensor:
    """A layer's `comfy_quant` tensor."""
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def experts_class(dtype: torch.dtype) -> Any:
    """ComfyUI's layer for a mixture of experts, which only its mixed-precision operations have."""
    return comfy.ops.mixed_precision_ops({}, dtype, full_precision_mm=True).MoEExperts


def loaded_layer(tensors: Mapping[str, Tensor], settings: Mapping[str, Any], outputs: int, inputs: int) -> Any:
    """ComfyUI's layer for one layer of a file: its `weight` and scales, and the `settings` in its `comfy_quant`."""
    layer = comfy.ops.mixed_precision_ops({}, torch.float32).Linear(inputs, outputs, bias=False)
    layer.load_state_dict({**tensors, "comfy_quant": described(settings)}, strict=False)
    return layer


def is_full_precision_int8(layer: Linear) -> bool:
    """Whether ComfyUI leaves this int8 layer's input unquantised, because its file or the device asks for that."""
    return bool(layer._full_precision_mm) and obeys_full_precision_on_int8()


@functools.cache
def obeys_full_precision_on_int8() -> bool:
    """Whether `FULL_PRECISION` has any effect on an int8 layer. 0.33 ignores it there, and later versions do not.

    A tiny layer is tried: quantising its input would round the 1 beside the 1000 to 0.
    """
    if not HAS_INT8:
        return True
    tensors = {"weight": torch.eye(32, dtype=torch.int8), "weight_scale": torch.ones(())}
    layer = loaded_layer(tensors, {"format": INT8_FORMAT, FULL_PRECISION: True}, 32, 32)
    with torch.no_grad():
        return bool(layer(torch.tensor([[1000.0, 1.0] * 16]))[0, 1])
