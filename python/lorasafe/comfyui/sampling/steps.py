"""Times the sampler's steps for the report, without making the CPU wait for the device between them."""

from __future__ import annotations

from itertools import pairwise
from statistics import median
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key

from lorasafe.engine.clock import Moment
from lorasafe.report import Report

KEY = "lorasafe_steps"


def time_steps(model_options: dict[str, Any], device: torch.device, report: Report) -> None:
    """Has the run that these options belong to fill in `report.step_seconds`."""

    def around_sampler(executor: Any, guider: Any, sigmas: Any, extra_args: Any, *args: Any, **kwargs: Any) -> Any:
        if not args:  # Another node passes the callback by name.
            return executor(guider, sigmas, extra_args, **kwargs)
        callback, moments = args[0], [Moment(device)]

        def after_step(*values: Any, **named: Any) -> Any:
            moments.append(Moment(device))
            return callback and callback(*values, **named)

        samples = executor(guider, sigmas, extra_args, after_step, *args[1:], **kwargs)
        if steps := [end.since(start) for start, end in pairwise(moments)]:
            report.step_seconds = median(steps[1:] or [max(steps[0] - report.tuning_seconds, 0.0)])
        return samples

    add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, around_sampler, model_options, is_model_options=True)
