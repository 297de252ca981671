"""Has the device choose the way of each kind of block during one run, and reports the speed that it measured."""

from __future__ import annotations

import functools
import json
import time
from contextlib import ExitStack
from typing import Any, NamedTuple

import comfy.model_management
import torch
from torch import Tensor

from lorasafe import _native
from lorasafe.comfyui.fused.context import Context
from lorasafe.comfyui.fused.family import Family
from lorasafe.comfyui.fused.layer_trials import LayerTuner
from lorasafe.comfyui.fused.runner import FindLeaf
from lorasafe.comfyui.fused.trials import BlockTrials, kind_of, set_way_of_leaves, work_of
from lorasafe.comfyui.fused.ways import Layer, Planned, Ways
from lorasafe.comfyui.host import block_code, casting, versions
from lorasafe.comfyui.host.allocations import lasting_allocations
from lorasafe.engine import tuning
from lorasafe.engine.executor import Executor
from lorasafe.engine.formats import WeightFormat
from lorasafe.engine.plans import Call
from lorasafe.engine.tuning import FUSED, HOST_BLOCK, UNGRAPHED, WAY_NAMES, WITHOUT_LORAS, Choice
from lorasafe.fallbacks import Fallback, Reason
from lorasafe.report import Report, Speed
from lorasafe.settings import CompileSettings

GAIN = 1.03
"""A smaller ratio is within the noise of a few runs."""
_LEAST_TOKENS = 9
"""Of a family's example."""
_LEAST_LAYER_TOKENS = 128
_NOT_FOREIGN = ("comfy.", "comfy_kitchen", "lorasafe.")


class _Timed(NamedTuple):
    """One block's times, in proportion to its tokens."""

    ours: float
    plain: float
    slice_tokens: int


class Tuner(Ways):
    def __init__(self, context: Context, model: Any, family: Family | None, find_leaf: FindLeaf, placed: bool) -> None:
        """`placed` says that a placement has set a budget of memory."""
        self._context, self._find_leaf, self._placed = context, find_leaf, placed
        self._blocks = family.modules(model) if family and context.settings else []
        self._settings = context.settings or CompileSettings()
        self._thorough = self._settings.mode == "max-autotune"
        self.rank = 0
        """The largest summed rank of any layer's LoRAs."""
        self._choices: dict[tuple[Executor, str], Choice | None] = {}
        self._timed: dict[str, _Timed] = {}
        self._why_untimed = "no block could be fused"
        self._forms_run: set[tuple[WeightFormat, str]] = set()
        """The storage and matmul of each native leaf."""
        self._layers = None if self._blocks or placed else LayerTuner(model, self._settings, context.report, _stored)

    def meet(self, executor: Executor) -> None:
        executor.begin_run(self._thorough, self._placed)
        _stored(executor).begin_run(executor.kind == "cuda", self._thorough)

    def choose(self, planned: Planned, call: Call) -> Call:
        choice = self._choice(planned)
        way = FUSED if choice is None else choice.winner or HOST_BLOCK
        set_way_of_leaves(planned, way)
        if choice is None or way != HOST_BLOCK:
            return call._replace(way=way)
        fault = dict(choice.dropped).get(FUSED)
        return call._replace(mismatch=Fallback(Reason.FAILED_TRIAL, fault) if fault else Fallback(Reason.SLOWER))

    def ours_is_faster(self, layer: Layer) -> bool:
        """Where blocks are fused, their contest decides. A few tokens cost too little to be worth one."""
        if not (self._layers and tuning.is_on()) or layer.x.shape[:-1].numel() < _LEAST_LAYER_TOKENS:
            return True
        return any(map(_is_foreign, _weight_functions(layer.runner.module))) or self._layers.ours_is_faster(
            layer, self.rank
        )

    def close(self) -> None:
        report, timed = self._context.report, self._timed.values()
        if ours := sum(it.ours for it in timed):
            ratio, tokens = sum(it.plain for it in timed) / ours, max(it.slice_tokens for it in timed)
            advice = self._advice(ratio) if ratio < GAIN else None
            report.speed, report.unmeasured = Speed(ratio, len(timed), len(self._blocks), tokens, advice), None
        elif self._context.settings and not report.speed:
            report.unmeasured = self._why_untimed
        self._context.ways = Ways()  # Holding each other, the two would keep the model alive.

    def _choice(self, planned: Planned) -> Choice | None:
        """`None` where no contest may be held. Such a block takes no stored choice either: one seed, one image."""
        if not tuning.is_on() or _is_patched(planned):
            self._why_untimed = "other nodes patch the blocks' layers" if tuning.is_on() else tuning.PINNED
            return None
        tokens = _tokens(planned)
        # A placement has room for ComfyUI's block, or for a chunk of it. Half of that leaves room for the example.
        room = min(tokens, self._context.chunk_tokens or tokens) // 2 if self._placed else None
        kind = kind_of(planned, self._settings, self.rank)
        key = planned.executor, json.dumps([kind, work_of(planned, tokens, len(self._blocks), self._thorough, room)])
        self._forms_run.update((leaf["storage"], leaf["matmul"]) for leaf in kind["leaves"] if leaf["matmul"])
        if key not in self._choices:
            self._choices[key] = self._contest(planned, key[1])
        choice = self._choices[key]
        seconds = dict(choice.seconds) if choice else {}
        plain = seconds.get(WITHOUT_LORAS if any(leaf.stack for leaf in planned.leaves.values()) else HOST_BLOCK)
        if choice and choice.winner in seconds and plain:
            slices = tokens / choice.tokens
            self._timed[planned.runner.path] = _Timed(seconds[choice.winner] * slices, plain * slices, choice.tokens)
        return choice

    def _contest(self, planned: Planned, question: str) -> Choice | None:
        report, start = self._context.report, time.perf_counter()
        trials = BlockTrials(planned, functools.partial(self._alike, planned.runner.path))
        with ExitStack() as undo:
            undo.enter_context(lasting_allocations())
            undo.enter_context(casting.repeatable(planned.known.block))
            undo.enter_context(planned.executor.unreported())
            undo.callback(trials.close)
            undo.callback(set_way_of_leaves, planned, FUSED)
            for leaf in planned.leaves.values():  # A trial is no use of a layer.
                undo.callback(setattr, leaf, "was_called", leaf.was_called)
            if Report.READ_DIRECTLY not in report.merged:  # The host's block may read a weight that ours does not.
                undo.callback(report.merged.pop, Report.READ_DIRECTLY, None)
            try:
                choice = Choice(*_stored(planned.executor).choose(question, trials))
            except comfy.model_management.InterruptProcessingException:
                raise
            except Exception as error:  # Tuning is never worth a run. A fault that matters shows in the real call.
                self._why_untimed = f"the timing could not run ({type(error).__name__}: {error})"
                report.add_note(f"{type(planned.known.block).__name__} keeps its default way: {self._why_untimed}")
                return None
        report.tuning_seconds += (time.perf_counter() - start) * trials.have_begun
        self._why_untimed = "timing would take too " + (
            "long, or too much of the placement's budget"
            if self._placed
            else "long; mode=max-autotune allows it ten times as long"
        )
        for way, fault in choice.dropped:
            self._why_untimed = f"{WAY_NAMES[way]} could not be timed: {fault}"
            report.add_note(self._why_untimed)
        if choice.winner == UNGRAPHED:
            report.add_note("no CUDA graphs ran, since this device is faster without them")
        return choice

    def _alike(self, path: str) -> int:
        return list(self._forms.values()).count(self._forms.get(path)) or 1

    @functools.cached_property
    def _forms(self) -> dict[str, Any]:
        """Each block's class, and the facts of its leaves."""

        def form(path: str, block: Any) -> Any:
            leaves = (self._find_leaf(f"{path}.{name}", module) for name, module in block.named_modules())
            return type(block), [(leaf.module.in_features, leaf.weight_facts()) for leaf in leaves if leaf]

        return {path: form(path, block) for path, block in self._blocks}

    def _advice(self, ratio: float) -> str:
        """The one setting most likely to bring a gain."""
        storages = {storage.name for storage, _ in self._forms_run}
        has_int8 = all("int8" in executor.matmuls() for executor in self._context.executors)
        if self._settings.compile_transformer_only:
            return "turning compile_transformer_only off"
        if ratio < 1 and self.rank and storages <= {"bfloat16", "float16", "float32"}:
            return "lora_mode=merge"
        if has_int8 and any(matmul == "widened" for _, matmul in self._forms_run):
            return "matmul=int8, which is lossy"
        if any(matmul == "int8" and storage.kind != "int8" for storage, matmul in self._forms_run):
            return "loading the model as int8, with our quantising model loader"
        return "a faster attention, with our attention node"


def _stored(executor: Executor) -> _native.BlockTuner:
    device = ", ".join(filter(None, [executor.identity(), f"torch {torch.__version__}", versions.describe()]))
    return stored_choices(device, tuning.cache("choices"))


@functools.cache
def stored_choices(device: str, folder: str | None) -> _native.BlockTuner:
    return _native.BlockTuner(device, folder)


def _tokens(planned: Planned) -> int:
    """About how many tokens the whole batch has, in all streams."""
    x = planned.x
    beside = (it for it in planned.given.values() if isinstance(it, Tensor) and it.ndim == x.ndim)
    streams = (it for it in beside if it.shape[-1] == x.shape[-1] and it.shape[-2] > 1)
    return max(sum(it.shape[:-1].numel() for it in streams), x.shape[:-1].numel(), _LEAST_TOKENS)


def _is_patched(planned: Planned) -> bool:
    """Whether running the block's `forward` would call foreign code, which may count its calls or keep their values."""
    known = planned.known
    homes = {known.namespace, *(module for module, _ in known.rope)}
    names = (*known.type.called_functions, "optimized_attention", "optimized_attention_masked")
    functions = [vars(home)[name] for home in homes for name in names if name in vars(home)]
    functions += [function for module in known.block.modules() for function in _weight_functions(module)]
    altered = any(module["hooked"] or module["replaced"] for module in planned.modules[1:])
    return altered or not known.rope_is_the_hosts or any(map(_is_foreign, functions))


def _weight_functions(module: Any) -> list[Any]:
    return [*vars(module).get("weight_function", ()), *vars(module).get("bias_function", ())]


def _is_foreign(function: Any) -> bool:
    return not any(block_code.is_defined_in(it, _NOT_FOREIGN) for it in (function, type(function).__call__))
