"""`lorasafe install`: puts the entry folder into a ComfyUI install."""

from __future__ import annotations

import argparse
import itertools
import os
import shutil
import sys
from pathlib import Path

from lorasafe import entry_folder, installs

DISABLED = ".disabled"
"""ComfyUI loads nothing from this folder. It would still list the templates of a pack that was only renamed."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "comfyui", nargs="?", help="the folder that holds custom_nodes (default: the installed ComfyUI)"
    )


def run(arguments: argparse.Namespace) -> int:
    root = Path(arguments.comfyui).expanduser() if arguments.comfyui else installs.find("current")
    custom_nodes = root / "custom_nodes"
    if not custom_nodes.is_dir():
        raise FileNotFoundError(f"{root} has no custom_nodes. Name the ComfyUI folder that holds it")
    target = custom_nodes / entry_folder.NAME
    if entry_folder.SOURCES.is_relative_to(target.resolve()):
        raise FileExistsError(f"this command runs from {target}, which ComfyUI already loads. Nothing to install")
    # Not a temporary folder: on Windows, what is made in one stays private to the user who made it.
    staged = entry_folder.write(_unused(custom_nodes / DISABLED, "new"))
    kept = None
    try:
        if os.path.lexists(target):
            # The node that we replace has a folder of the same name, and the user may have edited it.
            kept = target.rename(_unused(custom_nodes / DISABLED, entry_folder.NAME))
        staged.rename(target)
    except PermissionError as error:
        raise PermissionError(f"cannot replace {target} ({error.strerror}). Close ComfyUI, and try again") from error
    finally:
        if kept and not os.path.lexists(target):
            kept.rename(target)
        shutil.rmtree(staged.parent)
    if kept:
        print(f"Moved the earlier folder to {kept}. ComfyUI ignores it, and you can delete it.")
    print(f"Installed {target}. Restart ComfyUI, which must run on {sys.executable}.")
    return 0


def _unused(parent: Path, stem: str) -> Path:
    names = (parent / f"{stem}.{number}" for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
