"""Channels for ControlNets and model patches: other networks, some of which borrow the model's weights or layers."""

import importlib
import types

import comfy.cldm.cldm
import comfy.controlnet
import comfy.ldm.flux.controlnet
import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.utils
import torch
from lorasafe.lab.seeded import noise

from .core_nodes import call, extra_node
from .job import GRID, filled
from .registry import channel, node_channel

BUILD = {"operations": comfy.ops.manual_cast, "dtype": torch.float32}
QWEN_FUN = hasattr(comfy.controlnet, "QwenFunControlNet")


class StandInVAE:
    """Encodes anything as one seeded latent."""

    def __init__(self, *shape):
        self.shape = shape

    def encode(self, _):
        return noise("encoded", 0, 1, *self.shape)

    def spacial_compression_encode(self):
        return 8

    def temporal_compression_decode(self):
        return 4


def model_patch(network):
    """What `ModelPatchLoader` returns."""
    devices = comfy.model_management.get_torch_device(), torch.device("cpu")
    return comfy.model_patcher.ModelPatcher(filled(network), *devices)


def hint(job, channels=3, scale=8):
    *_, height, width = job.at.family.latents[0]
    return noise("hint", 0, 1, channels, scale * height, scale * width).sigmoid()


@channel(only=["flux1"])
def controlnet(job, level):
    config = job.patcher.model.model_config.unet_config | {"depth_single_blocks": 1} | BUILD
    net, device = filled(comfy.ldm.flux.controlnet.ControlNetFlux(**config)), comfy.model_management.get_torch_device()
    control = comfy.controlnet.ControlNet(net, load_device=device, extra_conds=["y", "guidance"])
    job.extras["control"] = control.set_cond_hint(noise("hint", 0, 1, 3, 16 * GRID[0], 16 * GRID[1]), 0.2 * level)


@channel(only=["qwen"], exact_report=False, absent=not QWEN_FUN and "this ComfyUI has no Qwen Fun ControlNet")
def controlnet_that_calls_the_models_layers(job, level):
    """It does so before each call of the model."""
    sizes = {"inner_dim": job.hidden, "num_attention_heads": 1, "num_control_blocks": 1, "control_in_features": 64}
    kind = comfy.ldm.qwen_image.controlnet.QwenImageFunControlNetModel
    net = filled(kind(main_model_double=3, injection_layers=(0,), **sizes, **BUILD))
    device = comfy.model_management.get_torch_device()
    control = comfy.controlnet.QwenFunControlNet(net, compression_ratio=1, load_device=device)
    job.extras["control"] = control.set_cond_hint(hint(job, 16, 1), float(level))


def unet_controlnet(job):
    """A ControlNet's tensors that are its own, and those that the model has too."""
    config = {
        name: value for name, value in job.patcher.model.model_config.unet_config.items() if name != "out_channels"
    }
    tensors = filled(comfy.cldm.cldm.ControlNet(hint_channels=3, **config | BUILD)).state_dict()
    shared = {key: tensors.pop(key) for key in job.at.checkpoint.tensors if key in tensors}
    return tensors, shared


@channel(only=["unet"], exact_report=False)
def control_lora(job, level):
    """It copies the model's `state_dict()` as a run starts."""
    own, _ = unet_controlnet(job)
    job.extras["control"] = comfy.controlnet.ControlLora(own).set_cond_hint(hint(job), 0.5 * level)


@node_channel("DiffControlNetLoader", only=["unet"], no_range="the copy is made before sampling")
def controlnet_stored_as_a_difference(job, level):
    own, shared = unet_controlnet(job)
    tensors = {f"control_model.{key}": value for key, value in (own | {k: 0 * v for k, v in shared.items()}).items()}
    path = job.new_file("controlnet")
    comfy.utils.save_torch_file(tensors | {"difference": torch.zeros(1)}, str(path))
    job.sample()
    control = call("DiffControlNetLoader", model=job.patcher, control_net_name=path.name)[0]
    job.extras["control"] = control.set_cond_hint(hint(job), 0.5 * level)


def image_of_another_size():
    """A patch then encodes it again inside the first call of the model, and loads the model again after that."""
    return torch.zeros(1, 8, 8, 3)


@node_channel("QwenImageDiffsynthControlnet", only=["qwen"])
def qwen_model_patch(job, level):
    network = extra_node("nodes_model_patch", "QwenImageBlockWiseControlNet")(3, dim=job.hidden, **BUILD)
    given = {"vae": StandInVAE(*job.at.family.latents[0]), "image": image_of_another_size(), "strength": 0.3 * level}
    job.through("QwenImageDiffsynthControlnet", model_patch=model_patch(network), **given)


@node_channel("ZImageFunControlnet", only=["zimage"])
def z_image_model_patch(job, level):
    sizes = {"dim": job.hidden, "n_heads": 2, "n_kv_heads": 2, "ffn_dim_multiplier": 1.0, "n_control_layers": 1}
    network = importlib.import_module("comfy.ldm.lumina.controlnet").ZImage_Control(**sizes, **BUILD)
    given = {"vae": StandInVAE(*job.at.family.latents[0]), "image": image_of_another_size(), "strength": 0.3 * level}
    job.through("ZImageFunControlnet", model_patch=model_patch(network), **given)


@node_channel("WanUni3CControlnetApply", only=["wan"])
def wan_model_patch(job, level):
    sizes = dict.fromkeys(("conv_out_dim", "dim", "ffn_dim", "time_embed_dim", "out_proj_dim"), job.hidden)
    kind = importlib.import_module("comfy.ldm.wan.uni3c").WanUni3CControlnet
    network = kind(num_heads=1, num_layers=2, mid_channels=8, **sizes, **BUILD)
    given = {"vae": StandInVAE(*job.at.family.latents[0]), "render_video": image_of_another_size()}
    job.through("WanUni3CControlnetApply", model_patch=model_patch(network), strength=0.3 * level, **given)


@node_channel("USOStyleReference", only=["flux1"], simple=True)
def style_reference(job, level):
    network = extra_node("nodes_model_patch", "SigLIPMultiFeatProjModel")(4, 2, 8, job.hidden, **BUILD)
    states = noise("style", level, 1, 20, 4, 8)
    seen = types.SimpleNamespace(all_hidden_states=states, penultimate_hidden_states=states[:, -2])
    job.through("USOStyleReference", model_patch=model_patch(network), clip_vision_output=seen)


@node_channel("HypernetworkLoader", only=["unet"], simple=True)
def hypernetwork(job, level):
    width, path = job.at.family.text_width, job.new_file("hypernetworks", ".pt")
    torch.save(
        {
            "activation_func": "linear",
            width: [filled(torch.nn.Sequential(torch.nn.Linear(width, width))).state_dict()] * 2,
        },
        path,
    )
    job.through("HypernetworkLoader", hypernetwork_name=path.name, strength=float(level))
