"""The CPU's int8 matmul against integer arithmetic, float64 and comfy-kitchen, on each instruction set of this CPU."""

import itertools

import pytest
import test_cpu_regions
import torch
from lorasafe.engine.regions import Leaf
from lorasafe.lab.seeded import relative_error
from region_formulas import branch_weight, expect_after, expect_before
from test_cpu_regions import AFTERS, BEFORES, FLOATS, make_after, make_before, make_leaf
from weight_formats import format_of

executor = test_cpu_regions.executor
H4 = torch.tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]], dtype=torch.float64)


def rotate(rows, group):
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < group:
        matrix = torch.kron(matrix, H4 / 2)
    return (rows.double().unflatten(-1, (-1, group)) @ matrix).flatten(-2)


def rounded(rows):
    scale = rows.abs().amax(-1, keepdim=True) / 127
    return (rows / scale).round() * scale


def int8_leaf(outputs, inputs, group, scales=None):
    codes = torch.randint(-128, 128, (outputs, inputs + 3), dtype=torch.int8)[:, 1:-2]
    scale = (torch.rand(scales or outputs) + 0.5) / 74 * inputs**-0.5
    return Leaf(codes, format_of("int8" if group == 1 else f"int8_convrot_{group}"), scale, matmul="int8")


def product(executor, x, leaf):
    out = torch.empty(len(x), len(leaf.weight))
    executor.run(x, leaf, out)
    return out


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 3072, 130), (5, 1027, 7), (49, 515, 259), (401, 70, 9), (3, 15360, 5)]
)
def test_integer_sums_are_exact(executor, shape):
    tokens, inputs, outputs = shape
    x, leaf = torch.randint(-127, 128, (tokens, inputs)), int8_leaf(outputs, inputs, 1)._replace(scale=torch.ones(1))
    x[:, 0] = 127  # So that each token's scale is 1.
    assert torch.equal(product(executor, x.float(), leaf), (x @ leaf.weight.long().T).float())


@pytest.mark.parametrize("inputs", [4096, 1 << 17])
def test_extreme_codes_do_not_saturate(executor, inputs):
    x, codes = torch.tensor([[127], [-127]]).repeat(1, inputs), torch.tensor([[127], [-128]]).repeat(1, inputs)
    leaf = Leaf(codes.to(torch.int8), format_of("int8"), torch.ones(1), matmul="int8")
    assert torch.equal(product(executor, x.float(), leaf), (x @ codes.T).float())


def test_a_row_too_long_for_an_i32_is_refused(executor):
    with pytest.raises(ValueError, match="at most 131072 inputs"):
        product(executor, torch.ones(1, 131076), int8_leaf(1, 131076, 1))


@pytest.mark.parametrize("group", [1, 4, 16, 64, 256, 1024])
@pytest.mark.parametrize("scales", [1, 70])
def test_it_is_comfy_kitchens_arithmetic(executor, group, scales):
    eager = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
    x, leaf = torch.randn(27, 2048), int8_leaf(70, 2048, group, scales)._replace(bias=torch.randn(70))
    x[1], x[2, 5], x[3, 900], x[4, 7] = 0, torch.nan, torch.inf, 300
    expected = eager.int8_linear(x, leaf.weight, leaf.scale, leaf.bias, torch.float32, group > 1, group)
    out = product(executor, x, leaf)
    assert torch.equal(out[1], leaf.bias) and out[2:4].isnan().all() and expected[2:4].isnan().all()
    errors = ((out - expected).norm(dim=1) / expected.norm(dim=1))[[0, *range(4, 27)]]
    # The rotation's own rounding moves a code across a tie in a few rows. Rounding to int8 itself costs 1e-2.
    assert errors.median() < 1e-6 and errors.max() < 1e-3


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_region_with_a_branch(executor, dtype):
    for (before, after), tokens in zip(itertools.product(BEFORES, AFTERS), itertools.cycle([1, 35, 6, 200, 13])):
        before, after = make_before(before, 2, tokens, 320, dtype), make_after(after, 2, tokens, 397, dtype)
        floats = make_leaf(397, 320, dtype, torch.float32, dtype)
        leaf = int8_leaf(397, 320, 64)._replace(bias=floats.bias, branch=floats.branch)
        x = rotate(expect_before(before), 64)
        y = rounded(x) @ (leaf.weight * leaf.scale[:, None].double()).T + x @ branch_weight(leaf).T + leaf.bias
        expected, out = expect_after(y, after), after if isinstance(after, torch.Tensor) else after.out
        executor.run(before, leaf, after)
        excess = (out - expected).norm(dim=-1) - (expected.to(dtype) - expected).norm(dim=-1)
        errors = excess / expected.norm(dim=-1)
        assert errors.median() < 2e-6 and errors.max() < 2e-3


def test_a_small_branch_has_none_of_the_codes_rounding(executor):
    x, leaf = torch.randn(30, 1024), int8_leaf(397, 1024, 256)
    branch = make_leaf(397, 1024, torch.float32, torch.float32, torch.bfloat16).branch
    patched = leaf._replace(branch=branch._replace(scales=branch.scales / 10))
    effect = product(executor, x, patched) - product(executor, x, leaf)
    assert relative_error(effect, rotate(x, 256) @ branch_weight(patched).T) < 1e-4


@pytest.mark.parametrize(("inputs", "group"), [(512, 256), (192, 64), (48, 16), (20, 4), (301, 1)])
@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float8_e4m3fn])
def test_a_float_weight_is_rotated_and_quantised_too(executor, inputs, group, storage):
    x, leaf = torch.randn(9, inputs), make_leaf(200, inputs, torch.float32, storage, torch.float32)
    leaf = leaf._replace(branch=None, bias=None, matmul="int8")
    weight = leaf.weight.double() * leaf.scale
    out, exact = product(executor, x, leaf), x.double() @ weight.T
    expected = rounded(rotate(x, group)) @ rounded(rotate(weight, group)).T
    assert ((out - expected).abs().median() < 1e-6) and 1e-3 < relative_error(out, exact) < 2e-2


def test_the_thread_count_changes_no_bit(executor, monkeypatch):
    x, results = torch.randn(450, 512), []
    leaves = int8_leaf(397, 512, 256), make_leaf(397, 512, torch.float32, torch.bfloat16, torch.bfloat16)
    for threads in (1, 2, 7):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(torch.cat([product(executor, x, leaf._replace(matmul="int8")) for leaf in leaves]))
    assert all(torch.equal(result, results[0]) for result in results)
