"""Has the device choose between our matmul and ComfyUI's, for the LoRA layers of a model whose blocks are not fused."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from lorasafe import _native
from lorasafe.comfyui.fused.trials import memory_errors, sampled_rows
from lorasafe.comfyui.fused.ways import Layer
from lorasafe.comfyui.host import casting
from lorasafe.comfyui.host.allocations import lasting_allocations
from lorasafe.engine.executor import Executor
from lorasafe.engine.tensors import DTYPE_NAMES
from lorasafe.engine.tuning import FUSED, HOST_BLOCK, Choice
from lorasafe.report import Report
from lorasafe.settings import CompileSettings


class LayerTrials:
    """The `BlockTrials` of `rust/core/src/tune/blocks.rs`, for one layer and the first tokens of its real input."""

    def __init__(self, layer: Layer, alike: int) -> None:
        self._layer, self._alike = layer, alike
        self.tokens = 0

    def alike(self) -> int:
        return self._alike

    def begin(self, tokens: int, _runs: int) -> None:
        self.tokens = tokens

    def sample(self, way: str) -> tuple[list[float], float | None]:
        output, seconds = self._run(way)
        return sampled_rows([output]), seconds if self._layer.executor.kind == "cpu" else None

    def seconds(self, way: str) -> float:
        return self._run(way)[1]

    def _run(self, way: str) -> tuple[Tensor, float]:
        layer, outputs = self._layer, []
        runner, around = layer.runner, layer.around
        x = layer.x.flatten(0, -2)[: self.tokens].clone()  # ComfyUI's fp8 layer clamps its input in place.
        if around.residual is not None:
            around = around._replace(residual=around.residual.flatten(0, -2)[: self.tokens])
        runner.may_be_native = False
        try:
            with memory_errors(way):
                run = layer.ours if way == FUSED else runner.on_the_host
                seconds = layer.executor.seconds(lambda: outputs.append(run(x, around)))
        finally:
            runner.may_be_native = True
        return outputs[0], seconds


class LayerTuner:
    def __init__(
        self, model: Any, settings: CompileSettings, report: Report, stored: Callable[[Executor], _native.BlockTuner]
    ) -> None:
        self._settings, self._report, self._stored = settings, report, stored
        layers = (module for module in model.modules() if {"in_features", "out_features"} <= vars(module).keys())
        self._shapes = Counter((layer.out_features, layer.in_features) for layer in layers)

    def ours_is_faster(self, layer: Layer, rank: int) -> bool:
        """`rank` is the largest summed rank of any layer's LoRAs."""
        module, report, start = layer.runner.module, self._report, time.perf_counter()
        trials = LayerTrials(layer, self._shapes[module.out_features, module.in_features])
        with ExitStack() as undo:
            for guard in (lasting_allocations(), casting.repeatable(module), layer.executor.unreported()):
                undo.enter_context(guard)
            try:
                choice = Choice(*self._stored(layer.executor).choose(self._question(layer, rank), trials))
            except comfy.model_management.InterruptProcessingException:
                raise
            except Exception:  # Tuning is never worth a run. A fault that matters shows in the real call.
                return True
        report.tuning_seconds += (time.perf_counter() - start) * bool(trials.tokens)
        if choice.winner not in (HOST_BLOCK, None):
            return True
        fault = dict(choice.dropped).get(FUSED)
        cause = f"ours failed its check: {fault}" if fault else "that is faster on this device"
        report.add_note(f"ComfyUI's matmul ran on some layers, with exact LoRAs beside it, since {cause}")
        return False

    def _question(self, layer: Layer, rank: int) -> str:
        """A `Kind` and a `Work` of the same file."""
        module, weight, settings = layer.runner.module, layer.runner.weight_facts(), self._settings
        work = filter(None, (layer.around.input_act, layer.around.residual is not None and "residual"))
        leaf = {"storage": weight["storage"], "matmul": layer.matmul, "host_fp8": weight["host_fp8"], "patched": True}
        kind = {
            "block": f"Linear({', '.join(map(str, (module.in_features, module.out_features, *work)))})",
            "dtype": DTYPE_NAMES[layer.x.dtype],
            "leaves": [leaf],
            "rank": rank,
            "graphs": False,
            "chunked": False,
            "lone": True,
            "host_allowed": not settings.fullgraph and settings.engine != "rust",
            "circumstances": layer.executor.circumstances(),
        }
        sizes = {
            "tokens": layer.x.shape[:-1].numel(),
            "weights": module.in_features * module.out_features,
            "blocks": self._shapes.total(),
            "threads": torch.get_num_threads() if layer.executor.kind == "cpu" else None,
            "thorough": settings.mode == "max-autotune",
            "room": None,
        }
        return json.dumps([kind, sizes])
