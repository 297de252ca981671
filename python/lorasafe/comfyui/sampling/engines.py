"""Chooses the compile node's engine. This is in Python because it must work where the native module is absent."""

from __future__ import annotations

import functools
import logging
from typing import Any

import torch

from lorasafe import native
from lorasafe.comfyui import families
from lorasafe.comfyui.internals.clones import clone_whole
from lorasafe.comfyui.sampling import session
from lorasafe.comfyui.sampling.request import request
from lorasafe.settings import CHOICES, CompileSettings


def compiled(model: Any, settings: CompileSettings, node: str | None) -> Any:
    """A clone of `model` that asks for `settings`. Nothing is inspected or compiled until it is sampled."""
    _check_inputs(settings, model.load_device)
    clone, earlier = clone_whole(model), request(model).settings
    if earlier == settings:
        session.attach(clone, branches=False, node=node)
        return clone
    if earlier is not None:
        raise ValueError(
            "Two TorchCompileModel_LoRASafe nodes with different inputs are on this model. Remove or bypass one."
        )

    obstacle = "engine is torch" if settings.engine == "torch" else _rust_obstacle(model)
    if obstacle is None:
        session.attach(clone, node=node, settings=settings, engine="rust")
        return clone
    if settings.engine == "rust":
        raise ValueError(f"engine: rust cannot run here. {obstacle} Set engine to auto to use torch.compile.")
    if settings.matmul != "as_loaded":
        raise ValueError(f"matmul: {settings.matmul} needs the Rust engine, which is not in use. Pick as_loaded.")
    if obstacle == native.problem():
        _warn_once(f"no block is fused, and torch.compile is used where it can run. {obstacle}")

    from lorasafe.comfyui.sampling import torch_engine

    session.attach(clone, node=node, settings=settings, engine="torch")
    torch_engine.attach(clone, settings)
    return clone


def _is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None  # ROCm builds call their devices cuda too.


def _check_inputs(settings: CompileSettings, device: torch.device) -> None:
    for name, choices in CHOICES.items():
        if (value := getattr(settings, name)) not in choices:
            raise ValueError(f"{name}: {value!r} is not one of {', '.join(choices)}.")
    if settings.backend != "inductor" and not _is_nvidia(device):
        raise ValueError(f"backend: {settings.backend} needs CUDA, and this model runs on {device}. Pick inductor.")
    if settings.backend == "cudagraphs" and torch.cuda.get_device_capability(device) < (7, 0):
        raise ValueError("backend: cudagraphs needs a GPU of compute capability 7.0 or more. Pick inductor.")


def _rust_obstacle(model: Any) -> str | None:
    diffusion_model, device = model.get_model_object("diffusion_model"), model.load_device
    if families.of(diffusion_model) is None:
        known = ", ".join(family.name for family in families.every())
        return f"It fuses the blocks of {known}, and this model is {type(diffusion_model).__name__}."
    if device.type != "cpu" and not _is_nvidia(device):
        return f"It runs on CPUs and NVIDIA GPUs, and this model's device ({device}) is neither."
    return native.problem()


@functools.cache
def _warn_once(message: str) -> None:
    logging.warning("LoRA-Safe Compile: %s", message)
