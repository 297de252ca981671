"""Finds the `lorasafe` package that goes with this folder."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

VERSION = "0.1.0"
FOLDER = Path(__file__).resolve().parent


def find_package() -> ModuleSpec:
    """A zip holds the package and a clone has it next door. An installed wheel comes before a clone never built."""
    local = PathFinder.find_spec("lorasafe", [str(FOLDER / "python"), str(FOLDER.parent / "python")])
    if local and local.origin and PathFinder.find_spec("_native", local.submodule_search_locations):
        return local
    if spec := importlib.util.find_spec("lorasafe") or local:
        return spec
    raise ImportError(
        f"{FOLDER} needs the lora-safe-compile {VERSION} package, which {sys.executable} lacks. Install it there, "
        "or replace the folder with a clone of the pack's source, and build it as its README says."
    )
