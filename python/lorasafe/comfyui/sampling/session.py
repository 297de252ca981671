"""One sampling run of a model that has passed through our nodes: take the LoRAs, run, report.

Nodes only record a request on their clone. Patches may be added downstream, so nothing is inspected before the run.
This module loads without the native one.
"""

from __future__ import annotations

import dataclasses
import logging
from contextlib import ExitStack
from typing import Any

from comfy.patcher_extension import CallbacksMP, WrappersMP

from lorasafe import native
from lorasafe import report as reports
from lorasafe.comfyui.host import editor
from lorasafe.comfyui.host.merges import watch_merges
from lorasafe.comfyui.lora import merged
from lorasafe.comfyui.sampling import showing
from lorasafe.comfyui.sampling.showing import Topic
from lorasafe.comfyui.sampling.steps import time_steps
from lorasafe.comfyui.weights.layouts import naming_faulty_layers
from lorasafe.report import Report
from lorasafe.settings import CompileSettings

KEY = "lorasafe"

_runs: list[Report] = []
"""Those in progress. A sampler may start one inside another."""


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


def _outer_sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        with naming_faulty_layers(executor.class_obj.model_patcher):
            return _reported_run(executor, *args, **kwargs)
    except (ValueError, RuntimeError) as error:
        # ComfyUI marks the sampler, though the remedy may be one of our inputs.
        for node, _ in request(executor.class_obj.model_patcher).nodes:
            editor.show(node, f"{editor.STOPPED}{error}")
        raise


def _reported_run(executor: Any, *args: Any, **kwargs: Any) -> Any:
    guider = executor.class_obj
    patcher = guider.model_patcher
    asked = request(patcher)
    report = Report(asked.engine, loras=_count_loras(patcher))
    if asked.engine == "torch" and asked.settings:
        from lorasafe.comfyui.sampling import torch_engine

        if torch_engine.declines(patcher, asked.settings, report):
            asked = dataclasses.replace(asked, engine=None)  # The LoRAs then run as with the stack node alone.
    guider.model_options["transformer_options"][reports.OPTION] = report
    time_steps(guider.model_options, patcher.load_device, report)

    stock_compile = bool(patcher.get_wrappers(WrappersMP.APPLY_MODEL, "torch.compile"))
    if stock_compile and asked.settings:
        raise ValueError(
            "TorchCompileModel_LoRASafe and another torch.compile node, such as TorchCompileModel, are both on this "
            "model. Remove or bypass the other one."
        )
    with ExitStack() as undo:
        _runs.append(report)
        undo.callback(_runs.remove, report)
        skipped = watch_merges(undo, patcher)
        if asked.branches and (stock_compile or native.problem()):
            reason = "another node runs torch.compile" if stock_compile else "our native module is not installed"
            merged.report_all_merged(patcher, report, reason)
        elif asked.branches:
            from lorasafe.comfyui.sampling.run import taken_over

            undo.enter_context(taken_over(guider, sampling_arguments(args, kwargs), asked, report, KEY))
        output = executor(*args, **kwargs)
    merged.report_skipped(patcher, report, skipped)
    merged.report_rounding(patcher, report)
    _show(report, asked.nodes)
    return output


def sampling_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of an `OUTER_SAMPLE` wrapper, by name."""
    return dict(zip(("noise", "latent_image", "sampler", "sigmas", "denoise_mask"), args, strict=False), **kwargs)


def _on_load(patcher: Any, *_: Any) -> None:
    """A sampler with its own loop loads the model and calls it, and no wrapper of ours runs."""
    asked = request(patcher)
    if _runs or not asked.branches:
        return
    report = Report(loras=_count_loras(patcher))
    reason = "a node loaded the model itself, outside ComfyUI's sampler"
    merged.report_all_merged(patcher, report, reason)
    merged.report_rounding(patcher, report)
    if asked.settings:
        report.warn(f"nothing is compiled for that node: {reason}")
    _show(report, asked.nodes)


def _count_loras(patcher: Any) -> int:
    # The adapters that come from one load of one file share their `loaded_keys`.
    by_key = (patcher.patches, *patcher.hook_patches.values())
    adapters = (patch[1] for group in by_key for patches in group.values() for patch in patches if patch[0] != 0)
    return len({id(adapter.loaded_keys) for adapter in adapters if hasattr(adapter, "loaded_keys")})


def _show(report: Report, nodes: tuple[tuple[str, Topic], ...]) -> None:
    reports.publish(report)
    if not report.lines():
        return
    inexact = report.rounded or report.skipped or report.unranged
    logging.log(
        logging.WARNING if inexact else logging.INFO, "LoRA-Safe Compile: %s", f"{report.headline()} {report}".strip()
    )
    showing.show(report, nodes)
