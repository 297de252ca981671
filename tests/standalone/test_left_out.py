"""A test run says what it left out, and in CI leaves out nothing for want of a tool."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest
from tools import require_module

@pytest.mark.parametrize("case", range(2))
def test_needs_a_tool(case):
    require_module("no_such_tool")

@pytest.mark.skipif(True, reason="it is for another system")
def test_elsewhere():
    pass
"""
TOOL = "Left out: 2 skipped: no_such_tool is not installed"
SYSTEM = "Left out: 1 skipped: it is for another system"
SAMPLED = "Left out: the big matrices ran a seeded sample. Add --whole to run every case"


@pytest.mark.parametrize(
    ("ci", "options", "left_out", "outcome"),
    [("", [], [TOOL, SYSTEM, SAMPLED], "3 skipped"), ("true", ["--whole"], [SYSTEM], "2 failed, 1 skipped")],
)
def test_a_missing_tool_is_a_listed_skip_and_in_ci_a_failure(tmp_path, ci, options, left_out, outcome):
    for name in ("conftest.py", "tools.py"):
        shutil.copy(Path(__file__).parents[1] / name, tmp_path)
    (tmp_path / "test_some.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-q", *options]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"CI": ci}, capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert [line for line in lines if line.startswith("Left out")] == left_out
    assert lines[-1].startswith(outcome)
