"""A tensor that does not fit its region is refused by name, before anything is read or written."""

import pytest
import torch
from lorasafe import _native
from lorasafe.engine.executor import Executor
from lorasafe.engine.regions import Activate, Branch, GateResidual, Leaf, NormModulate, QkNormRope, Up
from weight_formats import format_of

SHAPES = {
    "x": (2, 5, 64),
    "shift": (2, 1, 64),
    "scale": (2, 1, 64),
    "weight": (384, 64),
    "weight scale": (1,),
    "bias": (384,),
    "down factor": (4, 64),
    "branch scales": (4,),
    "up factor": (384, 4),
    "q_weight": (128,),
    "k_weight": (128,),
    "pe": (1, 5, 256),
    "out": (2, 5, 384),
}
CPU = torch.device("cpu")
EXECUTOR = Executor(_native.cpu_backend(), CPU)


@pytest.fixture
def tensors():
    return {name: torch.ones(shape) for name, shape in SHAPES.items()}


def run(t, executor=EXECUTOR, storage="float32", matmul="widened", heads=1, offsets=(0, 0)):
    branch = Branch(t["down factor"], t["branch scales"], (Up(t["up factor"], *offsets),))
    leaf = Leaf(t["weight"], format_of(storage), t["weight scale"], t["bias"], branch, matmul)
    after = QkNormRope(t["out"], heads, t["q_weight"], t["k_weight"], 1e-6, t["pe"])
    executor.run(NormModulate(t["x"], t["shift"], t["scale"], 1e-6), leaf, after)


def refused(tensors, message, **options):
    with pytest.raises(ValueError, match=message):
        run(tensors, **options)
    assert not tensors["out"].is_cpu or (tensors["out"] == 1).all()


def test_the_region_that_the_others_break_runs(tensors):
    run(tensors)
    assert (tensors["out"][..., 256:] == 64 + 1 + 4 * 64).all()


@pytest.mark.parametrize("name", SHAPES)
def test_wrong_width(tensors, name):
    tensors[name] = torch.ones(*SHAPES[name][:-1], SHAPES[name][-1] + 1)
    refused(tensors, "^shift: " if name == "x" else f"^{name}: ")


@pytest.mark.parametrize(
    ("name", "shape"), [("shift", (3, 1, 64)), ("pe", (1, 4, 256)), ("out", (2, 4, 384)), ("x", (1, 2, 5, 64))]
)
def test_wrong_batch_or_tokens(tensors, name, shape):
    refused(tensors | {name: torch.ones(shape)}, f"^{name}: ")


@pytest.mark.parametrize("dtype", [torch.float64, torch.uint8])
@pytest.mark.parametrize("name", SHAPES)
def test_wrong_dtype(tensors, name, dtype):
    refused(tensors | {name: tensors[name].to(dtype)}, f"^{name}: ")


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "weight scale"])
def test_wrong_stride(tensors, name):
    refused(tensors | {name: torch.ones(*SHAPES[name], 2)[..., 0]}, f"^{name}: the last axis must be contiguous")


@pytest.mark.parametrize("name", SHAPES)
def test_wrong_device(tensors, name):
    class Elsewhere(Executor):
        def view(self, tensor):
            pointer, dtype, _, shape, strides = super().view(tensor)
            return pointer, dtype, 0 if tensor is tensors[name] else None, shape, strides

    refused(tensors, "cuda:0", executor=Elsewhere(EXECUTOR.backend, CPU))
    refused(tensors | {name: tensors[name].to("meta")}, "on meta")


@pytest.mark.parametrize("name", [name for name in SHAPES if name != "out"])
def test_an_input_inside_the_output(tensors, name):
    inside = tensors["out"].view(-1).as_strided(SHAPES[name], [0] * (len(SHAPES[name]) - 1) + [1], 100)
    refused(tensors | {name: inside}, f"^{name}: shares memory with out")


def test_an_output_whose_rows_overlap(tensors):
    refused(tensors | {"out": torch.ones(384).expand(2, 5, 384)}, "^out: its rows overlap")


def test_a_tensor_subclass(tensors):
    class Packed(torch.Tensor):
        pass

    refused(tensors | {"weight": tensors["weight"].as_subclass(Packed)}, "got a Packed")


@pytest.mark.parametrize(
    "shrink", [lambda bytes_: bytes_[:-1], lambda bytes_: bytes_.half(), lambda bytes_: bytes_[:1]]
)
def test_a_workspace_that_is_too_small_or_not_bytes(tensors, shrink):
    class Stingy(Executor):
        def empty(self, shape, dtype):
            return shrink(super().empty(shape, dtype))

    refused(tensors, "^workspace: expected", executor=Stingy(EXECUTOR.backend, CPU))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"storage": "bfloat16"}, "^weight: "),
        ({"storage": "Q8_0"}, "^weight: "),
        ({"storage": "IQ4_NL"}, "unknown weight storage"),
        ({"heads": 2}, "do not hold q and k"),
        ({"offsets": (1, 0)}, "^up factor: "),
        ({"offsets": (0, 1)}, "^up factor: "),
        ({"matmul": "fp8"}, "need an NVIDIA GPU"),
    ],
)
def test_wrong_description(tensors, options, message):
    refused(tensors, message, **options)


def test_halves_are_checked_too():
    x, out = torch.ones(2, 5, 64), torch.ones(2, 5, 64)
    for before, after, message in [
        (Activate(None, x[..., :63], "swiglu"), out[..., :31], "^x: SwiGLU needs an even width"),
        (Activate(x[:, :4, :32], x[..., :32], "gelu_tanh"), out, "^lead: "),
        (x, GateResidual(out, torch.ones(2, 1, 63)), "^gate: "),
        (Activate(None, x, "gelu_tanh"), GateResidual(out, torch.ones(2, 1, 64)), "^leaf: "),
    ]:
        with pytest.raises(ValueError, match=message):
            EXECUTOR.run(before, None, after)
    assert (out == 1).all()
