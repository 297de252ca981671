"""Runs the autotuner's trials on a new block of a family, at its published width, with seeded weights."""

from __future__ import annotations

import importlib
from contextlib import closing
from typing import Any

import torch

from lorasafe import _native
from lorasafe.comfyui.fused import first_use
from lorasafe.comfyui.fused.context import Context
from lorasafe.comfyui.fused.family import Family
from lorasafe.comfyui.fused.leaves import LeafRunners
from lorasafe.comfyui.fused.runner import BlockRunner, Planned
from lorasafe.comfyui.fused.trials import BlockTrials, QuickRandomTensors, kind_of, question, work_of
from lorasafe.engine.plans import Call
from lorasafe.engine.tuning import Choice
from lorasafe.report import Report
from lorasafe.settings import CompileSettings

TOKENS = {"cuda": 4096, "cpu": 64}


class LackedError(Exception):
    """This ComfyUI cannot run the family's blocks, or we cannot fuse them here."""


@torch.inference_mode()
def try_out(family: Family, device: torch.device, sizes: Any = None) -> tuple[str, Choice]:
    """What was timed, in words, and the outcome. `sizes` replace the published ones."""
    block_type = family.block_types[0]
    module, _, name = block_type.comfy_class.rpartition(".")
    try:
        comfyui = importlib.import_module(module)
        getattr(comfyui, name)
    except (ImportError, AttributeError):
        raise LackedError("this ComfyUI does not have that model") from None
    has_bf16 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16 if has_bf16 else torch.float16
    draw, sizes = QuickRandomTensors(comfyui, device, dtype, batch=1), sizes or block_type.published
    block = block_type.build(draw, sizes)
    first_use.seed_weights(block, set(), draw)

    def choose(planned: Planned, call: Call) -> Call:
        """With the budget of `max-autotune`. Nothing is stored."""
        kind, work = kind_of(planned, rank=0), work_of(planned, TOKENS[planned.executor.kind], blocks=1, room=None)
        asked = question(planned.executor, CompileSettings(mode="max-autotune"), kind, work)
        with closing(BlockTrials(planned, alike=lambda: 1)) as trials:
            choice = Choice(*_native.Autotuner("", None).choose(asked, trials))
        outcomes.append((f"{kind['block']} in {kind['dtype']}", choice))
        return call

    outcomes: list[tuple[str, Choice]] = []
    context = Context(CompileSettings(), Report())
    find_leaf = LeafRunners(context).find
    runner = BlockRunner("block", block.to(device), block_type, context, find_leaf, first_use.check, choose)
    runner.active = True
    with closing(runner):
        runner(**block_type.example(draw, sizes, block_type.plain_variant).arguments)
    if not outcomes:
        raise LackedError(", ".join(context.report.host_blocks))
    return outcomes[-1]
