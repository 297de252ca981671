"""A video's buffers pass 2³¹ values. Here a few tokens do, by lying far apart in memory that is never touched."""

import functools
import sys

import pytest
import test_programs
import torch
from cuda_emulator import emulated
from lorasafe import _native
from lorasafe.engine.executor import Executor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs memory that is committed only when touched")
FAR = 2**31 + 4096


def far_apart(shape, dtype):
    """Its last batch entry, or else its last token, starts past the limit."""
    batch, rows, width = shape
    row_stride = -(-FAR // (rows - 1) // 128) * 128 if batch == 1 and rows > 1 else width
    return torch.empty_strided(shape, (FAR, row_stride, 1), dtype=dtype)


@pytest.mark.parametrize(("matmul", "tolerance"), [("widened", 5e-3), ("int8", 5e-2)])
@pytest.mark.parametrize("candidate", ["cpu", "cublaslt", "128x128"])
def test_every_operation_is_right_past_the_limit(candidate, matmul, tolerance, monkeypatch, pytestconfig):
    executor = Executor(_native.cpu_backend(), torch.device("cpu")) if candidate == "cpu" else emulated()
    if candidate != "cpu":
        executor.pick_matmuls(candidate)
    empty, run_block, steps = executor.empty, executor.run_block, set()

    def on_far_inputs(schedule, like, inputs, *args):
        steps.update(part for line in schedule.outline() for part in line.split(" > "))
        inputs = {name: far_apart(x.shape, x.dtype).copy_(x) if x.ndim == 3 else x for name, x in inputs.items()}
        return run_block(schedule, like, inputs, *args)

    executor.empty = lambda shape, dtype: (far_apart if len(shape) == 3 else empty)(shape, dtype)
    executor.run_block = on_far_inputs
    monkeypatch.setattr(test_programs, "Leaf", functools.partial(test_programs.Leaf, matmul=matmul))
    thorough = candidate == "cpu" or pytestconfig.getoption("--whole")
    for seed in range(30 if thorough else 2):
        test_programs.run_random_block(seed + 1000 * len(candidate), executor, torch.float16, tolerance)
    assert not thorough or steps >= {"rms_norm", "affine_norm", "sigmoid", "row_norm", "split_heads", "normed_residual"}
