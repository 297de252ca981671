"""The torch engine's target table, options and toolchain errors."""

import pytest
import torch
from lorasafe.comfyui.families import leaf_roles
from lorasafe.engine.torch_compile import compiler
from lorasafe.engine.torch_compile.targets import BLOCK_LISTS, may_capture, targets
from lorasafe.settings import CompileSettings
from torch import nn

QKV = {"double_blocks.0.img_attn.qkv", "double_blocks.0.txt_attn.qkv"}
STRICT = QKV | {"double_blocks.0.img_attn.proj", "single_blocks.11.linear1", "single_blocks.11.linear2"}
INFERRED = {"double_blocks.0.img_mlp.0", "double_blocks.0.txt_mlp.gate_proj", "single_blocks.11.linear1_qkv"}
OTHERS = {"img_in", "double_blocks.0.img_mod.lin", "final_layer.linear"}
FLUX = STRICT | INFERRED | OTHERS
PARTS = {"compile_transformer_only": True}
LENIENT = {"allow_flux_inferred_targets": True, "fallback_to_full_model_if_no_targets": True}


def tree(leaves):
    root = nn.Module()
    for path in leaves:
        *parents, name = path.split(".")
        module = root
        for parent in parents:
            module = module._modules.setdefault(parent, nn.Module())
        module.add_module(name, nn.Linear(1, 1))
        module.add_module("act", nn.GELU())
    return dict(root.named_modules())


@pytest.mark.parametrize(
    ("leaves", "inputs", "expected"),
    [
        (FLUX, PARTS, STRICT),
        (FLUX, PARTS | LENIENT, STRICT | INFERRED),
        (FLUX, {}, {""}),
        (FLUX, PARTS | LENIENT | {"disable_cudagraphs": False}, QKV),
        (FLUX, PARTS | {"backend": "cudagraphs"}, QKV),
        (FLUX, PARTS | {"backend": "nvfuser", "disable_cudagraphs": False}, STRICT),
        (FLUX, {"backend": "cudagraphs"}, FLUX),
        (OTHERS, PARTS, set()),
        (OTHERS, PARTS | LENIENT, {""}),
        (OTHERS, PARTS | LENIENT | {"backend": "cudagraphs"}, set()),
        ([f"{name}.3.ff" for name in BLOCK_LISTS], PARTS, {f"{name}.3" for name in BLOCK_LISTS}),
        (["blocks.0.ff", "refiner.blocks.0.ff"], PARTS | {"backend": "cudagraphs"}, {"blocks.0"}),
        (["blocks.0.ff"], {"backend": "cudagraphs"}, {""}),
        (["input_blocks.0.ff"], PARTS, set()),
        (["input_blocks.0.ff"], PARTS | LENIENT, {""}),
    ],
)
def test_the_target_table(leaves, inputs, expected):
    assert sorted(targets(tree(leaves), CompileSettings(**inputs), leaf_roles())) == sorted(expected)


def test_only_qkv_is_captured():
    paths = [*tree(FLUX), "blocks.0"]
    assert {path for path in paths if may_capture(path, CompileSettings(backend="cudagraphs"), leaf_roles())} == QKV
    assert not any(may_capture(path, CompileSettings(mode="reduce-overhead"), leaf_roles()) for path in paths)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune"])
@pytest.mark.parametrize("capture", [False, True])
def test_a_mode_becomes_options_that_torch_takes(mode, capture):
    options = compiler.Options.of(CompileSettings(mode=mode), capture).inductor()
    assert options["triton.cudagraphs"] is capture
    assert options.get("max_autotune", False) is (mode == "max-autotune")
    assert options.keys() <= set(torch._inductor.list_options())


def test_a_missing_toolchain_is_named(monkeypatch):
    monkeypatch.setattr(torch.utils._triton, "has_triton_package", lambda: False)
    with pytest.raises(RuntimeError, match=r"needs Triton on cuda:0.*pip install triton.*engine to auto"):
        compiler.check_toolchain(torch.device("cuda", 0))
    monkeypatch.setenv("CXX", "no-such-compiler")
    absent = torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)})
    with absent, pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler.*Install g\+\+.*engine to auto"):
        compiler.check_toolchain(torch.device("cpu"))
