"""The figures of docs/dev/cuda.md. `pytest -s` prints the errors."""

import itertools

import pytest
import torch
from cuda_cases import AFTERS, BEFORES, BF16, F16, RandomTensors, check, error, expect, name, require, run
from cuda_emulator import emulated
from lorasafe.engine.regions import Activate

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize("dtype", [BF16, F16], ids=name)
def test_error_beside_eager(gpu, dtype):
    require(gpu, dtype=dtype)
    draw = RandomTensors(dtype, 1, 19)
    for rank in (0, 16):
        leaf = draw.leaf(384, 1024, rank=rank)
        pairs = [
            check(gpu, draw.before(b, 1024), leaf, draw.after(a, 384)) for b, a in itertools.product(BEFORES, AFTERS)
        ]
        ratios = [ours / eager for ours, eager in pairs]
        print(f"\n{name(dtype)}, rank {rank}: {min(ratios):.2f} to {max(ratios):.2f} times eager's error")


@pytest.mark.parametrize(
    ("matmul", "storage", "limits"),
    [
        ("widened", BF16, [0.003] * 4),
        ("fp8", E4M3, [0.05] * 4),
        ("fp8", BF16, [0.05] * 4),
        ("int8", BF16, [0.02, 0.02, 0.025, 0.1]),
    ],
    ids=str,
)
def test_error_with_outlier_channels(gpu, matmul, storage, limits):
    """Five of 3072 channels are `gain` times the rest. In the hard case their weights are that much smaller, so that
    the output consists of the small values."""
    require(gpu, matmul, BF16)
    draw, errors = RandomTensors(BF16, 1, 33), []
    for gain, hard in [(1, False), (100, False), (20, True), (100, True)]:
        x, leaf = draw.rows(3072), draw.leaf(96, 3072, storage, matmul=matmul, bias=False)
        x[..., 100::700] *= gain
        leaf.weight[:, 100::700] = (leaf.weight[:, 100::700].float() / (gain if hard else 1)).to(storage)
        errors.append(error(run(gpu, x, leaf, draw.rows(96)), expect(x, leaf, None)))
    print(f"\n{matmul} on {name(storage)}:", *(f"{value:.2%}" for value in errors))
    assert all(value < limit for value, limit in zip(errors, limits, strict=True))


def flux1_block(kind, draw, hidden, make_leaf):
    """The regions of a single block, or of one stream of a double block."""

    def region(before, inputs, after, outputs):
        made = draw.after(after, outputs, hidden // 128)
        return before, make_leaf(outputs, inputs), made._replace(pe=None) if after == "rope" else made

    norm, lead, mlp = draw.before("norm", hidden), draw.rows(hidden), draw.rows(4 * hidden)
    if kind == "single":
        return [
            region(norm, hidden, "rope", 7 * hidden),
            region(Activate(lead, mlp, "gelu_tanh"), 5 * hidden, "gate", hidden),
        ]
    return [
        region(norm, hidden, "rope", 3 * hidden),
        region(lead, hidden, "gate", hidden),
        region(norm, hidden, "store", 4 * hidden),
        region(Activate(None, mlp, "gelu_tanh"), 4 * hidden, "gate", hidden),
    ]


@pytest.mark.parametrize(
    ("storage", "matmul", "candidate", "without", "with_lora"),
    [
        (torch.int8, "int8", "128x256", [(5, 50), (9, 58)], [(7, 56), (13, 65)]),
        (E4M3, "fp8", "128x256", [(5, 50), (9, 58)], [(7, 56), (13, 65)]),
        (BF16, "widened", "128x256", [(5, 62), (8, 68)], [(7, 74), (12, 82)]),
        (torch.int8, "int8", "cublaslt", [(6, 106), (12, 122)], [(10, 144), (20, 165)]),
        (E4M3, "fp8", "cublaslt", [(6, 74), (12, 86)], [(10, 112), (20, 129)]),
        (BF16, "widened", "cublaslt", [(6, 66), (10, 76)], [(12, 110), (22, 126)]),
        (E4M3, "widened", "cublaslt", [(8, 66), (14, 76)], [(14, 78), (26, 94)]),
    ],
    ids=str,
)
def test_launches_and_bytes_per_block(storage, matmul, candidate, without, with_lora):
    """For a single block and a stream of a double one: launches, and the bytes that one more token moves, in multiples
    of the hidden width. Those that grow with the rank instead are taken at FLUX.1's width of 3072."""
    gpu = emulated(count_bytes=True)
    gpu.pick_matmuls(candidate)

    def count(kind, rank, hidden, tokens):
        draw = RandomTensors(BF16, 1, tokens)

        def make_leaf(outputs, inputs):
            if storage == torch.int8:
                return draw.int8(outputs, inputs, 64, rank)[0]
            return draw.leaf(outputs, inputs, storage, rank, matmul)

        for region in flux1_block(kind, draw, hidden, make_leaf):
            gpu.run(*region)
        launches = gpu.take_launches()
        return len(launches), sum(launch.bytes for launch in launches)

    def figures(kind, rank):
        tokens = 32 if (matmul, candidate) == ("int8", "cublaslt") else 3  # Those products run on multiples of 32.
        per_token = []
        for hidden in (128, 256):
            (launches, few), (_, more) = count(kind, rank, hidden, tokens), count(kind, rank, hidden, 2 * tokens)
            per_token.append((more - few) / tokens)
        return launches, (per_token[0] + (per_token[1] - per_token[0]) * 23) / 3072

    plain, patched = ([figures(kind, rank) for kind in ("single", "stream")] for rank in (0, 32))
    print(f"\n{name(storage)}, {matmul}, {candidate}: {plain} and {patched}")
    for got, expected in zip(plain + patched, without + with_lora, strict=True):
        assert got == (expected[0], pytest.approx(expected[1], abs=0.8))
    if candidate != "cublaslt":
        limit = 1.25 if matmul == "widened" else 1.15
        assert all(more <= limit * less for (_, less), (_, more) in zip(plain, patched, strict=True))
        assert matmul != "int8" or (plain[0][1] <= 52 and patched[0][1] <= 58)
