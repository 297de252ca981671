"""One sampling run of a model that has passed through our nodes: take the LoRAs, run, report.

Nodes only record a request on their clone. Patches may be added downstream, so nothing is inspected before the run.
This module loads without the native one.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from comfy.patcher_extension import CallbacksMP, WrappersMP

from lorasafe import native
from lorasafe import report as reports
from lorasafe.comfyui.host import editor, second_models
from lorasafe.comfyui.host.merges import watch_merges
from lorasafe.comfyui.host.second_models import Held
from lorasafe.comfyui.host.swaps import wrap_first
from lorasafe.comfyui.lora import merged, ranges, slots, tables
from lorasafe.comfyui.sampling import showing
from lorasafe.comfyui.sampling.showing import Topic
from lorasafe.comfyui.sampling.steps import time_steps
from lorasafe.comfyui.weights.layouts import naming_faulty_layers
from lorasafe.report import Report
from lorasafe.settings import CompileSettings

KEY = "lorasafe"
TORCH = "lorasafe_torch"
"""The key of the torch engine's wrapper."""

SHARED_WEIGHTS = (
    "this MODEL shares its weights with the sampler's main one, so ComfyUI runs both with the main one's LoRAs. "
    "Give it a loader node of its own"
)

_sampled: list[Any] = []
"""The base model of each run in progress. A run may have several models, and a sampler may start a run inside one."""


@dataclasses.dataclass(frozen=True)
class Request:
    """What our nodes upstream of a sampler ask for."""

    settings: CompileSettings | None = None
    engine: str | None = None
    """The engine that the compile node chose."""
    branches: bool = False
    """Whether to run LoRAs as branches."""
    nodes: tuple[tuple[str, Topic], ...] = ()
    """The editor's id of each node that shows the report, and the part that it leads with."""
    stack_mode: str = "auto"
    """The `lora_mode` of the last stack node that sets one."""

    @property
    def lora_mode(self) -> str:
        """The compile node's, unless that is `auto`."""
        return self.settings.lora_mode if self.settings and self.settings.lora_mode != "auto" else self.stack_mode


def request(patcher: Any) -> Request:
    return patcher.get_attachment(KEY) or Request()


def attach(clone: Any, *, branches: bool = True, node: str | None = None, topic: Topic = "run", **changes: Any) -> None:
    """Has every run of `clone` and its descendants reported and, with `branches`, its LoRAs run as branches."""
    old = request(clone)
    nodes = old.nodes if node is None else (*old.nodes, (node, topic))
    clone.set_attachments(KEY, dataclasses.replace(old, branches=old.branches or branches, nodes=nodes, **changes))
    if not clone.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY):
        clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, _outer_sample)
        clone.add_callback_with_key(CallbacksMP.ON_LOAD, KEY, _on_load)
    second_models.wrap_guiders(_with_second_models)
    second_models.wrap_model_merges(_follow_merge)


def _follow_merge(result: Any, patches: list[Any]) -> None:
    """Only we can hold a slot's range and patch a block's table, so a merge that takes a slot's patches takes us."""
    if not request(result).branches and next(ranges.slot_strengths(patches), None) is not None:
        attach(result)


def _outer_sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
    guider = executor.class_obj
    return _run(guider, second_models.main_model(guider), executor, *args, **kwargs)


def _with_second_models(guider: Any, main: Any, sample: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Surrounds every guider's sampling with a run for each further MODEL of ours, such as a negative one."""
    first_on, overruled = {id(main.model): main}, []
    for held in second_models.others(guider):
        patcher = held.get()
        if patcher is guider.model_patcher or not patcher.get_attachment(KEY):
            continue
        if (first := first_on.get(id(patcher.model))) is None:
            first_on[id(patcher.model)], sample = patcher, functools.partial(_run, guider, held, sample)
        elif patcher.patches_uuid != first.patches_uuid:
            overruled.append(patcher)
    output = sample(*args, **kwargs)
    for patcher in overruled:
        report = Report()
        report.warn(SHARED_WEIGHTS)
        _show(report, tuple(node for node in request(patcher).nodes if node not in request(main).nodes))
    return output


def _run(guider: Any, held: Held, sample: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    try:
        with naming_faulty_layers(held.get()):
            return _reported_run(
                guider, held, functools.partial(sample, *args, **kwargs), sampling_arguments(args, kwargs)
            )
    except (ValueError, RuntimeError) as error:
        # ComfyUI marks the sampler, though the remedy may be one of our inputs.
        for node, _ in request(held.get()).nodes:
            editor.show(node, f"{editor.STOPPED}{error}")
        raise


def _reported_run(guider: Any, held: Held, sample: Callable[[], Any], given: dict[str, Any]) -> Any:
    patcher = held.get()
    asked, report = request(patcher), _new_report(patcher)
    report.engine = asked.engine
    if asked.engine == "torch" and asked.settings:
        from lorasafe.comfyui.sampling import torch_engine

        if torch_engine.declines(patcher, asked.settings, report):
            asked = dataclasses.replace(asked, engine=None)  # The LoRAs then run as with the stack node alone.
    if patcher is guider.model_patcher:
        guider.model_options["transformer_options"][reports.OPTION] = report
    else:
        _give_own_options(guider.model_options, patcher, report)
    time_steps(guider.model_options, patcher.load_device, report)

    if asked.settings and merged.is_compiled_by_another_node(patcher):
        raise ValueError(
            "TorchCompileModel_LoRASafe and another torch.compile node, such as TorchCompileModel, are both on this "
            "model. Remove or bypass the other one."
        )
    with ExitStack() as undo:
        _sampled.append(patcher.model)
        undo.callback(_sampled.pop)
        skipped = watch_merges(undo, patcher)
        if asked.branches and native.problem():
            merged.report_all_merged(patcher, report, "our native module is not installed")
        elif asked.branches:
            from lorasafe.comfyui.sampling.run import taken_over

            undo.enter_context(taken_over(guider, held, given, asked, report, KEY))
        output = sample()
    merged.report_skipped(patcher, report, skipped)
    merged.report_rounding(patcher, report)
    _show(report, asked.nodes)
    return output


def _give_own_options(model_options: dict[str, Any], patcher: Any, report: Report) -> None:
    """ComfyUI calls a second model with the main one's options. This puts its own report and our wrappers in them."""
    key = f"{KEY}_{id(patcher)}"
    own = {
        name: it for name, it in patcher.wrappers.get(WrappersMP.APPLY_MODEL, {}).items() if str(name).startswith(KEY)
    }

    def with_own_options(executor: Any, *args: Any, **kwargs: Any) -> Any:
        if executor.class_obj is not patcher.model:
            return executor(*args, **kwargs)
        *inputs, options = args
        mains = {
            name: it for name, it in options["wrappers"][WrappersMP.APPLY_MODEL].items() if name not in (key, TORCH)
        }
        wrappers = options["wrappers"] | {WrappersMP.APPLY_MODEL: mains | own}
        options = options | {"wrappers": wrappers, reports.OPTION: report}
        return type(patcher.model).apply_model(patcher.model, *inputs, options, **kwargs)

    wrap_first(model_options, WrappersMP.APPLY_MODEL, key, with_own_options)
    if any(topic == "placement" for _, topic in request(patcher).nodes):
        report.warn("only a sampler's main model is planned, so this one's weights were all streamed from RAM")


def _new_report(patcher: Any) -> Report:
    files = (file for file in slots.applied(patcher) if not file.complete)
    incomplete = {f"{file.slot.name} {'is left out' if file.left_out else 'applies only in part'}" for file in files}
    return Report(loras=merged.count_loras(patcher), incomplete=incomplete)


def sampling_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an `OUTER_SAMPLE` wrapper, by name."""
    return dict(zip(("noise", "latent_image", "sampler", "sigmas", "denoise_mask"), args, strict=False), **kwargs)


def _on_load(patcher: Any, *_: Any) -> None:
    """Patches the tables that ComfyUI passes over, and reports a load for which no wrapper of ours has run."""
    tables.merge(patcher)
    asked = request(patcher)
    in_a_run = any(model is patcher.model for model in _sampled) or getattr(patcher, "is_multigpu_base_clone", False)
    if in_a_run or not asked.branches:
        return
    report = _new_report(patcher)
    reason = "a node loaded the model itself, outside ComfyUI's sampler"
    merged.report_all_merged(patcher, report, reason)
    merged.report_rounding(patcher, report)
    if asked.settings:
        report.warn(f"nothing is compiled for that node: {reason}")
    _show(report, asked.nodes)


def _show(report: Report, nodes: tuple[tuple[str, Topic], ...]) -> None:
    reports.publish(report)
    if not report.lines():
        return
    level = logging.INFO if report.is_exact() and SHARED_WEIGHTS not in report.notes else logging.WARNING
    logging.log(level, "LoRA-Safe Compile: %s", f"{report.headline()} {report}".strip())
    showing.show(report, nodes)
