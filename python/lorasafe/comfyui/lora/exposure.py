"""Shows a layer's LoRAs to code that goes around the layer's `forward` and reads its weight.

The stored weight has no LoRAs in it, so such code would lose them in silence. During a run it finds a stand-in instead,
which merges them into a copy when its values are read. Our own code takes the stand-in away while it uses the weight.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from lorasafe.comfyui.host.allocations import lasting_allocations
from lorasafe.comfyui.host.places import RAM
from lorasafe.comfyui.weights.layouts import Layout
from lorasafe.engine.branch import Stack

_ASKS_FORM = {
    *("shape", "size", "ndim", "dim", "numel", "nelement", "__len__", "dtype", "element_size", "itemsize", "nbytes"),
    *("is_floating_point", "requires_grad", "grad_fn", "layout", "is_meta", "is_nested", "is_sparse", "is_quantized"),
}
_ASKS_PLACE = {"device", "is_cuda", "is_cpu", "get_device"}
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class _MergedWeight(Tensor):
    """Has a shape, a dtype and a device. Its values are computed when an operation needs them."""

    exposure: Exposure

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if args and isinstance(args[0], cls):
            if name in _ASKS_FORM:
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if name in _ASKS_PLACE:
                return func(args[0].exposure.stored())
            if name == "data":
                return args[0]
            if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
                raise RuntimeError(
                    f"Another node writes to the weight of {args[0].exposure.path} during sampling, while its LoRAs "
                    "are kept apart from it. Set lora_mode to merge on the stack or compile node."
                )
        return cls.__torch_dispatch__(func, (), args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda weight: weight.exposure.merged(), (args, kwargs or {}))
        return func(*args, **kwargs)


class Exposure:
    """Between `show` and `hide`, other code that reads the weight of `leaf` gets it with `stack` merged in.

    Inside `with exposure:`, the layer has its stored weight again.
    """

    def __init__(
        self,
        path: str,
        leaf: Any,
        layout: Layout,
        stack: Stack,
        inputs: int,
        latest: dict[str, Tensor],
        on_read: Callable[[], None],
    ) -> None:
        """`latest` is shared by all of a model's layers, so that only one merged copy exists at a time."""
        self.path, self._leaf, self._layout, self._stack = path, leaf, layout, stack
        self._inputs, self._latest, self._on_read = inputs, latest, on_read
        self._own = vars(leaf)
        self._weight: _MergedWeight | None = None
        self._shown, self._asides = False, 0
        self.streams = False
        """Whether dynamic VRAM loads the layer. It would cache a stand-in, so a weight function is used instead."""

    def show(self, dynamic: bool) -> None:
        self.hide()
        self.streams = dynamic and "_v" in self._own
        # ComfyUI decides whether to append a control image by the shape of the first layer's weight.
        if self._weight is None and (not self.streams or self._inputs != self._leaf.in_features):
            shape = self._leaf.out_features, self._inputs
            self._weight = Tensor._make_wrapper_subclass(_MergedWeight, shape, dtype=self._dtype(), device=RAM)
            self._weight.exposure = self
        self._shown = True
        if not self._asides:
            self._put_on()

    def hide(self) -> None:
        if self._shown and not self._asides:
            self._take_off()
        self._shown = False

    def close(self) -> None:
        self.hide()
        self._weight = None  # It refers back to this, which would keep the layer alive until the collector runs.

    def __enter__(self) -> None:
        self._asides += 1
        if self._asides == 1 and self._shown:
            self._take_off()

    def __exit__(self, *_: object) -> None:
        self._asides -= 1
        if not self._asides and self._shown:
            self._put_on()

    def _put_on(self) -> None:
        if self._weight is not None:  # An instance attribute hides the parameter, but `module.to` still moves that.
            self._own["weight"] = self._weight
        if self.streams:
            self._own["weight_function"] = [*self._leaf.weight_function, self._patch]

    def _take_off(self) -> None:
        self._own.pop("weight", None)
        if self.streams:
            self._own["weight_function"] = [other for other in self._leaf.weight_function if other != self._patch]

    def stored(self) -> Tensor:
        weight: Tensor = self._leaf._parameters["weight"]
        return weight

    @torch.compiler.disable
    def merged(self) -> Tensor:
        if self.path not in self._latest:
            self._latest.clear()
            with self, lasting_allocations():
                self._latest[self.path] = self._add_stack(*self._layout.widened(self._leaf)).to(self._dtype())
        return self._latest[self.path]

    def _dtype(self) -> torch.dtype:
        stored: torch.dtype = self._leaf.weight.dtype
        return stored if stored in (torch.float16, torch.bfloat16) else torch.float32

    def _patch(self, weight: Tensor) -> Tensor:
        input_scale = getattr(self._leaf, "pre_quant_scale", None)
        scale = 1.0 if input_scale is None else input_scale.to(weight.device, torch.float32)
        return self._add_stack(weight.to(torch.float32, copy=True), scale).to(weight.dtype)

    def _add_stack(self, weight: Tensor, scale: Tensor | float) -> Tensor:
        self._on_read()
        return self._stack.merged(weight.mul_(scale)).div_(scale)
