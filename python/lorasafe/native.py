"""Says whether the native module can be used, and if not, how to get one that can."""

from __future__ import annotations

import functools
import hashlib
import importlib
import json
import sys
import sysconfig
from pathlib import Path

from lorasafe import __version__

_PACKAGE = Path(__file__).resolve().parent
ZIP_FILE = _PACKAGE / "zip.json"
"""Only a zip has this file. It holds the `platform` that the zip was built for, and the `sha256` of its module."""
INSTALLER = _PACKAGE.parents[1] / "install.py"
"""Only a clone has this file."""


@functools.cache
def problem() -> str | None:
    """None when `lorasafe._native` works, otherwise the cause and the remedy."""
    zipped = json.loads(ZIP_FILE.read_bytes()) if ZIP_FILE.is_file() else None
    try:
        module = importlib.import_module("lorasafe._native")
    except ImportError as error:
        if zipped:
            return (
                f"This zip is for {zipped['platform']}, and its native module does not load on "
                f"{sysconfig.get_platform()} ({error}). {_how_to_build()}"
            )
        cause = "is not built" if isinstance(error, ModuleNotFoundError) else f"does not load ({error})"
        return f"The native module {cause}. {_how_to_build()}"
    if zipped and hashlib.sha256(Path(str(module.__file__)).read_bytes()).hexdigest() != zipped["sha256"]:
        return (
            "The native module is left from another zip: Windows cannot replace it while ComfyUI runs. "
            f"Close ComfyUI, delete {_PACKAGE.parents[1]}, and drag the folder from the new zip in again."
        )
    if module.__version__ != __version__:
        versions = f"is version {module.__version__}, and the Python code is version {__version__}"
        return f"The native module {versions}. {_how_to_build()}"
    return None


def _how_to_build() -> str:
    if INSTALLER.is_file():
        return f'Install Rust, run "{sys.executable}" "{INSTALLER}", and restart ComfyUI.'
    return "Replace this pack's folder in custom_nodes with a clone of its source, and build it as its README says."
