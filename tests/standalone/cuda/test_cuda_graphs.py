"""CUDA graphs: when they are captured, what they hold, and that they are never stale."""

import pytest
import torch
from cuda_cases import BF16, F16, RandomTensors, check, error, expect, require, run
from cuda_emulator import emulated, machine
from lorasafe.engine.cuda import Events

NOTHING = Events(0, 0, 0, [])


def steps(gpu, region, count=1, capture="when_stable"):
    for _ in range(count):
        check(gpu, *region, capture=capture)
    return gpu.take_events()


def test_a_stable_region_is_replayed_from_its_third_run(gpu):
    region = RandomTensors(F16).qkv()
    assert [steps(gpu, region) for _ in range(4)] == [NOTHING, (1, 0, 0, []), (0, 1, 0, []), (0, 1, 0, [])]


def test_always_captures_at_once_and_never_does_not(gpu):
    region = RandomTensors(F16, tokens=6).qkv()
    assert steps(gpu, region, 3, "never") == NOTHING
    assert steps(gpu, region, 3, "always") == (1, 2, 0, [])


@pytest.mark.parametrize("matmul", ["fp8", "int8"])
def test_an_8_bit_region_replays_to_the_same_bits(gpu, matmul):
    require(gpu, matmul, BF16)
    region = RandomTensors(BF16, tokens=7).qkv(torch.float8_e4m3fn, matmul=matmul)
    first = run(gpu, *region, capture="always").clone()
    region[2].out.zero_()
    assert torch.equal(run(gpu, *region, capture="always"), first)
    assert gpu.take_events().replays == 1


def test_replay_follows_every_change(gpu):
    draw = RandomTensors(F16, tokens=9)
    before, leaf, after = draw.qkv()
    steps(gpu, (before, leaf, after), 2)

    def replayed(*region):
        assert error(after.out, expect(*region)) > 0.01, "the change has no effect"
        events = steps(gpu, region)
        assert (events.captures, events.replays, events.failures) == (0, 1, [])

    leaf.branch.scales.mul_(-3)
    replayed(before, leaf, after)
    leaf.weight.neg_()
    replayed(before, leaf, after)
    replayed(before, leaf._replace(branch=leaf.branch._replace(scales=leaf.branch.scales * -2)), after)
    replayed(before, leaf._replace(branch=draw.leaf(384, 128, rank=24).branch), after)
    replayed(before, leaf._replace(branch=None, bias=None), after)
    replayed(before._replace(eps=4.0), leaf, after)
    replayed(before, leaf, after._replace(pe=None))
    replayed(draw.before("norm", 128), leaf, draw.after("rope", 384))


def test_weights_that_keep_moving_and_sizes_that_keep_changing_are_not_captured(gpu):
    regions = [RandomTensors(F16, tokens=10).qkv() for _ in range(4)]
    assert [steps(gpu, region) for region in regions] == [NOTHING] * 4
    for tokens in range(11, 15):
        before, _, after = RandomTensors(F16, tokens=tokens).qkv()
        assert steps(gpu, (before, regions[0][1], after)) == NOTHING


def test_only_a_native_qkv_region_is_captured(gpu):
    draw = RandomTensors(F16)
    before, leaf, after = draw.qkv()
    linear1 = before, draw.leaf(512, 128), draw.after("rope", 512)
    others = [(before, leaf, after.out), (before.x, leaf, draw.after("gate", 384)), (after.out, None, after)]
    assert [steps(gpu, region, 3, "always") for region in [linear1, *others]] == [NOTHING] * 4


def test_a_graph_holds_the_regions_own_launches_and_replay_is_one_call():
    gpu, region = emulated(log_calls=True), RandomTensors(F16).qkv()
    steps(gpu, region)
    plain = gpu.take_launches()
    steps(gpu, region)
    gpu.take_launches(), gpu.calls.clear()
    steps(gpu, region)
    assert gpu.take_launches() == [launch._replace(how="graph") for launch in plain]
    assert gpu.calls == ["cuCtxPushCurrent_v2", "cuStreamIsCapturing", "cuGraphLaunch", "cuCtxPopCurrent_v2"]


def test_moved_activations_update_the_graph_in_place():
    gpu, draw = emulated(log_calls=True), RandomTensors(F16)
    leaf, regions = draw.qkv()[1], [draw.qkv() for _ in range(5)]
    events = [steps(gpu, (before, leaf, after)) for before, _, after in regions]
    assert events[2:] == [(0, 1, 1, [])] * 3
    assert gpu.calls.count("cuGraphInstantiateWithFlags") == 1


def test_a_moved_workspace_updates_the_graph():
    gpu, region = emulated(), RandomTensors(F16).qkv()
    steps(gpu, region, 2)
    gpu.scratch = gpu.scratch.clone()
    assert [steps(gpu, region) for _ in range(2)] == [(0, 1, 1, []), (0, 1, 0, [])]


def test_the_cache_is_bounded_and_keeps_what_is_in_use():
    gpu, (before, leaf, after) = emulated(skip_work=True), RandomTensors(F16, 1, 1).qkv(rank=0)
    others, weights = machine().emulator_executables(), RandomTensors(F16).tensor(384 + 300, 128)
    for i in range(300):
        gpu.run(before, leaf, after, "always")
        gpu.run(before, leaf._replace(weight=weights[i : i + 384]), after, "always")
    assert gpu.take_events()[:2] == (301, 299)
    assert machine().emulator_executables() - others <= 256


@pytest.mark.parametrize(
    "fault",
    ["invalidate_captures", "fail_cuStreamCreate", "fail_cuStreamBeginCapture_v2", "fail_cuGraphInstantiateWithFlags"],
)
def test_a_failed_capture_falls_back_and_is_reported_once(fault):
    gpu, region = emulated(**{fault: 2}), RandomTensors(F16).qkv()
    for _ in range(4):
        check(gpu, *region, capture="when_stable")
    (note,) = (note for note in gpu.take_notes() if "graph" in note)
    assert "could not be captured" in note and "failed with CUDA_ERROR_" in note
    assert {launch.how for launch in gpu.take_launches()} == {"launch"}


def test_a_failed_update_never_replays_the_old_graph():
    gpu, draw = emulated(fail_cuGraphExecUpdate_v2=2), RandomTensors(F16)
    before, leaf, after = draw.qkv()
    steps(gpu, (before, leaf, after), 2)
    events = steps(gpu, (draw.before("norm", 128), leaf, after))
    assert (events.replays, len(events.failures)) == (0, 1)


def test_inside_torchs_own_capture_nothing_is_replayed_or_timed():
    gpu, region = emulated(torch_captures=True), RandomTensors(F16).qkv()
    for _ in range(3):
        check(gpu, *region, capture="always", autotune=True)
    assert gpu.take_events() == NOTHING
