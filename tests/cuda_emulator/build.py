"""Builds the emulator with g++, and kernels' PTX with NVRTC. Both are kept in `.cache/`, by a hash of their sources."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from lorasafe.engine.cuda import discovery
from tools import require

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache" / "cuda_emulator"
FLAGS = ["-std=c++20", "-fPIC", "-w", "-I.", "-march=native", "-fno-semantic-interposition"]
FLAGS += ["-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
RUN_ONCE = {"parser", "decoder", "analysis", "nvrtc", "driver", "launch"}
"""The files in which a kernel spends no time, and which compile faster unoptimised."""


@functools.cache
def library():
    """The path of the one library that stands in for the driver, NVRTC and cuBLASLt."""
    folders = sorted((Path(torch.__file__).parents[1] / "nvidia").glob("*/include"))
    headers = [folder / name for folder in folders for name in ("cuda.h", "nvrtc.h", "cublasLt.h")]
    buildable = sys.platform == "linux" and shutil.which("g++") and sum(map(Path.exists, headers)) >= 3
    require(buildable, "the CUDA emulator needs Linux, g++ and the headers that come with a CUDA build of torch")
    flags = [*FLAGS, *(f"-I{folder}" for folder in folders)]
    this_cpu = gxx("-march=native", "-Q", "--help=target")

    def compiled(source):
        options = [*flags, *(["-O0"] if source.stem in RUN_ONCE else ["-O2", "-fvect-cost-model=dynamic"])]
        key = (with_includes(source), options, this_cpu)
        return cached(key, ".o", lambda path: gxx(*options, "-c", source, "-o", path))

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = list(pool.map(compiled, sorted(HERE.rglob("*.cpp"))))
    names = [Path(path).name for path in objects]
    return cached(names, ".so", lambda path: gxx("-shared", "-Wl,-Bsymbolic", *objects, "-o", path))


def with_includes(source):
    text = source.read_text(encoding="utf-8")
    return [text, *(with_includes(source.parent / name) for name in re.findall(r'#include "(.+)"', text))]


def gxx(*arguments):
    done = subprocess.run(["g++", *arguments], cwd=HERE, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def ptx(source, headers, options):
    """What torch's NVRTC makes of a kernel. Asking for a virtual architecture stops it before ptxas."""
    options = [option.replace("architecture=sm_", "architecture=compute_") for option in options]
    key = (source, headers, options, discovery.find().nvrtc, torch.__version__)
    return Path(cached(key, ".ptx", lambda path: path.write_bytes(run_nvrtc(source, headers, options)))).read_text()


def empty_ptx(source, headers, options):
    """Stands in for `ptx` where a test only asks which variants are compiled."""
    name, arch = re.search(r'#include "(\w+)\.cuh"', source)[1], re.search(r"sm_\d+", " ".join(options))[0]
    return f".target {arch}\n.entry lorasafe_{name}() {{ ret; }}\n"


def image(text, variant=""):
    """What the emulated driver loads: the path of a file of PTX, whose last line names its variant."""
    text = f"{text}\n// variant: {variant}"
    return cached(text, ".image", lambda path: path.write_text(text))


@functools.cache
def real_nvrtc():
    paths = discovery.find()
    if paths.nvrtc_builtins:
        ctypes.CDLL(paths.nvrtc_builtins)
    return ctypes.CDLL(paths.nvrtc)


def run_nvrtc(source, headers, options):
    nvrtc, program = real_nvrtc(), ctypes.c_void_p()

    def strings(texts):
        return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))

    def fetch(what):
        size = ctypes.c_size_t()
        nvrtc[f"nvrtcGet{what}Size"](program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        nvrtc[f"nvrtcGet{what}"](program, text)
        return text.value

    included = len(headers), strings(headers.values()), strings(headers)
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"lorasafe.cu", *included) == 0
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), strings(options)):
            raise RuntimeError(fetch("ProgramLog").decode())
        return fetch("PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def cached(key, suffix, make):
    """The path of the file for `key`, which `make(path)` writes if it is not there yet."""
    output = CACHE / (hashlib.sha256(repr(key).encode()).hexdigest()[:24] + suffix)
    if not output.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            make(Path(folder, output.name))
            Path(folder, output.name).replace(output)
    return str(output)
