"""Every channel, on every family, through each of our nodes alone and all together, before and after them.

Each case must give plain ComfyUI's latent, by the path that the node is for, and leave the base model bit-identical.
A seeded sample runs by default. `pytest --whole tests/comfyui/test_product_matrix.py -k wan` runs all of one family.
"""

import contextlib
import functools
import itertools
import random

import pytest
import torch
from channels import CHANNELS, Job
from helpers import TOLERANCE
from lorasafe import report as reports
from lorasafe.comfyui.sampling import placed
from lorasafe.lab.comfyui.seeded import with_lora
from lorasafe.lab.seeded import relative_error
from placing import PANELS, node, place, pretending
from subjects import SUBJECTS

NODES = {
    "stack": ["stack"],
    "compile": ["compile"],
    "swap": ["swap"],
    "streamed": ["streamed"],
    "split": ["split"],
    "all": ["stack", "swap", "compile", "streamed"],
}
"""`streamed` and `split` are the placement node on the real CPU and on two pretend devices."""
ORDERS = ("before", "after")
"""Where the channel is, from our nodes."""
SAMPLE = 60
ALWAYS = [
    ("flux1", "nag", "streamed", "after"),
    ("flux1", "hook_after_other_patches", "streamed", "after"),
    ("flux1", "bypass_lora_on_every_layer", "split", "after"),
    ("flux1", "callback_on_load", "streamed", "before"),
    ("flux1", "attribute_on_the_model", "streamed", "before"),
    ("flux1", "sampler_with_its_own_loop", "split", "after"),
    ("flux1", "load_inside_a_call", "all", "after"),
    ("h3", "low_vram", "split", "before"),
    ("h3", "replaced_leaf_forward", "all", "before"),
]
"""Cases that have failed, and so are in every sample."""


def pytest_generate_tests(metafunc):
    def can_run(subject, channel, *_):
        return SUBJECTS[subject].family.runs_here() and CHANNELS[channel].fits(SUBJECTS[subject])

    cases = [case for case in itertools.product(SUBJECTS, CHANNELS, NODES, ORDERS) if can_run(*case)]
    cases = [case for case in cases if not CHANNELS[case[1]].lacks]
    if not metafunc.config.getoption("--whole"):
        chosen = {*ALWAYS, *random.Random(0).sample(cases, SAMPLE)}
        cases = [case for case in cases if case in chosen]
    metafunc.parametrize("case", cases, ids="-".join)


@functools.cache
def lora_file(subject):
    return subject.lora()


@torch.inference_mode()
def run(subject, base, channel, upstream, downstream):
    with contextlib.ExitStack() as undo:
        job = Job(subject, upstream(base), undo)
        if channel:
            channel.apply(job, 1)
        job.patcher = downstream(job.patcher)
        return job.sample().cpu()


def stock_loader(subject):
    return lambda patcher: with_lora(patcher, lora_file(subject))


def unchanged(patcher):
    return patcher


@functools.cache
def plain(subject, name=None, lora="first"):
    """Plain ComfyUI's latent, with the stock loader's LoRA upstream of the channel, downstream of it, or nowhere."""
    loaders = (stock_loader(subject) if lora == side else unchanged for side in ("first", "last"))
    return run(subject, subject.model(), CHANNELS.get(name), *loaders)


class Ours:
    """Our nodes on one subject."""

    def __init__(self, subject, folder, names):
        self.subject, self.folder, self.names = subject, folder, names

    def __call__(self, patcher):
        for name in self.names:
            patcher = getattr(self, name)(patcher)
        return patcher

    def stack(self, patcher):
        path = self.folder / "loras" / f"matrix_{self.subject.name}.safetensors"
        if not path.exists():
            lora_file(self.subject).save(path)
        return node("LoRAStack", patcher, lora_1=path.name, strength_1=1.0)[0]

    def compile(self, patcher):
        return node("TorchCompileModel", patcher)[0]

    def swap(self, patcher):
        return node("AttentionSwap", patcher, "torch_flash")[0]

    def streamed(self, patcher):
        return place(patcher)

    split = streamed


def test_plain_comfyuis_latent_and_an_untouched_base(case, models_folder, monkeypatch):
    subject, channel, names, order = SUBJECTS[case[0]], CHANNELS[case[1]], NODES[case[2]], case[3]
    ours, stock = Ours(subject, models_folder, names), unchanged if "stack" in names else stock_loader(subject)
    sides = (stock, ours) if order == "before" else (lambda patcher: ours(stock(patcher)), unchanged)
    base = subject.model()

    patched, unpatched = plain(subject, case[1]), plain(subject)
    if patched.shape == unpatched.shape and relative_error(patched, unpatched) < 2 * TOLERANCE:
        assert subject.name != "flux1", "the channel does nothing"
        pytest.skip("in plain ComfyUI, the channel does nothing to this family")
    expected = plain(subject, case[1], "last" if order == "before" and "stack" in names else "first")

    monkeypatch.setattr(reports, "_last", None)
    with contextlib.ExitStack() as undo:
        if "split" in names:
            undo.enter_context(pretending(1 << 30, 1 << 30, workspace=PANELS))
        if {"streamed", "split"} & set(names):
            monkeypatch.setattr(placed, "plan_model", tight(placed.plan_model))
        assert relative_error(run(subject, base, channel, *sides), expected) < TOLERANCE
    if not channel.leaves_our_nodes:
        assert_path(reports.last_report(), names)
    if "compile" in names and channel.exact_report and not channel.blocks:
        assert reports.last_report().fused and not reports.last_report().host_blocks

    assert torch.equal(run(subject, base, None, unchanged, unchanged), plain(subject, lora=None))
    weights = base.model.diffusion_model.state_dict()
    assert all(torch.equal(weights[key], stored) for key, stored in subject.checkpoint.tensors.items())


def tight(planner):
    """The planner, with budgets that fall just short of what the run would take on one device."""

    def plan(tensors, workload, budgets, available):
        (share,) = planner(tensors, workload, budgets[:1], available).shares
        return planner(tensors, workload, [(name, share.peak_bytes - 1) for name, _ in budgets], available)

    return plan


def assert_path(report, names):
    if "stack" in names:
        assert report.branches or report.merged
    if "compile" in names:
        assert report.engine == "rust"
        assert report.fused or report.host_blocks or "every block left to ComfyUI, since " in str(report)
    if "swap" in names:
        assert any("attention" in line for line in report.lines())
    if "streamed" in names:
        assert report.placement["devices"][0]["streamed_blocks"]
    if "split" in names:
        assert report.placement["devices"][1]["resident_blocks"]
