"""Runs a LoRA's layer on our matmul and on ComfyUI's, for the autotuner, in a model whose blocks are not fused."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from lorasafe.comfyui.fused.leaves import Layer
from lorasafe.comfyui.fused.trials import memory_errors, sampled_rows
from lorasafe.engine.tensors import DTYPE_NAMES
from lorasafe.engine.tuning import FUSED


class LayerTrials:
    """The `BlockTrials` of `rust/core/src/tune/blocks.rs`, for one layer and the first tokens of its real input."""

    def __init__(self, layer: Layer, alike: int) -> None:
        self._layer, self._alike = layer, alike
        self.tokens = 0

    def alike(self) -> int:
        return self._alike

    def begin(self, tokens: int, _runs: int) -> None:
        self.tokens = tokens

    def sample(self, candidate: str) -> tuple[list[float], float | None]:
        output, seconds = self._run(candidate)
        return sampled_rows([output]), seconds if self._layer.executor.kind == "cpu" else None

    def seconds(self, candidate: str) -> float:
        return self._run(candidate)[1]

    def _run(self, candidate: str) -> tuple[Tensor, float]:
        layer, outputs = self._layer, []
        runner, around = layer.runner, layer.around
        x = layer.x.flatten(0, -2)[: self.tokens].clone()  # ComfyUI's fp8 layer clamps its input in place.
        if around.residual is not None:
            around = around._replace(residual=around.residual.flatten(0, -2)[: self.tokens])
        runner.may_be_native = False
        try:
            with memory_errors(candidate):
                run = layer.ours if candidate == FUSED else runner.in_comfyui
                seconds = layer.executor.seconds(lambda: outputs.append(run(x, around)))
        finally:
            runner.may_be_native = True
        return outputs[0], seconds


def describe(layer: Layer, rank: int, layers: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The kind and the work for `trials.question`. `layers` counts the model's linear layers."""
    module, weight = layer.runner.module, layer.runner.weight_facts()
    work = filter(None, (layer.around.input_act, layer.around.residual is not None and "residual"))
    leaf = {"storage": weight["storage"], "matmul": layer.matmul, "comfy_fp8": weight["comfy_fp8"], "patched": True}
    kind = {
        "block": f"Linear({', '.join(map(str, (module.in_features, module.out_features, *work)))})",
        "dtype": DTYPE_NAMES[layer.x.dtype],
        "leaves": [leaf],
        "rank": rank,
        "graphs": False,
        "chunked": False,
        "lone": True,
    }
    tokens, weights = layer.x.shape[:-1].numel(), module.in_features * module.out_features
    return kind, {"tokens": tokens, "weights": weights, "blocks": layers, "room": None}
