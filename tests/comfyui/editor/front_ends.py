"""The versions of ComfyUI's front end that we test on, fetched with pip on first use."""

import importlib.metadata
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from lorasafe import installs

PACKAGE = "comfyui-frontend-package"
STATIC = "comfyui_frontend_package/static/"
OLDEST, PINNED, NEWEST = "1.48.7", "1.57.1", "1.62.3"
"""The pins of ComfyUI 0.33 and of today's ComfyUI, and the newest that we have read."""
LATEST = "latest"
"""Whatever is newest on PyPI."""


def root(version):
    """The folder for ComfyUI's `--front-end-root`, or None for the installed version, which it serves anyway."""
    if version == importlib.metadata.version(PACKAGE):
        return None
    cache = installs.cache_folder() / "front-ends"
    if (cache / version).is_dir():
        return cache / version
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        wanted = PACKAGE if version == LATEST else f"{PACKAGE}=={version}"
        options = ["--no-deps", "--only-binary=:all:", "--quiet", "--dest", scratch]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, wanted], check=True)
        (wheel,) = Path(scratch).glob("*.whl")
        folder = cache / wheel.name.split("-")[1]
        if not folder.is_dir():
            with zipfile.ZipFile(wheel) as archive:
                served = [name for name in archive.namelist() if name.startswith(STATIC) and not name.endswith(".map")]
                archive.extractall(scratch, served)
            (Path(scratch) / STATIC).rename(folder)
    return folder
