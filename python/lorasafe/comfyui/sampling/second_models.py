"""Gives a run to each further MODEL of ours that a guider samples, such as a negative one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from comfy.patcher_extension import WrappersMP

from lorasafe.comfyui.internals import second_models
from lorasafe.comfyui.internals.protocols import Patcher
from lorasafe.comfyui.internals.swaps import wrap_first
from lorasafe.comfyui.sampling import showing
from lorasafe.comfyui.sampling.request import KEY, TORCH_KEY, request
from lorasafe.report import OPTION, Report

SHARED_WEIGHTS = (
    "this MODEL shares its weights with the sampler's main one, so ComfyUI runs both with the main one's LoRAs. "
    "Give it a loader node of its own"
)


def sample(run: Callable[..., Any], guider: Any, main: Any, inner: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
    """Calls `inner`, the guider's sampling, inside `run(guider, place, ...)` for each such MODEL."""
    first_on, overruled = {id(main.model): main}, []
    for held in second_models.others(guider):
        patcher = held.get()
        if patcher is guider.model_patcher or not patcher.get_attachment(KEY):
            continue
        if (first := first_on.get(id(patcher.model))) is None:
            first_on[id(patcher.model)], inner = patcher, functools.partial(run, guider, held, inner)
        elif patcher.patches_uuid != first.patches_uuid:
            overruled.append(patcher)
    output = inner(*args, **kw)
    for patcher in overruled:
        report = Report()
        report.warn(SHARED_WEIGHTS)
        showing.publish(report, tuple(node for node in request(patcher).nodes if node not in request(main).nodes))
    return output


def give_own_options(model_options: dict[str, Any], patcher: Patcher, report: Report) -> None:
    """Puts its report and our wrappers in the options of a second model. ComfyUI calls it with the main one's."""
    key, kind = f"{KEY}_second_model", WrappersMP.APPLY_MODEL
    own = {name: wrappers for name, wrappers in patcher.wrappers.get(kind, {}).items() if str(name).startswith(KEY)}

    def with_own_options(executor: Any, *args: Any, **kwargs: Any) -> Any:
        if executor.class_obj is not patcher.model:
            return executor(*args, **kwargs)
        *inputs, options = args
        mains = {name: wrappers for name, wrappers in options["wrappers"][kind].items() if name not in (key, TORCH_KEY)}
        options = options | {"wrappers": options["wrappers"] | {kind: mains | own}, OPTION: report}
        return type(patcher.model).apply_model(patcher.model, *inputs, options, **kwargs)

    wrap_first(model_options, kind, key, with_own_options)
