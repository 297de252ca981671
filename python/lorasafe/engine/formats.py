"""The formats of weights. `WeightFormat` in `rust/core/src/dtype.rs` mirrors them."""

import functools
from typing import Literal, NamedTuple

import torch

from lorasafe.engine.tensors import DTYPE_NAMES


class WeightFormat(NamedTuple):
    kind: Literal["float", "int8", "gguf", "other"]
    """Our kernels read the first three."""
    name: str
    """As torch, GGUF or ComfyUI has it."""
    block_values: int = 1
    block_bytes: int = 1
    """A block of int8 is one group of its rotation."""


@functools.cache
def int8(group: int | None) -> WeightFormat:
    """Codes that were rotated in groups of `group` inputs, or not at all."""
    return WeightFormat("int8", f"int8_convrot_{group}", group, group) if group else WeightFormat("int8", "int8")


@functools.cache
def gguf() -> dict[str, WeightFormat]:
    """The block formats that our kernels read, by name."""
    from lorasafe import _native  # The torch engine does without it.

    return {name: WeightFormat("gguf", name, *block) for name, *block in _native.gguf_formats()}


FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2)
OF_DTYPE = {dtype: WeightFormat("float" if dtype in FLOATS else "other", name) for dtype, name in DTYPE_NAMES.items()}
