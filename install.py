"""Builds the native module inside a clone, where Rust is installed. ComfyUI-Manager runs this file.

It always succeeds, because the compile node works without the module.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent
LIBRARY = {"win32": "_native.dll", "darwin": "lib_native.dylib"}.get(sys.platform, "lib_native.so")
MODULE = ROOT / "python/lorasafe" / ("_native.pyd" if sys.platform == "win32" else "_native.abi3.so")


def build() -> str | None:
    """None on success, otherwise the cause and its remedy."""
    cargo = shutil.which("cargo")
    if cargo is None:
        return "cargo is not on the PATH. Install Rust with rustup, open a new terminal"
    command = [cargo, "rustc", "--release", "--package", "lorasafe-bindings", "--target-dir", "target"]
    if sys.platform == "darwin":
        command += ["--", "-C", "link-args=-undefined dynamic_lookup"]  # Python's symbols come from the process.
    environment = os.environ | {"PYO3_PYTHON": sys.executable, "PYO3_BUILD_EXTENSION_MODULE": "1"}
    if subprocess.run(command, cwd=ROOT, env=environment).returncode:
        return "cargo failed. Fix the error above"
    try:
        replace_module(ROOT / "target/release" / LIBRARY)
    except OSError as error:
        return f"{MODULE.name} could not be replaced ({error.strerror!a}). Close ComfyUI"
    return None


def replace_module(built: Path) -> None:
    """Puts `built` in place, also while ComfyUI has the old module loaded, as it has when ComfyUI-Manager updates.

    Writing into a loaded module would crash that ComfyUI. Windows will not delete one either, but it does rename it,
    so the old module moves aside until a later run can delete it.
    """
    staged = shutil.copyfile(built, MODULE.with_name(f"new{MODULE.name}"))
    if MODULE.exists():
        MODULE.rename(MODULE.with_name(f"old{time.time_ns()}{MODULE.name}"))
    staged.rename(MODULE)
    for old in MODULE.parent.glob(f"old*{MODULE.name}"):
        with contextlib.suppress(PermissionError):
            old.unlink()


if __name__ == "__main__":
    # Only ASCII, and so no path: piped on Windows, as ComfyUI-Manager runs this, other characters can raise.
    if problem := build():
        print(f"LoRA-Safe Compile: the native module was not built: {problem} and run install.py again.")
    else:
        print("LoRA-Safe Compile: built the native module. Restart ComfyUI.")
