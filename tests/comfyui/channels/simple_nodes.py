"""Channels for the core nodes that only clone a model and give it an option, a schedule or a common kind of patch."""

import comfy.utils
import torch

from .core_nodes import call
from .job import cfg_guider
from .registry import node_channel

FLOW, UNET = ["flux1", "wan", "zimage"], ["unet"]
SCALED = {"q": 2.0, "k": 1.0, "v": 1.5, "out": 1.0}


def simple(node, only=FLOW, against="negative_prompt", merges_all=False, **inputs):
    @node_channel(node, name=node, only=only, simple=True, against=against, merges_all=merges_all)
    def apply(job, level):
        job.through(node, **inputs)
        job.options |= {"cfg": 1.0 + level}


# Guidance
simple("APG", norm_threshold=1.0)
simple("CFGNorm", strength=0.9)
simple("CFGOverride", cfg=3.0)
simple("CFGZeroStar")
simple("Epsilon Scaling", scaling_factor=1.2)
simple("FreSca", scale_low=2.0, freq_cutoff=1)
simple("Mahiro")
simple("RenormCFG", ["zimage"], renorm_cfg=0.5)
simple("RescaleCFG")
simple("TCFG", ["flux1", "zimage"])
simple("TemporalScoreRescaling", tsr_k=0.5)
simple("VideoLinearCFGGuidance", UNET)
simple("VideoTriangleCFGGuidance", UNET)
simple("LatentApplyOperationCFG", operation=lambda latent: latent.tanh())

# Schedules
simple("ModelSamplingAuraFlow", ["wan"])
simple("ModelSamplingSD3", ["zimage"])
simple("ModelSamplingFlux", ["wan"])
simple("ModelSamplingLTXV", ["wan"])
simple("ModelSamplingDiscrete", UNET, sampling="v_prediction")
simple("ModelSamplingContinuousEDM", UNET)
simple("ModelSamplingContinuousV", UNET)
simple("ModelSamplingStableCascade", UNET)
simple("MiniMaxH3SigmaShift", ["h3"], shift_video=3.0)

# Patches of a UNet
simple("FreeU", UNET)
simple("FreeU_V2", UNET)
simple("PatchModelAddDownscale", UNET, block_number=1, end_percent=1.0)
simple("UNetSelfAttentionMultiply", UNET, merges_all=True, **SCALED)
simple("UNetCrossAttentionMultiply", UNET, merges_all=True, **SCALED)

# The model's own options
simple("ScaleROPE", ["flux1", "wan"], scale_x=3.0)

# These change nothing here. Each is a clone that must keep our nodes' work.
simple("DifferentialDiffusion", against="DifferentialDiffusion")
simple("ModelNoiseScale", ["wan", "zimage"], against="ModelNoiseScale")
simple("UNetTemporalAttentionMultiply", UNET, against="UNetTemporalAttentionMultiply")
simple("ChromaRadianceOptions", ["chroma"], against="ChromaRadianceOptions", nerf_tile_size=4)
simple("wanBlockSwap", ["wan"], against="wanBlockSwap")
simple("ModelComputeDtype", against="ModelComputeDtype", dtype="fp32")


def seeded_channel(node, inputs, **facts):
    @node_channel(node, name=node, only=UNET, simple=True, **facts)
    def apply(job, level):
        job.undo.enter_context(torch.random.fork_rng([]))
        torch.manual_seed(level)
        job.through(node, **inputs)


seeded_channel("TomePatchModel", {})
seeded_channel("HyperTile", {"tile_size": 32, "swap_size": 1}, attention="the previous one ran")


@node_channel(
    "ModelAttentionBackend",
    simple=True,
    against="ModelAttentionBackend",
    attention="another node's override",
    name="ModelAttentionBackend",
)
def attention_back_end(job, level):
    job.through("ModelAttentionBackend", attention="pytorch attention")


@node_channel(
    "TorchCompileModel",
    only=["flux1", "wan"],
    against="stock_compile",
    simple=True,
    merges_all=True,
    refused={"compile": "are both on this model"},
)
def stock_compile(job, level):
    job.undo.enter_context(torch.compiler.set_stance("force_eager"))
    job.through("TorchCompileModel", backend="inductor")


# LoRA loaders


def loader_channel(node, **inputs):
    @node_channel(node, name=node, simple=True)
    def load(job, level):
        path = job.new_file("loras")
        job.at.lora(5, 2, layers=[job.at.proj], size=0.5).save(path)
        job.through(node, lora_name=path.name, strength_model=float(level), **inputs)


loader_channel("LoraLoader", clip=None)
loader_channel("LoraLoaderModelOnly")
loader_channel("LoraLoaderBypass", clip=None)
loader_channel("LoraLoaderBypassModelOnly")


@node_channel("LoraModelLoader", simple=True)
def lora_from_training(job, level):
    job.through("LoraModelLoader", lora=job.at.lora(5, 2).tensors, strength_model=float(level))


@node_channel("GetICLoRAParameters", "LoraLoaderModelOnly", only=["ltx2"], simple=True)
def header_of_a_lora_read_from_the_model(job, level):
    def guider(patcher, positive, negative, _):
        cfg = call("GetICLoRAParameters", iclora_model=patcher)[0]["reference_downscale_factor"]
        return cfg_guider(patcher, positive, negative, cfg)

    path, tensors = job.new_file("loras"), job.at.lora(5, 2, layers=[job.at.proj], size=0.0).tensors
    comfy.utils.save_torch_file(tensors, str(path), {"reference_downscale_factor": str(1 + level)})
    job.through("LoraLoaderModelOnly", lora_name=path.name)
    job.guider = guider
