"""One sampling run, as a channel finds and changes it."""

import contextlib
import dataclasses
import uuid
from pathlib import Path

import comfy.nested_tensor
import comfy.samplers
import folder_paths
import torch
from lorasafe.lab.comfyui import zoo
from lorasafe.lab.seeded import noise
from subjects import Subject

from .core_nodes import call

GRID, TEXT_TOKENS = (3, 5), 7
EDGE = 0.375
"""A sigma between the last step's and all the others'."""


def unchanged(patcher):
    return patcher


def cfg_guider(patcher, positive, negative, cfg):
    return call("CFGGuider", model=patcher, positive=positive, negative=negative, cfg=cfg)[0]


@dataclasses.dataclass
class Job:
    at: Subject
    patcher: object
    undo: contextlib.ExitStack
    extras: dict = dataclasses.field(default_factory=dict)
    """For the conditioning."""
    options: dict = dataclasses.field(default_factory=dict)
    """For `steps`."""
    guider: object = cfg_guider
    sampler: object = None
    """A function of the patcher that stands in for ComfyUI's sampler."""
    alike: object = unchanged
    """Sends a further model through the same LoRA loader and nodes of ours as the job's."""

    def clone(self):
        self.patcher = self.patcher.clone()
        return self.patcher

    def through(self, node, /, **inputs):
        """Sends the model through one of ComfyUI's nodes, and returns that node's other outputs."""
        self.patcher, *others = call(node, model=self.patcher, **inputs)
        return others

    def module(self, path):
        """As loaded, whichever sibling's object patches the shared model holds now."""
        return self.patcher.get_model_object(f"diffusion_model.{path}" if path else "diffusion_model")

    def add_patch(self, key, patch, *strengths):
        assert self.clone().add_patches({key: patch}, *strengths)

    def new_file(self, kind, suffix=".safetensors"):
        """A path in one of ComfyUI's folders of models. The file lasts as long as the job."""
        path = Path(folder_paths.get_folder_paths(kind)[0], f"{uuid.uuid4()}{suffix}")
        path.parent.mkdir(exist_ok=True)
        self.undo.callback(remove, path)
        return path

    @property
    def hidden(self):
        return self.at.linears[self.at.proj][0]

    def prompt(self, seed=0):
        return zoo.conditioning(self.at.family, TEXT_TOKENS, seed, **self.extras)

    def empty_latent(self, latents=None, batch=1):
        parts = [torch.zeros(batch, *shape) for shape in latents or self.at.family.latents]
        return comfy.nested_tensor.NestedTensor(parts) if len(parts) > 1 else parts[0]

    def percent_at(self, sigma):
        """The part of sampling at which this model is down to `sigma`."""
        sampling, low, high = self.patcher.get_model_object("model_sampling"), 0.0, 1.0
        for _ in range(12):
            middle = (low + high) / 2
            low, high = (middle, high) if sampling.percent_to_sigma(middle) > sigma else (low, middle)
        return low

    def sample(self):
        """One row for each step, or a single row from a channel's own sampler."""
        return self.sampler(self.patcher).cpu().reshape(1, -1) if self.sampler else self.steps(**self.options)

    def steps(self, steps=2, first_step=0, cfg=1.0, latents=None, batch=1, callback=lambda *_: None):
        """The model's prediction at each step. A step's input is seeded, and is not the last one's output, so
        runs with other patches can be compared step by step."""
        rows = []

        def sampler(model, start, sigmas, extra_args, callback, **_):
            for step, sigma in enumerate(sigmas[:-1]):
                x = noise("step", first_step + step, *start.shape).to(start.device)
                denoised = model(x, sigma * x.new_ones(len(x)), **extra_args)
                rows.append(((x - denoised) / sigma).flatten().cpu())
                callback({"i": step, "x": x, "sigma": sigma, "denoised": denoised})
            return denoised

        sigmas = torch.tensor([*torch.linspace(1, 0.5, steps - 1).tolist(), 0.25, 0][first_step:])
        guider, empty = (
            self.guider(self.patcher, self.prompt(0), self.prompt(1), cfg),
            self.empty_latent(latents, batch),
        )
        guider.sample(empty, empty, comfy.samplers.KSAMPLER(sampler), sigmas, None, callback, True, 0)
        return torch.stack(rows)


def remove(path):
    with contextlib.suppress(OSError):  # Windows keeps a file that a model still maps.
        path.unlink()


def weight_key(path):
    return f"diffusion_model.{path}.weight"


def like(job, path, name, size=0.02):
    return noise(name, 0, *job.at.linears[path]) * size


def filled(network):
    """`network`, with seeded weights."""
    for name, parameter in network.named_parameters():
        values = noise(name, 0, *parameter.shape)
        parameter.data = values * parameter[0].numel() ** -0.5 if values.ndim > 1 else values
    return network
