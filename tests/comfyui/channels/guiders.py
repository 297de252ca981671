"""Channels for the core nodes that call the model: samplers, guiders, and guidance that makes further calls."""

import torch
from comfy.patcher_extension import WrappersMP

from .control import StandInVAE
from .core_nodes import call
from .registry import FLUX, channel, node_channel

ALL_STEPS = {"start_percent": 0.0, "end_percent": 1.0}
WITH_CFG = {"against": "negative_prompt"}


@node_channel("CFGGuider")
def negative_prompt(job, level):
    job.options["cfg"] = 1.0 + level


# Samplers


def flat(latent):
    samples = latent["samples"]
    return torch.cat([part.flatten() for part in (samples.unbind() if samples.is_nested else [samples])])


def sampler_channel(node, *helpers, inputs=lambda patcher, latent: {}):
    @node_channel(node, *helpers, name=node, simple=True, no_range="each step follows from the last")
    def sample(job, level):
        def sampler(patcher):
            given = {"positive": job.prompt(0), "negative": job.prompt(1), "cfg": 1.0 + level}
            latent = {"samples": job.empty_latent()}
            return flat(call(node, model=patcher, **given | {"latent_image": latent} | inputs(patcher, latent))[0])

        job.sampler = sampler


def custom_parts(patcher, latent):
    """What the nodes give that read the model's schedule."""
    schedules = [call(node, model=patcher, steps=1)[0] for node in SCHEDULERS]
    middle = call("SamplingPercentToSigma", model=patcher, sampling_percent=0.5)[0]
    sigmas = torch.tensor([sum(float(each[0]) for each in schedules[:2]) / 2.1, middle, 0])
    sampler = call("SamplerSASolver", model=patcher, eta=0.0)[0]
    return {"sigmas": sigmas, "sampler": sampler}


SCHEDULERS = ("BasicScheduler", "BetaSamplingScheduler")
sampler_channel("KSampler", inputs=lambda *_: {"steps": 2})
sampler_channel("KSamplerAdvanced", inputs=lambda *_: {"steps": 3, "start_at_step": 1})
sampler_channel("SamplerCustom", *SCHEDULERS, "SamplingPercentToSigma", "SamplerSASolver", inputs=custom_parts)


@node_channel("SDTurboScheduler", "AddNoise", only=["unet"], simple=True, leaves_our_nodes=True)
def noise_added_by_a_node(job, level):
    def sampler(patcher):
        sigmas, latent = call("SDTurboScheduler", model=patcher, steps=level)[0], {"samples": job.empty_latent()}
        return flat(
            call("AddNoise", model=patcher, noise=call("RandomNoise")[0], sigmas=sigmas, latent_image=latent)[0]
        )

    job.sampler = sampler


@node_channel(
    "ARVideoI2V",
    "SamplerARVideo",
    only=["causal_wan"],
    no_range="each frame follows from the last",
    attention="torch_flash never ran",
)
def frame_by_frame(job, level):
    """The sampler keeps the k and v of the prompt and of earlier frames."""

    def sampler(patcher):
        given = {"positive": job.prompt(0), "negative": job.prompt(1), "cfg": 1.0, "latent_image": latent}
        parts = {"sampler": call("SamplerARVideo")[0], "sigmas": torch.tensor([1, 0.5 / level, 0])}
        return flat(call("SamplerCustom", model=patcher, **given, **parts)[0])

    image = {"vae": StandInVAE(16, 1, 4, 4), "start_image": torch.zeros(1, 8, 8, 3)}
    (latent,) = job.through("ARVideoI2V", width=32, height=32, length=9, **image)
    job.sampler = sampler


# Guiders


def guider_channel(node, inputs, **facts):
    """`inputs(job)` gives the node's inputs other than the model."""

    @node_channel(node, name=node, **facts)
    def guide(job, level):
        job.guider = lambda patcher, *_: call(node, model=patcher, **inputs(job))[0]


def prompts(job, *names):
    return {name: job.prompt(seed) for seed, name in enumerate(names)}


guider_channel("BasicGuider", lambda job: {"conditioning": job.prompt(2)}, simple=True)
guider_channel("DualCFGGuider", lambda job: prompts(job, "cond1", "cond2", "negative"))
guider_channel("PerpNegGuider", lambda job: prompts(job, "positive", "negative", "empty_conditioning"), simple=True)
guider_channel("LTXVDualCFGGuider", lambda job: prompts(job, "positive", "negative"), only=["ltx2"], simple=True)


def two_models(job, level, pair):
    """`pair(patcher)` gives the positive and the negative model."""

    def guider(patcher, positive, negative, _):
        first, second = pair(patcher)
        given = {"positive": positive, "negative": negative, "cfg": 1.0 + level}
        return call("DualModelGuider", model=first, model_negative=second, **given)[0]

    job.guider = guider


@node_channel("DualModelGuider", **WITH_CFG)
def second_model_with_the_same_nodes(job, level):
    two_models(job, level, lambda patcher: (patcher, job.alike(job.at.other_model())))


def plain_model_beside(job, patcher):
    other = job.at.other_model()
    other.load_device = patcher.load_device
    return other


@node_channel("DualModelGuider", **WITH_CFG)
def our_nodes_on_the_first_model_alone(job, level):
    two_models(job, level, lambda patcher: (patcher, plain_model_beside(job, patcher)))


@node_channel("DualModelGuider", unplanned=True, **WITH_CFG)
def our_nodes_on_the_second_model_alone(job, level):
    two_models(job, level, lambda patcher: (plain_model_beside(job, patcher), patcher))


@node_channel("DualModelGuider")
def one_model_on_both_inputs(job, level):
    two_models(job, level, lambda patcher: (patcher, patcher))


# Guidance that calls the model again


def guidance_channel(node, inputs=lambda job: {}, **facts):
    @node_channel(node, name=node, **WITH_CFG | facts)
    def guide(job, level):
        job.through(node, **inputs(job))
        job.options["cfg"] = 1.0 + level


def skipping(job):
    return {"double_layers": "0", "single_layers": "", **ALL_STEPS}


guidance_channel(
    "PerpNeg", lambda job: {"empty_conditioning": job.prompt(2)}, only=[*FLUX, "zimage", "qwen", "wan", "krea2"]
)
guidance_channel("SkipLayerGuidanceDiT", skipping)
guidance_channel("SkipLayerGuidanceDiTSimple", skipping, simple=True, only=["flux1", "wan"])
guidance_channel("SkipLayerGuidanceSD3", lambda job: {"layers": "1", **ALL_STEPS}, simple=True, only=["flux1", "wan"])
guidance_channel("PerturbedAttentionGuidance", only=["unet"])
guidance_channel("SelfAttentionGuidance", only=["unet"])
guidance_channel("LTXVModalityGuidance", only=["ltx2"], simple=True)
guidance_channel("LTXVSpatioTemporalGuidance", lambda job: {"blocks": "1"}, only=["ltx2"])


@node_channel("LTXVReferenceAudio", only=["ltx2"], simple=True)
def reference_audio(job, level):
    sound, vae = {"waveform": torch.zeros(1, 2, 8), "sample_rate": 44_100}, StandInVAE(8, 3, 16)
    given = prompts(job, "positive", "negative") | {"reference_audio": sound, "audio_vae": vae}
    positive, _ = job.through("LTXVReferenceAudio", identity_guidance_scale=3.0 * level, **given)
    job.extras["ref_audio"] = positive[0][1]["ref_audio"]


@node_channel("ContextWindowsManual", only=["wan"])
def context_windows(job, level):
    job.through("ContextWindowsManual", context_length=2, context_overlap=1, dim=2)
    job.options["latents"] = ((16, 2 + level, 4, 4),)


@node_channel("WanContextWindowsManual", only=["wan"], simple=True, against="context_windows")
def wan_context_windows(job, level):
    job.through("WanContextWindowsManual", context_length=1, context_overlap=0)
    job.options["latents"] = ((16, 2 + level, 4, 4),)


@node_channel("LTXVContextWindows", only=["ltx2"], simple=True)
def ltx_context_windows(job, level):
    job.through("LTXVContextWindows", context_length=9, context_overlap=8)
    job.options["latents"] = ((128, 2 + level, 2, 2), job.at.family.latents[1])


@channel(exact_report=False)
def wrapper_that_calls_the_model_twice(job, level):
    def wrapper(executor, x, *args, **kwargs):
        first, second = (executor(each, *args, **kwargs) for each in (x, scaled(x, level + 1)))
        return first + second if torch.is_tensor(first) else [a + b for a, b in zip(first, second, strict=True)]

    job.clone().add_wrapper(WrappersMP.DIFFUSION_MODEL, wrapper)


def scaled(x, factor):
    return x * factor if torch.is_tensor(x) else [part * factor for part in x]
