"""A node pack for the demo's and the tests' server, so that saved workflows run unchanged with no published weights.

A text encoder becomes noise seeded by the prompt, and a VAE a fixed projection. Everything between is ComfyUI's.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import comfy.sd
import comfy.utils
import folder_paths
import nodes
import torch
from torch import Tensor

from lorasafe.lab.comfyui import zoo
from lorasafe.lab.comfyui.seeded import Conditioning, allow_any_width, load
from lorasafe.lab.seeded import Checkpoint, Spec, noise
from lorasafe.lab.seeded.models import POOLED_WIDTH

TEXT_TOKENS = 19
FAMILY_OF_ENCODER = {"lumina2": "zimage", "qwen_image": "qwen", "wan": "wan", "krea2": "krea2", "minimax": "h3"}
"""By the `type` that an encoder is loaded as."""
SAMPLE_RATE = 16_000


class Encoder:
    def __init__(self, family: str) -> None:
        self._family = zoo.FAMILIES[family]

    def tokenize(self, text: str, **_: object) -> str:
        return text

    def encode_from_tokens_scheduled(self, text: str) -> Conditioning:
        return [[noise(text, 0, 1, TEXT_TOKENS, self._family.text_width), dict(self._family.conditions)]]


class Projection:
    """For images, video and sound. A video has one frame for each of its latent's."""

    latent_channels = 8
    first_stage_model = SimpleNamespace(
        latent_frequency_bins=16,
        num_of_latents_from_frames=lambda frames, rate: math.ceil(25 * frames / rate),
        output_sample_rate=SAMPLE_RATE,
    )
    """With the line above, what LTX-2's nodes ask of its audio VAE."""

    def __init__(self, sound: bool = False) -> None:
        self._sound, self.audio_sample_rate = sound, SAMPLE_RATE

    def decode(self, latent: Tensor) -> Tensor:
        if self._sound:
            return latent.float().cpu().reshape(len(latent), -1, 2).repeat(1, 8, 1).tanh()
        channels = latent.shape[1]
        frames = latent.movedim(2, 1).flatten(0, 1) if latent.ndim == 5 else latent
        colours = torch.einsum("bchw,cr->brhw", frames.float().cpu(), noise("vae", 0, channels, 3))
        pixels = torch.nn.functional.interpolate(colours, scale_factor=16 if channels == 128 else 8, mode="bicubic")
        return (pixels / pixels.std()).sigmoid().movedim(1, -1)


class WidenedLoader:
    """Loads a seeded file's stored values in f32 on any device, so that ComfyUI merges a LoRA with no rounding."""

    FUNCTION, RETURN_TYPES = "load", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"unet_name": ("STRING", {})}}

    def load(self, unet_name: str) -> tuple[Any]:
        path = folder_paths.get_full_path_or_raise("diffusion_models", unet_name)
        return (load(Checkpoint(comfy.utils.load_torch_file(path)).widened()),)


def _load_encoder(self: object, clip_name: str = "", **inputs: str) -> tuple[Encoder | int | None]:
    """For Flux, an empty file gives no encoder. One that holds a number stands for one with outputs of that width."""
    if family := FAMILY_OF_ENCODER.get(inputs["type"]):
        return (Encoder(family),)
    path = folder_paths.get_full_path("text_encoders", clip_name)
    width = Path(path).read_bytes() if path else b""
    return (int(width) if width else None,)


def _encode(self: object, clip: Encoder | int | None, text: str) -> tuple[Conditioning]:
    if isinstance(clip, Encoder):
        return (clip.encode_from_tokens_scheduled(text),)
    pooled = {"pooled_output": noise(text, 1, 1, POOLED_WIDTH)}
    return ([[noise(text, 0, 1, TEXT_TOKENS, clip or Spec.context), pooled]],)


def _load_checkpoint(self: object, ckpt_name: str) -> tuple[Any, None, Projection]:
    path = folder_paths.get_full_path_or_raise("checkpoints", ckpt_name)
    return comfy.sd.load_checkpoint_guess_config(path, output_vae=False, output_clip=False)[0], None, Projection()


def _upsample(samples: dict[str, Tensor], **_: object) -> dict[str, Tensor]:
    return {"samples": samples["samples"].repeat_interleave(2, -1).repeat_interleave(2, -2)}


def _replace(node: str, output: Callable[..., Any]) -> None:
    """Has one of ComfyUI's newer nodes, if this version has it, return `output(**inputs)`."""
    if node in nodes.NODE_CLASS_MAPPINGS:
        nodes.NODE_CLASS_MAPPINGS[node].execute = classmethod(lambda cls, **inputs: (output(**inputs),))


allow_any_width()
zoo.allow_any_family()
nodes.CLIPLoader.load_clip = nodes.DualCLIPLoader.load_clip = _load_encoder
nodes.CLIPTextEncode.encode = _encode
nodes.CheckpointLoaderSimple.load_checkpoint = _load_checkpoint
nodes.VAELoader.load_vae = lambda self, vae_name: (Projection("audio" in vae_name),)
nodes.VAEDecodeTiled.decode = lambda self, vae, samples, **tiles: nodes.VAEDecode().decode(vae, samples)
_replace("LTXAVTextEncoderLoader", lambda **files: Encoder("ltx2"))
_replace("LTXVAudioVAELoader", lambda **files: Projection(sound=True))
_replace("LatentUpscaleModelLoader", lambda **files: None)
_replace("LTXVLatentUpsampler", _upsample)

NODE_CLASS_MAPPINGS: dict[str, type] = {"WidenedLoader": WidenedLoader}
