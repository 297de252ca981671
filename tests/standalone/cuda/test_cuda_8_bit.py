"""The fp8 and int8 matmuls, against a float64 model of the same quantisation and against the exact leaf."""

import itertools

import pytest
import torch
from cuda_cases import (
    AFTERS,
    BEFORES,
    BF16,
    F16,
    F32,
    FLOATS,
    RandomTensors,
    error,
    expect,
    gguf_weight,
    name,
    pinned,
    require,
    rotate,
    run,
    unrotated,
)
from cuda_emulator import emulated
from region_formulas import branch_weight, expect_after, expect_before
from weight_formats import format_of

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ROUNDING = {BF16: 2**-8, F16: 2**-8, F32: 5e-4}
"""Relative L2. fp8 sums are bf16 under fp16 too. In f32 it is the few values that f32 arithmetic moves over a tie."""
LIMIT = {"fp8": 0.05, "int8": 0.02}
each_mode = pytest.mark.parametrize("matmul", LIMIT)


def rounded(values, matmul, group):
    """Each row as its codes hold it."""
    if matmul == "int8":
        turned = rotate(values, group)
        step = turned.abs().amax(-1, keepdim=True) / 127
        return rotate((turned / step).round() * step, group)
    gain = (448 / values.abs().amax(-1, keepdim=True)).float()
    return (values.float() * gain).to(E4M3).double() / gain


def modelled(gpu, before, leaf, after, group):
    x, weight = expect_before(before), leaf.weight.double()
    if leaf.storage.kind != "int8" and (leaf.matmul == "int8" or leaf.weight.dtype not in (E4M3, E5M2)):
        weight = rounded(weight, leaf.matmul, group)
    codes = rounded(x, leaf.matmul, group)
    y = codes @ weight.T * (1 if leaf.scale is None else leaf.scale)
    has_mma = gpu.capability >= (8, 0) and (leaf.matmul == "int8" or not (9, 0) <= gpu.capability < (12, 0))
    branch_reads = codes if has_mma and getattr(before, "x", before).dtype != F32 else x
    return expect_after(y + branch_reads @ branch_weight(leaf).T + (0 if leaf.bias is None else leaf.bias), after)


def check(gpu, before, leaf, after, values=None, plain=None, group=256):
    plain = plain or unrotated(
        leaf if values is None else leaf._replace(weight=values), group if leaf.matmul == "int8" else 1
    )
    model, exact = modelled(gpu, before, plain, after, group), expect(before, plain, after)
    got = run(gpu, before, leaf, after)
    assert error(got, model) < ROUNDING[got.dtype]
    assert 2 * ROUNDING[F32] < error(got, exact) < LIMIT[leaf.matmul]
    return error(got, model)


@pytest.mark.parametrize("group", [1, 4, 16, 64, 256, 1024, 4096, 16384])
def test_int8_as_stored_at_every_group_size(gpu, group):
    require(gpu, "int8", BF16)
    draw, inputs = RandomTensors(BF16, 1, 3), 32768 if group == 16384 else max(3 * group, 100 if group < 16 else 0)
    for candidate, per_output in [("default", True), ("cublaslt", False)]:
        leaf, plain = draw.int8(24, inputs, group, 5, per_output)
        with pinned(gpu, candidate):
            if inputs % 16:  # Such rows are rounded to 16 bits on their way to being padded, unless they come so.
                check(gpu, draw.rows(inputs), leaf, draw.rows(24), plain=plain, group=group)
            else:
                check(gpu, draw.before("swiglu", inputs), leaf, draw.rows(24), plain=plain, group=group)


def test_int8_as_stored_is_comfy_kitchens_arithmetic(gpu):
    kitchen = pytest.importorskip("comfy_kitchen.backends.eager.quantization")
    require(gpu, "int8")
    draw = RandomTensors(F32, 1, 19)
    x, (leaf, _) = draw.rows(512), draw.int8(48, 512, 256)
    expected = kitchen.int8_linear(x, leaf.weight, leaf.scale, leaf.bias, F32, convrot=True)
    assert error(run(gpu, x, leaf, draw.rows(48)), expected.double()) < ROUNDING[F32]


@each_mode
def test_the_branch_is_within_three_per_cent(gpu, matmul):
    require(gpu, matmul, BF16)
    draw = RandomTensors(BF16, 1, 33)
    x, leaf = draw.before("norm", 3072), draw.leaf(64, 3072, E4M3, 32, matmul, bias=False)
    leaf = leaf._replace(scale=torch.zeros(1))
    exact = expect(x, unrotated(leaf, 256 if matmul == "int8" else 1), None)
    lost = error(run(gpu, x, leaf, draw.rows(64)), exact)
    print(f"\nthe branch under {matmul}: {lost:.2%}")
    assert lost < 0.03


def test_a_large_gain_on_a_quiet_channel_costs_fp8_nothing(gpu):
    """One scale from the norm's bound, √width times the largest gain, would push every other value to underflow."""
    require(gpu, "fp8", BF16)
    draw = RandomTensors(BF16, 1, 3)
    before, leaf = draw.before("norm", 3072), draw.leaf(32, 3072, E4M3, matmul="fp8")
    before.scale[..., 7], before.x[..., 7], leaf.weight[:, 7] = 3000, 3, 0
    exact = expect(before, leaf, None)
    assert error(run(gpu, before, leaf, draw.rows(32)), exact) < 0.035


@each_mode
@pytest.mark.parametrize("candidate", ["default", "cublaslt"])
@pytest.mark.parametrize("dtype", FLOATS, ids=name)
def test_every_region(gpu, request, dtype, candidate, matmul):
    require(gpu, matmul, dtype)
    sizes = itertools.cycle([(2, 19), (3, 1), (1, 7), (2, 3), (1, 3)])
    regions = list(itertools.product(BEFORES if dtype == BF16 else ["plain", "norm"], AFTERS, [dtype, E4M3], [0, 5]))
    for before, after, storage, rank in regions if request.config.getoption("whole") else regions[1::7]:
        draw = RandomTensors(dtype, *next(sizes))
        leaf = draw.leaf(272, 256, storage, rank, matmul, bias=after != "gate")
        with pinned(gpu, candidate):
            check(gpu, draw.before(before, 256), leaf, draw.after(after, 272))


@each_mode
def test_unaligned_views_and_partial_loras(gpu, matmul):
    require(gpu, matmul, BF16)
    draw = RandomTensors(BF16, odd=True)
    for before, after, storage in zip(["plain", "norm", "swiglu"], AFTERS[::-1], [BF16, E4M3, E4M3], strict=True):
        branch = draw.branch(400, 256, [(61, 131, 0, 3), (0, 128, 3, 9)])
        leaf = draw.leaf(400, 256, storage, matmul=matmul)._replace(branch=branch)
        made = draw.before(before, 256)
        if before == "swiglu":  # A lead that ends inside a chunk is joined in 16 bits before it is quantised.
            assert_within_limit(gpu, made, leaf, draw.after(after, 400))
        else:
            check(gpu, made, leaf, draw.after(after, 400))


def assert_within_limit(gpu, before, leaf, after):
    exact = expect(before, unrotated(leaf, 256 if leaf.matmul == "int8" else 1), after)
    assert error(run(gpu, before, leaf, after), exact) < LIMIT[leaf.matmul]


@each_mode
def test_other_storages_and_the_widest_rows(gpu, matmul):
    require(gpu, matmul, BF16)
    draw, (blocks, values) = RandomTensors(BF16, 1, 3), gguf_weight("Q6_K", 32, 512)
    check(
        gpu,
        draw.rows(512),
        draw.leaf(32, 512, matmul=matmul)._replace(weight=blocks, storage=format_of("Q6_K")),
        draw.rows(32),
        values,
    )
    check(gpu, draw.before("norm", 512), draw.leaf(32, 512, E5M2, matmul=matmul), draw.rows(32))
    check(gpu, draw.before("swiglu", 24576), draw.leaf(32, 24576, E4M3, matmul=matmul), draw.after("gate", 32))


@each_mode
def test_a_row_of_zeros_stays_finite_and_a_nan_is_never_hidden(gpu, matmul):
    require(gpu, matmul, BF16)
    draw = RandomTensors(BF16, 1, 4)
    x, leaf = draw.rows(256), draw.leaf(32, 256, matmul=matmul)
    x[0, 0], x[0, 1, 200], x[0, 2, 3] = 0, float("nan"), float("inf")
    out = run(gpu, x, leaf, draw.rows(32))[0]
    assert torch.equal(out[0], leaf.bias)
    assert not out[1:3].isfinite().any()
    assert out[3].isfinite().all()


def test_fp16_survives_sums_that_it_could_not_hold(gpu):
    require(gpu, "fp8")
    draw = RandomTensors(F16, 1, 3)
    leaf = draw.leaf(16, 1024, E4M3, matmul="fp8")._replace(weight=torch.full((16, 1024), 448).to(E4M3))
    check(gpu, draw.rows(1024).abs_().add_(4), leaf, draw.rows(16))


def test_stored_fp8_after_a_norm_is_two_launches():
    gpu, draw = emulated(), RandomTensors(BF16, 1, 7)
    check(gpu, draw.before("norm", 256), draw.leaf(32, 256, E4M3, matmul="fp8"), draw.rows(32))
    assert [launch.name for launch in gpu.take_launches()] == [
        "produce<NormModulate<Bf16>, Quantise<E4M3>>",
        "gemm<E4M3, Bf16, Tile<128, 256, 4>>",
    ]


@pytest.mark.parametrize("storage", [E4M3, BF16], ids=name)
def test_short_sums_stay_within_rounding_at_flux2s_width(gpu, storage):
    require(gpu, "fp8", BF16)
    draw = RandomTensors(BF16, 1, 5)
    with pinned(gpu, "cublaslt"):
        lost = check(gpu, draw.before("norm", 6144), draw.leaf(128, 6144, storage, matmul="fp8"), draw.rows(128))
    print(f"\nshort sums and rounding, on {name(storage)}: {lost:.2%}")


def test_only_16_bit_rows_after_a_norm_get_short_fp8_sums():
    gpu = emulated()
    gpu.pick_matmuls("cublaslt")
    for dtype, before, storage in itertools.product([BF16, F32], ["plain", "norm", "gelu_tanh"], [E4M3, BF16]):
        draw = RandomTensors(dtype)
        run(gpu, draw.before(before, 256), draw.leaf(32, 256, storage, matmul="fp8"), draw.rows(32))
        assert any("short sums" in launch.name for launch in gpu.take_launches()) == ((dtype, before) == (BF16, "norm"))


def test_a_mode_that_cannot_run_names_those_that_can():
    gpu, draw = emulated((7, 5)), RandomTensors(F16)
    assert (gpu.matmuls(), emulated().matmuls()) == (["widened", "int8"], ["widened", "fp8", "int8"])
    with pytest.raises(ValueError, match=r"fp8 needs sm_89 or later, and this GPU is sm_75\. Pick as_loaded or int8"):
        gpu.run(draw.rows(128), draw.leaf(16, 128, matmul="fp8"), draw.rows(16))
    with pytest.raises(ValueError, match=r"int8 needs a multiple of 16 inputs.*has 136\. Pick as_loaded"):
        gpu.run(draw.rows(136), draw.leaf(16, 136, matmul="int8"), draw.rows(16))
    check(gpu, draw.rows(128), draw.leaf(16, 128, rank=4, matmul="int8"), draw.rows(16), group=64)
