"""The tuner's part in a test of the matrices, and the way that each block took."""

import contextlib
import tempfile

import pytest
from lorasafe.comfyui.fused import autotuner
from lorasafe.engine.tuning import FUSED, HOST_BLOCK, HOST_LEAVES, Choice
from lorasafe.report import WON

TUNED = "tuned"
"""As users run: the tuner is on, has stored nothing yet, and picks by the clock."""
PINNED = (FUSED, HOST_LEAVES, HOST_BLOCK)
"""Every way that it can pick on a CPU."""
WAYS = (*PINNED, TUNED)
FELL_BACK = "fell back"


@contextlib.contextmanager
def taking(way, placed=False):
    """Has the trials of every block end in `way`, or with `TUNED`, really run."""

    def try_out(*args, real=autotuner.Autotuner._try_out):
        choice = real(*args) if way == TUNED else Choice(way, [], 1, [])
        assert choice and not choice.dropped, "the trials could not run, or a way failed them"
        return choice

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        if way != FUSED:
            patch.setenv("LORASAFE_TUNE", "1")
            patch.setenv("LORASAFE_CACHE_DIR", folder)
        if placed:  # Its trials get half of the image's tokens, and are not held on fewer than 128.
            patch.setattr(autotuner, "_LEAST_TOKENS", 256)
        patch.setattr(autotuner.Autotuner, "_try_out", try_out)
        yield


def way_of(block, report):
    """`None` for a block that the report does not mention."""

    def inside(paths):
        return any(path.startswith(f"{block}.") for path in paths)

    if reasons := {reason for reason, paths in report.host_blocks.items() if block in paths}:
        return HOST_BLOCK if reasons == {WON} else FELL_BACK
    return FUSED if inside(report.fused) else HOST_LEAVES if any(map(inside, report.host_leaves.values())) else None


def assert_way(report, way, block):
    """`block`, on which no other node has code, took `way`."""
    if way == TUNED:
        assert way_of(block, report) in PINNED and report.speed, report.unmeasured
    else:
        assert way_of(block, report) == way
