"""Channels that put patches in the options or the conditioning."""

import torch
from comfy.patcher_extension import WrappersMP
from lorasafe.lab.seeded import noise

from .core_nodes import extra_node
from .job import GRID, TEXT_TOKENS
from .registry import DOUBLE, EVERY, FLUX, PROJ, SINGLE, channel, node_channel

NO_ATTN1 = not extra_node("nodes_flux", "FluxKVCache") and "this ComfyUI's Flux blocks call no attn1 patches"


def scaled_attention(level):
    return lambda function, q, *args, **kwargs: function(q * (1 + level), *args, **kwargs)


@channel()
def attention_override(job, level):
    job.clone().model_options["transformer_options"]["optimized_attention_override"] = scaled_attention(level)


@channel(attention="torch_flash never ran")
def options_rewritten_each_step(job, level):
    """It also drops every wrapper from them."""
    steps = []

    def wrapper(executor, x, timestep, model_options, seed):
        options = {**model_options["transformer_options"], "wrappers": {}}
        if steps:
            options["optimized_attention_override"] = scaled_attention(level)
        steps.append(timestep)
        return executor(x, timestep, {**model_options, "transformer_options": options}, seed)

    job.clone().add_wrapper(WrappersMP.PREDICT_NOISE, wrapper)


@channel(absent=NO_ATTN1, only=[*FLUX, "qwen", "krea2"])
def attn1_patch(job, level):
    def patch(q, k, v, pe, attn_mask, extra_options):
        start = extra_options.get("img_slice", [0])[0]
        return {"k": torch.cat([k[:, :, :start], k[:, :, start:].roll(level, 2)], 2), "v": v * 1.5}

    job.clone().set_model_attn1_patch(patch)


@channel(nodes=["NAGuidance"])
def nag(job, level):
    job.through("NAGuidance", nag_scale=5.0, nag_alpha=0.4 * level, nag_tau=2.5)


@channel(against="negative_prompt")
def wrapper_that_mixes_the_prompts(job, level):
    """It does something only when ComfyUI runs the positive and the negative prompt in one batch."""

    def wrapper(apply_model, inputs):
        output = apply_model(inputs["input"], inputs["timestep"], **inputs["c"])
        return output + level * (output - output.flip(0))

    job.clone().set_model_unet_function_wrapper(wrapper)
    job.options["cfg"] = 2.0


@channel(only=["klein"], nodes=["FluxKVCache"], against="reference_latents")
def kv_cache(job, level):
    """It brings `modulation_dims`, `post_input` and keys longer than the queries."""
    job.through("FluxKVCache")
    reference_latents(job, level)


@node_channel("WanAnimate2Cache", only=["animate2"])
def pose_cache(job, level):
    job.through("WanAnimate2Cache", device="cpu")
    job.extras["pose_video_latent"] = 3 * noise("pose", level, 1, 16, 1, 4, 4)


@channel(only=["flux1", "klein", "qwen", "krea2", "zimage"])
def reference_latents(job, level):
    *channels, _, _ = job.at.family.latents[0]
    job.extras["reference_latents"] = [3 * noise("reference", level, 1, *channels, 4, 4 + 2 * level)]


@channel()
def post_input(job, level):
    job.clone().set_model_post_input_patch(lambda inputs: inputs | {"img": inputs["img"].roll(level, 1)})


@channel(merged={"other code reads the weight": [PROJ]})
def block_replacement(job, level):
    """It also goes around a leaf's `forward`, and must still see the LoRA."""
    leaf = job.module(job.at.proj)

    def patch(args, extra):
        def shifted(x):
            return x + level * x @ leaf.weight.to(x.device)

        img = args["img"]  # LTX-2's is a pair: video and audio.
        return extra["original_block"](
            args | {"img": shifted(img) if torch.is_tensor(img) else (shifted(img[0]), img[1])}
        )

    job.clone().set_model_patch_replace(patch, "dit", "double_block", 0)


@channel(blocks={"unknown patch kind attn9_patch": [DOUBLE, SINGLE]}, unfuses=EVERY)
def unknown_patch_kind(job, level):
    attention_override(job, level)
    job.patcher.set_model_patch(lambda *_: None, "attn9_patch")


@channel(exact_report=False)
def five_steps(job, level):
    job.options["steps"] = 4 + level


def skipping_steps(job, node, level):
    """It skips the third step, or the fourth too. The last one always runs."""
    job.through(node, reuse_threshold=1e3, start_percent=0.0, end_percent=job.percent_at(0.75 - 0.17 * level))
    job.options["steps"] = 5


@channel(nodes=["EasyCache"], against="five_steps")
def easycache(job, level):
    skipping_steps(job, "EasyCache", level)


@node_channel("LazyCache", simple=True, against="five_steps")
def lazycache(job, level):
    skipping_steps(job, "LazyCache", level)


@channel()
def rope_options(job, level):
    job.clone().set_model_rope_options(3.0 * level, 0.0, 1.0, 5.0, 1.0, 0.0)


@channel(only=["flux1"], attention="the previous one ran")
def mask(job, level):
    tokens = TEXT_TOKENS + GRID[0] * GRID[1]
    job.extras |= {"attention_mask": 3 * noise("mask", level, 1, tokens, tokens), "attention_mask_img_shape": GRID}
