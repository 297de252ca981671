"""Builds this platform's wheel and self-contained zip into dist/. It needs Python and Rust.

python scripts/package.py          build both
python scripts/package.py WHEEL    only make the zip of a wheel, next to it
"""

from __future__ import annotations

import hashlib
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAME = "lora_safe_compile"


def build_wheel(out: Path) -> Path:
    tools = ROOT / ".cache/package-tools"
    scripts = tools / ("Scripts" if os.name == "nt" else "bin")
    if not scripts.is_dir():
        venv.create(tools, with_pip=True)
    # zig links against an older glibc than this machine's.
    linux = sys.platform == "linux"
    requirement = "maturin[zig]>=1.13,<2" if linux else "maturin>=1.13,<2"
    subprocess.run([scripts / "python", "-m", "pip", "install", "--quiet", requirement], check=True)
    options = ["--zig", "--compatibility", "manylinux_2_28"] if linux else []
    environment = os.environ | {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as scratch:
        command = [str(scripts / "maturin"), "build", "--release", "--out", scratch, *options]
        subprocess.run(command, cwd=ROOT, env=environment, check=True)
        out.mkdir(exist_ok=True)
        return Path(shutil.copy(next(Path(scratch).glob("*.whl")), out))


def make_zip(wheel: Path) -> Path:
    """The entry folder, with the wheel's package inside it as `python/lorasafe`."""
    _, version, *_, platform = wheel.stem.split("-")
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(wheel) as archive:
        unpacked = Path(scratch) / "wheel"
        archive.extractall(unpacked)
        # The wheel's own code lays the folder out, exactly as `lorasafe install` does.
        folder = runpy.run_path(str(unpacked / "lorasafe/entry_folder.py"))["write"](Path(scratch))
        package = shutil.copytree(unpacked / "lorasafe", folder / "python/lorasafe")
        (module,) = (path for path in package.glob("_native.*") if path.suffix in (".so", ".pyd"))
        facts = {"platform": platform, "sha256": hashlib.sha256(module.read_bytes()).hexdigest()}
        (package / "zip.json").write_text(json.dumps(facts), encoding="utf-8")
        shutil.copy(ROOT / "LICENSE", folder)
        return Path(shutil.make_archive(str(wheel.with_name(f"{NAME}-{version}-{platform}")), "zip", scratch, NAME))


if __name__ == "__main__":
    built = Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else build_wheel(ROOT / "dist")
    print(built, make_zip(built), sep="\n")
