"""Channels that act on the MODEL itself, or load it at another time than the sampler does."""

import functools

import comfy.controlnet
import comfy.hooks
import comfy.ldm.flux.controlnet
import comfy.ldm.flux.math
import comfy.model_management
import comfy.ops
import comfy.sd
import comfy.weight_adapter
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from lorasafe.engine.placement.routing import moved
from lorasafe.lab.comfyui import zoo

from .registry import channel
from .weights import bias_and_norm, diff


@channel(exact_report=False, merges_all=True)
def callback_on_load(job, level):
    """It must be called once for the load before the first step."""
    loads = []
    first_loads = functools.cache(lambda: sum(loads))
    job.clone().add_callback(CallbacksMP.ON_LOAD, lambda *_: loads.append(level))
    job.patcher.set_model_sampler_post_cfg_function(lambda inputs: inputs["denoised"] * (1 + first_loads()))


@channel(no_range="the stock loader drops the attribute, so the runs with and without it differ in more")
def attribute_on_the_model(job, level):
    """As LanPaint's sampler does, it reads its setting back from the guider's patcher."""

    def wrapper(executor, *args, **kwargs):
        return executor(*args, **kwargs) * getattr(executor.class_obj.model_patcher, "gain_of_another_pack", 1)

    job.clone().add_wrapper(WrappersMP.PREDICT_NOISE, wrapper)
    job.patcher.gain_of_another_pack = 1 + level


@functools.cache
def inputs_of_a_call(subject):
    calls, patcher = [], subject.model()
    patcher.model.diffusion_model.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    zoo.sample(subject.family, patcher, steps=1)
    return calls[0]


@channel(leaves_our_nodes=True)
def sampler_with_its_own_loop(job, level):
    """As XLabs' does: it loads the model and calls it. ComfyUI's sampler has run it before."""
    args, kwargs = inputs_of_a_call(job.at)

    def sampler(patcher):
        zoo.sample(job.at.family, patcher, steps=1)
        comfy.model_management.load_models_gpu([patcher])
        there = {name: moved(value, patcher.load_device) for name, value in kwargs.items()}
        output = patcher.model.diffusion_model(*moved(args, patcher.load_device), **there | {"transformer_options": {}})
        return level * (output if torch.is_tensor(output) else output[0])

    job.sampler = sampler


def loading(job, kind):
    """Has a wrapper of this kind load the MODEL that the sampler was given, as packs that swap models in do."""
    bias_and_norm(job, 1)

    def wrapper(executor, *args, **kwargs):
        comfy.model_management.load_models_gpu([job.patcher])
        return executor(*args, **kwargs)

    job.clone().add_wrapper(kind, wrapper)


@channel(exact_report=False)
def load_inside_a_call(job, level):
    diff(job, level)
    loading(job, WrappersMP.DIFFUSION_MODEL)


@channel(exact_report=False)
def load_between_calls(job, level):
    diff(job, level)
    loading(job, WrappersMP.PREDICT_NOISE)
