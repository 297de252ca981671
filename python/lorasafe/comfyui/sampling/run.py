"""Has a guider sample a twin of its patcher, with our runners on every model that the twin loads."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP, add_wrapper_with_key

from lorasafe.comfyui.fused.context import Context
from lorasafe.comfyui.host import methods, patcher_calls
from lorasafe.comfyui.host.allocations import count_pauses
from lorasafe.comfyui.host.clones import unpatched_module
from lorasafe.comfyui.host.layer_calls import honour_force_forward
from lorasafe.comfyui.host.merges import explain_hook_failures
from lorasafe.comfyui.host.swaps import cover
from lorasafe.comfyui.host.twin import twin
from lorasafe.comfyui.lora import kept, merged, takeover
from lorasafe.comfyui.lora.schedule import Schedule
from lorasafe.comfyui.sampling.layers import compute_dtype
from lorasafe.comfyui.sampling.model import ModelRunner, cannot_fuse
from lorasafe.engine.branch import Stack
from lorasafe.report import Report
from lorasafe.settings import CompileSettings

if TYPE_CHECKING:
    from lorasafe.comfyui.sampling.session import Request

OPTION = "lorasafe_run"
"""The key of the run in `transformer_options`."""


@contextmanager
def taken_over(guider: Any, given: Mapping[str, Any], asked: Request, report: Report, own_key: str) -> Iterator[None]:
    """Surrounds one run, whose LoRAs we apply instead of ComfyUI. `given` has the arguments of `outer_sample`."""
    patcher, traced = guider.model_patcher, asked.engine == "torch"
    settings = asked.settings if asked.engine == "rust" else None
    if reason := _obstacle(patcher):
        cannot_fuse(settings, report, reason)
        merged.report_all_merged(patcher, report, reason)
        yield
        return

    policy = takeover.Policy(asked.lora_mode, traced, _tokens(patcher, given), _gpu(patcher))
    schedule = Schedule(patcher.get_model_object("model_sampling"), given["sigmas"])
    taken = takeover.take(patcher, policy, schedule, report, own_key)
    in_place = kept.inherit(patcher.model, taken.stacks)
    with ExitStack() as undo:
        loaded = patcher
        if not taken.leaves_all(patcher):
            loaded = undo.enter_context(twin(patcher, taken.remaining, taken.remaining_hooks))
        if taken.hook_reasons:
            explain_hook_failures(undo, loaded, "; ".join(sorted(taken.hook_reasons)))
        run = _Run(patcher.model, taken, schedule, settings, report, traced)
        undo.callback(run.close)
        # The callback comes after loading, once for each GPU's model, with the object patches in place.
        loaded.add_callback_with_key(CallbacksMP.ON_PRE_RUN, run.key, run.enter)
        undo.callback(loaded.remove_callbacks_with_key, CallbacksMP.ON_PRE_RUN, run.key)
        if taken.stacks or taken.vectors:
            run.reserve(max(taken.device_bytes(None if traced else compute_dtype(patcher)) - in_place, 0))
            honour_force_forward(undo)
        count_pauses(undo)
        undo.callback(setattr, guider, "model_patcher", patcher)
        guider.model_patcher = loaded
        guider.model_options["transformer_options"][OPTION] = run
        add_wrapper_with_key(WrappersMP.APPLY_MODEL, OPTION, run.reenter, guider.model_options, is_model_options=True)
        yield
        if (taken.stacks or taken.vectors) and len(given["sigmas"]) > 1 and run.was_bypassed():
            raise RuntimeError(
                "This sampler did not run the model in a way that we can follow, so LoRA-Safe Compile could not "
                "apply its LoRAs. Set lora_mode to merge on the stack or compile node."
            )
    if not getattr(patcher, "notices_offloading", False):  # A placement's budgets have no room for them between runs.
        kept.keep(patcher.model, patcher.load_device, taken.stacks)


def _obstacle(patcher: Any) -> str | None:
    if getattr(comfy.model_management, "in_training", False):  # A backward pass runs blocks outside any model call.
        return "ComfyUI is training"
    original = unpatched_module(patcher, "diffusion_model")
    same_kind = type(patcher.get_model_object("diffusion_model")) is type(original)
    return None if same_kind else "another node has replaced diffusion_model"


def _gpu(patcher: Any) -> dict[str, int] | None:
    """A `Gpu` of `rust/core/src/stack.rs`."""
    if patcher.load_device.type != "cuda" or torch.version.hip is not None:
        return None
    major, minor = torch.cuda.get_device_capability(patcher.load_device)
    return {"arch": 10 * major + minor, "value_bytes": compute_dtype(patcher).itemsize}


def _tokens(patcher: Any, given: Mapping[str, Any]) -> int:
    """About how many tokens the batch's image or video makes."""
    batch, _, *sides = (given.get("latent_shapes") or [given["noise"].shape])[0]
    patch = getattr(patcher.get_model_object("diffusion_model"), "patch_size", None)
    per_token = patch**2 if isinstance(patch, int) else math.prod(patch) if isinstance(patch, tuple | list) else 1
    return int(batch * math.prod(sides) // max(per_token, 1))


class _Run:
    def __init__(
        self,
        base: Any,
        taken: takeover.Taken,
        schedule: Schedule,
        settings: CompileSettings | None,
        report: Report,
        traced: bool,
    ) -> None:
        self._base, self._taken, self._schedule, self._settings, self._report = base, taken, schedule, settings, report
        self._undo = ExitStack()
        self._open = True
        self._chunk_tokens: int | None = None
        self._models: dict[int, ModelRunner] = {}
        """By the `id` of each GPU's base model."""
        self.traced, self.key = traced, f"lorasafe_run_{id(self)}"
        self._called_before_start = False
        self.devices: dict[str, torch.device] = {}
        """Where a placement runs each layer that has a stack."""

    def __deepcopy__(self, _: Any) -> _Run:
        return self  # Other nodes copy the options that hold this, and it reaches the whole model.

    def memory(self, dtype: Any) -> dict[str, dict[str, int]]:
        """What each layer's stack adds to its `Tensor` in `rust/core/src/placement/model.rs`."""

        def added(stack: Stack) -> dict[str, int]:
            # The torch engine keeps factors as they are stored.
            excess = stack.resident_bytes(stack.stored_dtype) - stack.resident_bytes(dtype) if self.traced else 0
            return {
                "rank": sum(len(term.down) for group in stack.groups for term in group.terms),
                "patch_bytes": max(excess, 0) + (stack.fold.resident_bytes(dtype) if stack.fold else 0),
                "fold_scratch": stack.scratch_bytes(dtype),
            }

        return {path: added(stack) for path, stack in self._taken.stacks.items()}

    def fuse(self, chunk_tokens: int | None = None) -> None:
        """Turns fusion on even without the compile node, as a placement needs. It must be called before `enter`."""
        self._settings, self._report.engine = self._settings or CompileSettings(), "rust"
        self._chunk_tokens = chunk_tokens

    def reserve(self, size: int) -> None:
        """Adds `size` to ComfyUI's estimate while it decides how much of the model to load."""
        estimate = self._base.memory_required

        def memory_required(*args: Any, **kwargs: Any) -> float:
            allocated = not self._open or any(model.called for model in self._models.values())
            return float(estimate(*args, **kwargs) + (0 if allocated else size))

        cover(self._undo, self._base, methods.MEMORY_REQUIRED, memory_required)

    def enter(self, patcher: Any) -> None:
        base, taken = patcher.model, self._taken
        if not self._open or id(base) in self._models:
            return
        if not self._models:
            patcher_calls.surround(self._undo, self._around_patcher)
        if base is not self._base:
            taken = dataclasses.replace(taken, stacks={path: stack.copy() for path, stack in taken.stacks.items()})
        context = Context(self._settings, self._report)
        context.chunk_tokens = self._chunk_tokens
        traced_on = self.devices if self.traced else None
        model = self._models[id(base)] = ModelRunner(patcher, taken, self._schedule, context, self._is_ours, traced_on)
        self._undo.callback(model.close)
        model.install()

    def reenter(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if model := self._models.get(id(executor.class_obj)):
            return model.reenter(executor, *args, **kwargs)
        self._called_before_start |= executor.class_obj is self._base
        return executor(*args, **kwargs)

    def was_bypassed(self) -> bool:
        """Whether the LoRAs may have been lost: the model ran before `enter`, or the steps used none of its layers."""
        models = self._models.values()
        return self._called_before_start or (bool(models) and not any(model.was_used() for model in models))

    def close(self) -> None:
        self._open = False
        self._undo.close()
        self._base, self._taken, self._models = None, takeover.Taken(), {}

    def _is_ours(self, patcher: Any) -> bool:
        return bool(patcher.get_callbacks(CallbacksMP.ON_PRE_RUN, self.key))

    def _around_patcher(self, patcher: Any, method: str) -> AbstractContextManager[object]:
        model = self._models.get(id(patcher.model))
        return model.aside(patcher, method) if model else nullcontext()
