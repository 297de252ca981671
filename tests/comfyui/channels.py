"""Every way in which a patch reaches a model.

A channel takes a `Job` and a level, 1 or 2, which give different images. It changes the job's patcher, its
sampling options, or the shared model until `job.undo` closes.
"""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import tempfile
import types

import comfy.controlnet
import comfy.hooks
import comfy.ldm.flux.controlnet
import comfy.ldm.flux.math
import comfy.model_management
import comfy.ops
import comfy.sd
import comfy.weight_adapter
import pytest
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from helpers import NO_NORM_CALLS
from lorasafe.engine.placement.routing import moved
from lorasafe.lab.comfyui import seeded, zoo
from lorasafe.lab.seeded import Spec, lora, noise
from subjects import Subject

QKV, PROJ, LINEAR2 = "double_blocks.0.img_attn.qkv", "double_blocks.0.img_attn.proj", "single_blocks.0.linear2"
DOUBLE, SINGLE = "double_blocks.0", "single_blocks.0"
"""FLUX.1's modules, in which a channel says what the report must list."""
GRID, TEXT_TOKENS = (3, 5), 7
FLUX = ("flux1", "klein", "chroma")


@dataclasses.dataclass
class Job:
    at: Subject
    patcher: object
    undo: contextlib.ExitStack
    extras: dict = dataclasses.field(default_factory=dict)
    """For the conditioning."""
    options: dict = dataclasses.field(default_factory=dict)
    """For `zoo.sample`, and `latents` for another size."""
    sampler: object = None
    """A function of the patcher that stands in for ComfyUI's sampler."""

    def clone(self):
        self.patcher = self.patcher.clone()
        return self.patcher

    def module(self, path):
        """As loaded, whichever sibling's object patches the shared model holds now."""
        return self.patcher.get_model_object(f"diffusion_model.{path}" if path else "diffusion_model")

    def add_patch(self, key, patch, *strengths):
        assert self.clone().add_patches({key: patch}, *strengths)

    @property
    def hidden(self):
        return self.at.linears[self.at.proj][0]

    def sample(self):
        if self.sampler:
            return self.sampler(self.patcher)
        options = dict(self.options)
        family = self.at.family.resized(options.pop("latents", None))
        positive, negative = (zoo.conditioning(family, TEXT_TOKENS, seed, **self.extras) for seed in (0, 1))
        return zoo.sample(family, self.patcher, positive=positive, negative=negative, **options)


@dataclasses.dataclass(frozen=True)
class Channel:
    apply: object
    leaves: dict
    """The leaves of FLUX.1 that it sends to the host, by reason."""
    blocks: dict
    merged: dict
    """The layers on which it keeps LoRAs from being a branch, by reason; `None` for every layer."""
    only: tuple | None
    """The subjects that it is written for, if not all."""
    needs: str | None
    """The field of a subject that must name a module."""
    lacks: str | None
    """Why it cannot run here."""
    exact_report: bool
    """Whether `leaves`, `blocks` and `merged` are all that the compile node reports, on a model that lives on."""
    leaves_our_nodes: bool
    """Whether what is sampled is another model, or goes around the sampler, so that our nodes have no run."""

    def fits(self, subject):
        return (not self.only or subject.name in self.only) and (not self.needs or getattr(subject, self.needs))


CHANNELS = {}


def channel(
    leaves=None, blocks=None, merged=None, only=None, needs=None, lacks=None, exact_report=True, leaves_our_nodes=False
):
    def register(function):
        expected = [
            {reason: paths and set(paths) for reason, paths in (group or {}).items()}
            for group in (leaves, blocks, merged)
        ]
        facts = only, needs, lacks or None, exact_report and not leaves_our_nodes, leaves_our_nodes
        CHANNELS[function.__name__] = Channel(function, *expected, *facts)
        return function

    return register


def extra_node(module, name):
    """One of ComfyUI's own nodes, or `None` on a host without it."""
    with contextlib.suppress(ModuleNotFoundError):
        return getattr(importlib.import_module(f"comfy_extras.{module}"), name, None)


def weight_key(path):
    return f"diffusion_model.{path}.weight"


def like(job, path, name, size=0.02):
    return noise(name, 0, *job.at.linears[path]) * size


NO_BYPASS = not hasattr(comfy.sd, "load_bypass_lora_for_models") and "this ComfyUI has no bypass LoRA"
NO_ATTN1 = not extra_node("nodes_flux", "FluxKVCache") and "this ComfyUI's Flux blocks call no attn1 patches"


# Weights


@channel()
def second_lora(job, level):
    job.patcher = seeded.with_lora(job.patcher, job.at.lora(7, 3), level)


@channel(only=["flux1"])
def lora_in_diffusers_names(job, level):
    layers = [path for path in job.at.linears if "_blocks.0." in path]
    file = lora(Spec("flux1", job.hidden), 7, 3, naming="diffusers", layers=layers)
    job.patcher = seeded.with_lora(job.patcher, file, level)


@channel(merged={"diff patch": [PROJ]})
def diff(job, level):
    job.add_patch(weight_key(job.at.proj), ("diff", (like(job, job.at.proj, "diff"),)), level)


@channel(merged={"diff patch": [QKV]})
def diff_with_offset(job, level):
    rows = job.at.linears[job.at.qkv][0] // 3
    job.add_patch(
        (weight_key(job.at.qkv), (0, 2 * rows, rows)), ("diff", (like(job, job.at.qkv, "diff")[:rows],)), level
    )


@channel(merged={"set patch": [PROJ]})
def set_weight(job, level):
    job.add_patch(weight_key(job.at.proj), ("set", (like(job, job.at.proj, "set", 0.05 * level),)))


@channel()
def bias_and_norm(job, level):
    if job.module(job.at.proj).bias is not None:
        job.add_patch(f"diffusion_model.{job.at.proj}.bias", ("diff", (noise("bias", 0, job.hidden),)), level)
    ((name, weight),) = job.module(job.at.key_norm).named_parameters()
    job.add_patch(f"diffusion_model.{job.at.key_norm}.{name}", ("diff", (noise("norm", 0, len(weight)),)), level)


@channel(merged={"a patch that scales the weight": [PROJ]})
def strength_model(job, level):
    factors = (noise("up", 0, job.hidden, 2) * 0.1, noise("down", 0, 2, job.hidden) * 0.1)
    job.add_patch(
        weight_key(job.at.proj), comfy.weight_adapter.LoRAAdapter(set(), (*factors, *[None] * 4)), 1.0, 0.3 * level
    )


def adapter_channel(name, reason, tensors):
    """A file with `tensors(hidden)`, by suffix, on one square layer."""

    def apply(job, level):
        shapes = tensors(job.hidden)
        file = {
            f"diffusion_model.{job.at.proj}.{suffix}": noise(suffix, 0, *shape) * 0.2
            for suffix, shape in shapes.items()
        }
        file[f"diffusion_model.{job.at.proj}.alpha"] = torch.tensor(2.0)
        job.patcher = comfy.sd.load_lora_for_models(job.patcher, None, file, 0.5 * level, 0)[0]

    apply.__name__ = name
    channel(merged={reason: [PROJ]})(apply)


def pair(n, first, second):
    return {first: (n, 2), second: (2, n)}


adapter_channel("loha", "LoHa", lambda n: pair(n, "hada_w1_a", "hada_w1_b") | pair(n, "hada_w2_a", "hada_w2_b"))
adapter_channel("lokr", "LoKr", lambda n: {"lokr_w1": (4, 4), "lokr_w2": (n // 4, n // 4)})
adapter_channel("glora", "GLoRA", lambda n: pair(n, "a2.weight", "a1.weight") | pair(n, "b2.weight", "b1.weight"))
adapter_channel("oft", "OFT", lambda n: {"oft_blocks": (n // 8, 8, 8)})
adapter_channel("boft", "BOFT", lambda n: {"oft_blocks": (2, n // 8, 8, 8)})
adapter_channel("dora", "DoRA", lambda n: pair(n, "lora_up.weight", "lora_down.weight") | {"dora_scale": (n, 1)})


@channel(merged={"a patch that resizes its layer": ["vector_in.in_layer"]}, only=["flux1"])
def reshape(job, level):
    outputs, inputs = job.at.linears["vector_in.in_layer"]
    weights = (noise("up", 0, outputs, 2) * 0.1, noise("down", 0, 2, inputs) * 0.1, None, None, None, [outputs, inputs])
    job.add_patch(weight_key("vector_in.in_layer"), comfy.weight_adapter.LoRAAdapter(set(), weights), level)


@channel(merged={"weight wrapper": [PROJ]})
def weight_wrapper(job, level):
    job.clone().add_weight_wrapper(weight_key(job.at.proj), lambda weight: weight.clamp(-0.02 * level, 0.02 * level))


@channel(merged={"diff patch": [LINEAR2]})
def low_vram(job, level):
    def offload_everything(executor, patcher, *args, **kwargs):
        loaded = executor(patcher, *args, **kwargs)
        patcher.partially_unload(patcher.offload_device, 1e30)
        placed = hasattr(patcher, "budgets")  # A placement gives weights up as they are, and loads them again.
        assert placed or patcher.get_model_object(f"diffusion_model.{job.at.mlp_out}").weight_function
        return loaded

    job.add_patch(weight_key(job.at.mlp_out), ("diff", (like(job, job.at.mlp_out, "diff"),)), level)
    job.patcher.add_wrapper(WrappersMP.PREPARE_SAMPLING, offload_everything)


@channel(merged={"diff patch": [LINEAR2]}, lacks=not torch.cuda.is_available() and "dynamic VRAM needs an NVIDIA GPU")
def dynamic_vram(job, level):
    if not getattr(job.patcher, "is_dynamic", bool)():
        pytest.skip("this ComfyUI was loaded without dynamic VRAM")
    job.add_patch(weight_key(job.at.mlp_out), ("diff", (like(job, job.at.mlp_out, "diff"),)), level)


@channel()
def hook_keyframes(job, level):
    hooks, keyframes = (
        comfy.hooks.create_hook_lora(job.at.lora(9, 2).tensors, 1.0, 0.0),
        comfy.hooks.HookKeyframeGroup(),
    )
    for strength, start in ((0.5, 0.0), (-1.0 * level, 0.3)):
        keyframes.add(comfy.hooks.HookKeyframe(strength, start))
    hooks.set_keyframes_on_hooks(keyframes)
    job.extras["hooks"] = hooks


@channel(
    leaves={"replaced forward": [PROJ]},
    lacks=NO_BYPASS,
)
def bypass_lora(job, level):
    file = job.at.lora(5, 2, layers=[job.at.proj], size=0.5).tensors
    job.patcher = comfy.sd.load_bypass_lora_for_models(job.patcher, None, file, level, 0)[0]


@channel(lacks=NO_BYPASS, exact_report=False)
def bypass_lora_on_every_layer(job, level):
    layers = [path for path in job.at.linears if path.startswith((job.at.first, job.at.last))]
    job.patcher = comfy.sd.load_bypass_lora_for_models(
        job.patcher, None, job.at.lora(5, layers=layers).tensors, level, 0
    )[0]


@channel(exact_report=False)
def hook_after_other_patches(job, level):
    """A DoRA and a scaled weight give another result in the other order."""
    file = job.at.lora(9, 2, layers=[job.at.proj]).tensors
    file[f"diffusion_model.{job.at.proj}.dora_scale"] = 1 + 0.2 * level * noise("magnitude", 0, job.hidden, 1)
    strength_model(job, level)
    job.extras["hooks"] = comfy.hooks.create_hook_lora(file, 1.0, 0.0)


@channel(exact_report=False)
def callback_on_load(job, level):
    """It must be called once for a load."""
    loads = []
    job.clone().add_callback(CallbacksMP.ON_LOAD, lambda *_: loads.append(level))
    job.patcher.set_model_sampler_post_cfg_function(lambda inputs: inputs["denoised"] * (1 + sum(loads)))


# Core nodes that read weights


def other_model(job):
    return zoo.load(zoo.checkpoint(job.at.family, seed=1))


@channel(exact_report=False)
def merged_with_another_model(job, level):
    merge = extra_node("nodes_model_merging", "ModelMergeSimple")().merge
    job.patcher = merge(job.patcher, other_model(job), 1 - 0.1 * level)[0]


@channel(leaves_our_nodes=True)
def merged_into_another_model(job, level):
    job.sample()  # It is read as a run has left it.
    merge = extra_node("nodes_model_merging", "ModelMergeSimple")().merge
    job.patcher = merge(other_model(job), job.patcher, 0.1 * level)[0]


@channel(leaves_our_nodes=True)
def saved_and_loaded(job, level):
    diff(job, level)
    job.sample()
    path = f"{job.undo.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))}/saved.safetensors"
    comfy.sd.save_checkpoint(path, job.patcher, metadata=dict(job.at.checkpoint.metadata))
    job.patcher = comfy.sd.load_diffusion_model(path, {"dtype": torch.float32})


@channel(exact_report=False)
def sampled_again_after_a_save(job, level):
    """A save makes ComfyUI merge every patch, which must not then be applied a second time."""
    diff(job, level)
    job.sample()
    comfy.model_management.load_models_gpu([job.patcher], force_patch_weights=True)


# Modules


def rolled(streams, level):
    """A block's output with its tokens moved along."""
    return tuple(rolled(stream, level) for stream in streams) if isinstance(streams, tuple) else streams.roll(level, -2)


class Squashed(torch.nn.Module):
    """Not linear in the weights of `inner`."""

    def __init__(self, inner, level):
        super().__init__()
        self.inner, self.level = (inner,), level

    def forward(self, *args, **kwargs):
        return torch.tanh(self.inner[0](*args, **kwargs) * self.level)


@channel(leaves={"replaced forward": [QKV]}, merged={"replaced layer": [QKV]})
def replaced_leaf_forward(job, level):
    leaf = job.module(job.at.qkv)
    forward = lambda x: torch.tanh(level * torch.nn.functional.linear(x, leaf.weight, leaf.bias))  # noqa: E731
    job.clone().add_object_patch(f"diffusion_model.{job.at.qkv}.forward", forward)


@channel(leaves={"replaced by Linear": [PROJ]}, merged={"replaced layer": [PROJ]})
def replaced_leaf(job, level):
    leaf = torch.nn.Linear(job.hidden, job.hidden, device="meta")
    leaf.weight = torch.nn.Parameter(like(job, job.at.proj, "new", 0.05 * level), requires_grad=False)
    leaf.bias = torch.nn.Parameter(torch.zeros(job.hidden), requires_grad=False)
    job.clone().add_object_patch(f"diffusion_model.{job.at.proj}", leaf)
    job.add_patch(weight_key(job.at.proj), ("diff", (torch.zeros_like(leaf.weight),)))  # So that ComfyUI loads it.


@channel(blocks={"replaced pre_norm": [SINGLE]}, needs="pre_norm", lacks=NO_NORM_CALLS)
def replaced_norm(job, level):
    job.clone().add_object_patch(f"diffusion_model.{job.at.pre_norm}", Squashed(torch.nn.Identity(), level))


@channel(blocks={"replaced forward": [SINGLE]})
def replaced_block_forward(job, level):
    block = job.module(job.at.last)
    forward = lambda *args, **kwargs: rolled(type(block).forward(block, *args, **kwargs), level)  # noqa: E731
    job.clone().add_object_patch(f"diffusion_model.{job.at.last}.forward", forward)


@channel(blocks={"replaced forward": [SINGLE]})
def replaced_class_forward(job, level):
    kind = type(job.module(job.at.last))
    forward = kind.forward
    job.undo.callback(setattr, kind, "forward", forward)
    kind.forward = lambda *args, **kwargs: rolled(forward(*args, **kwargs), level)


@channel(exact_report=False)
def block_forwards_swapped_for_one_call(job, level):
    """As ComfyUI-NAG does. It puts back what it found, as an attribute of the block."""
    model, blocks = job.module(""), [job.module(job.at.first), job.module(job.at.last)]

    def own_forward(block, *args, **kwargs):
        return rolled(type(block).forward(block, *args, **kwargs), level)

    def forward(*args, **kwargs):
        found = [block.forward for block in blocks]
        for block in blocks:
            block.forward = types.MethodType(own_forward, block)
        try:
            return type(model).forward(model, *args, **kwargs)
        finally:
            for block, earlier in zip(blocks, found, strict=True):
                block.forward = earlier

    model.forward = forward
    job.undo.callback(vars(model).pop, "forward")


@channel(exact_report=False)
def forward_that_drops_the_options(job, level):
    """As TeaCache, WaveSpeed and PuLID do."""
    model = job.module("")
    name = "forward_orig" if hasattr(model, "forward_orig") else "_forward"
    method = getattr(type(model), name)

    def forward(*args, **kwargs):
        given = inspect.signature(method).bind(model, *args, **kwargs)
        given.arguments["transformer_options"] = {}
        output = method(*given.args, **given.kwargs)
        return output * (1 + level) if torch.is_tensor(output) else [part * (1 + level) for part in output]

    job.clone().add_object_patch(f"diffusion_model.{name}", forward)


@channel(only=FLUX)
def replaced_rope(job, level):
    rope = comfy.ldm.flux.math.apply_rope
    job.undo.callback(setattr, comfy.ldm.flux.math, "apply_rope", rope)
    comfy.ldm.flux.math.apply_rope = lambda q, k, pe: rope(q, k, pe.roll(level, 2))


@channel(only=["flux1"])
def forward_orig(job, level):
    """As TeaCache and PuLID do: it calls parts of a block itself, and changes the blocks' input."""

    def patched(self, img, *args, **kwargs):
        shift = self.double_blocks[0].img_mod(img.new_ones(1, job.hidden))[0].shift
        return type(self).forward_orig(self, img + level * shift[..., : img.shape[-1]], *args, **kwargs)

    job.clone().add_object_patch("diffusion_model.forward_orig", types.MethodType(patched, job.module("")))


def hook(job, path, level):
    def squash(_, __, y):
        return torch.tanh(level * y) if torch.is_tensor(y) else rolled(y, level)

    job.undo.callback(job.module(path).register_forward_hook(squash).remove)


@channel(leaves={"forward hook": [QKV, f"{SINGLE}.linear1"]})
def leaf_hooks(job, level):
    hook(job, job.at.qkv, level)
    handle = job.module(job.at.mlp_in).register_forward_pre_hook(lambda _, args: args[0].roll(level, -2))
    job.undo.callback(handle.remove)


@channel(leaves={"forward hook": [f"{SINGLE}.linear1"]})
def hook_that_reuses_its_output(job, level):
    kept = []

    def first_output(_, __, y):
        kept.append(y * level)
        return kept[0]

    job.undo.callback(job.module(job.at.mlp_in).register_forward_hook(first_output).remove)


@channel(blocks={"forward hook on img_attn.norm.key_norm": [DOUBLE], "forward hook on mlp_act": [SINGLE]}, only=FLUX)
def norm_and_activation_hooks(job, level):
    hook(job, f"{job.at.first}.img_attn.norm.key_norm", level)
    hook(job, f"{job.at.last}.mlp_act", level)


@channel(leaves={"forward hook on img_mlp.1": [f"{DOUBLE}.img_mlp.0", f"{DOUBLE}.img_mlp.2"]}, only=FLUX)
def mlp_activation_hook(job, level):
    hook(job, f"{job.at.first}.img_mlp.1", level)


@channel(exact_report=False)
def hooks_on_all_but_the_leaves(job, level):
    for path, module in job.module(job.at.first).named_modules(prefix=job.at.first):
        if not module._modules and path not in job.at.linears:
            hook(job, path, level)


@channel(exact_report=False, needs="pre_norm", only=[*FLUX, "qwen", "wan"])
def norm_gains_a_weight_between_steps(job, level):
    norm, neighbour = job.module(job.at.pre_norm), job.module(job.at.key_norm)

    def gain(*_):
        weight = torch.full((job.hidden,), 1.0 + level, device=next(neighbour.parameters()).device)
        norm.weight = torch.nn.Parameter(weight, requires_grad=False)

    job.options["callback"] = gain
    job.undo.callback(setattr, norm, "weight", None)


@channel()
def block_and_modulation_hooks(job, level):
    for path in filter(None, (job.at.last, job.at.modulation)):
        hook(job, path, level)


@channel(blocks={"global module hook": [DOUBLE, SINGLE]})
def global_hook(job, level):
    def squash(module, _, y):
        return torch.tanh(level * y) if type(module).__name__ in ("LayerNorm", "RMSNorm") else None

    job.undo.callback(torch.nn.modules.module.register_module_forward_hook(squash).remove)


@channel(leaves={"forward hook": [PROJ]})
def hook_added_between_steps(job, level):
    job.options["callback"] = lambda step, *_: hook(job, job.at.proj, level) if step == 0 else None


@channel(leaves={"replaced forward": [PROJ]})
def leaf_wrapped_inside_the_call(job, level):
    leaf = job.module(job.at.proj)

    def wrapper(executor, *args, **kwargs):
        inner = leaf.forward
        leaf.forward = lambda x: torch.tanh(level * inner(x))
        try:
            return executor(*args, **kwargs)
        finally:
            leaf.forward = inner

    job.clone().add_wrapper(WrappersMP.DIFFUSION_MODEL, wrapper)


@channel(leaves={"replaced forward": [PROJ]}, merged={"other code reads the weight": [PROJ]})
def leaf_replaced_between_steps(job, level):
    leaf = job.module(job.at.proj)

    def replace(step, *_):
        if step == 0:
            leaf.forward = lambda x: torch.tanh(level * type(leaf).forward(leaf, x))
            job.undo.callback(delattr, leaf, "forward")

    job.options["callback"] = replace


# Options


def scaled_attention(level):
    return lambda function, q, *args, **kwargs: function(q * (1 + level), *args, **kwargs)


@channel()
def attention_override(job, level):
    job.clone().model_options["transformer_options"]["optimized_attention_override"] = scaled_attention(level)


@channel()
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


@channel(lacks=NO_ATTN1, only=[*FLUX, "qwen", "krea2"])
def attn1_patch(job, level):
    def patch(q, k, v, pe, attn_mask, extra_options):
        start = extra_options.get("img_slice", [0])[0]
        return {"k": torch.cat([k[:, :, :start], k[:, :, start:].roll(level, 2)], 2), "v": v * 1.5}

    job.clone().set_model_attn1_patch(patch)


@channel(lacks=not extra_node("nodes_nag", "NAGuidance") and "this ComfyUI has no NAG node")
def nag(job, level):
    job.patcher = extra_node("nodes_nag", "NAGuidance").execute(job.patcher, 5.0, 0.4 * level, 2.5)[0]


@channel()
def wrapper_that_mixes_the_prompts(job, level):
    """It does something only when ComfyUI runs the positive and the negative prompt in one batch."""

    def wrapper(apply_model, inputs):
        output = apply_model(inputs["input"], inputs["timestep"], **inputs["c"])
        return output + level * (output - output.flip(0))

    job.clone().set_model_unet_function_wrapper(wrapper)
    job.options["cfg"] = 2.0


@channel(only=["klein"], lacks=NO_ATTN1)
def kv_cache(job, level):
    """It brings `modulation_dims`, `post_input` and keys longer than the queries."""
    job.patcher = extra_node("nodes_flux", "FluxKVCache").execute(job.patcher)[0]
    reference_latents(job, level)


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


@channel(blocks={"unknown patch kind attn9_patch": [DOUBLE, SINGLE]})
def unknown_patch_kind(job, level):
    attention_override(job, level)
    job.patcher.set_model_patch(lambda *_: None, "attn9_patch")


@channel()
def easycache(job, level):
    job.patcher = extra_node("nodes_easycache", "EasyCacheNode").execute(job.patcher, 1e3, 0.0, 0.45 * level, False)[0]
    job.options["steps"] = 6


@channel()
def rope_options(job, level):
    job.clone().set_model_rope_options(3.0 * level, 0.0, 1.0, 5.0, 1.0, 0.0)


@channel(only=["flux1"])
def mask(job, level):
    tokens = TEXT_TOKENS + GRID[0] * GRID[1]
    job.extras |= {"attention_mask": 3 * noise("mask", level, 1, tokens, tokens), "attention_mask_img_shape": GRID}


@channel(only=["flux1"])
def controlnet(job, level):
    config = job.patcher.model.model_config.unet_config | {"depth_single_blocks": 1, "dtype": torch.float32}
    net = comfy.ldm.flux.controlnet.ControlNetFlux(operations=comfy.ops.manual_cast, **config)
    for name, parameter in net.named_parameters():
        parameter.data = noise(name, 0, *parameter.shape) * parameter[0].numel() ** -0.5
    device = comfy.model_management.get_torch_device()
    control = comfy.controlnet.ControlNet(net, load_device=device, extra_conds=["y", "guidance"])
    job.extras["control"] = control.set_cond_hint(noise("hint", 0, 1, 3, 16 * GRID[0], 16 * GRID[1]), 0.2 * level)


# The MODEL, and loading


@channel()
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
