"""What can be learnt of the CUDA path without running it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from lorasafe import _native
from lorasafe.engine.cuda import discovery

MODEL_KERNELS = (
    "copy<>",
    "produce<NormModulate<Bf16>, Store<Bf16>>",
    "produce<Activate<Bf16, GeluTanh>, Store<Bf16>>",
    "produce<Plain<E4M3>, Store<Bf16>>",
    "few<E4M3, Bf16>",
    "strengths<Bf16>",
    "finish<Bf16, Complete, QkNormRope>",
    "finish<Bf16, Complete, GateResidual>",
)
"""All that FLUX.1 needs in bf16, with fp8 or bf16 weights and with LoRAs, on the default candidates."""


class Library(NamedTuple):
    name: str
    path: str | None
    version: str | None
    problem: str | None
    """Why it cannot be used, with the remedy."""


class Compiled(NamedTuple):
    arch: str
    kernel: str
    registers: int
    spill_bytes: int
    seconds: float
    cubin: bytes = b""


def libraries() -> list[Library]:
    """The driver, NVRTC and cuBLASLt, each as found or with its problem."""
    try:
        paths = discovery.find()
    except _native.UnavailableError as error:
        return [Library(name, None, None, str(error)) for name in ("driver", "NVRTC", "cuBLASLt")]
    return [
        _library("driver", paths.driver, _native.cuda_driver_version),
        _library("NVRTC", paths.nvrtc, lambda path: _native.CudaCompiler(path, paths.nvrtc_builtins).version()),
        _library("cuBLASLt", paths.cublaslt, _native.cublaslt_version),
    ]


def _library(name: str, path: str, version_of: Callable[[str], tuple[int, int]]) -> Library:
    try:
        return Library(name, path, "{}.{}".format(*version_of(path)), None)
    except RuntimeError as error:
        return Library(name, path, None, str(error))


def kernels(arch: str) -> list[str]:
    """Every kernel variant that a region can need on `arch`, such as `sm_89`."""
    return _native.cuda_kernels(arch)


def compile_for(archs: Sequence[str], names: Sequence[str] | None = None) -> list[Compiled]:
    """Compiles the variants `names`, or all of them, with torch's NVRTC and no cache. It needs no GPU."""
    paths = discovery.find()
    compiler = _native.CudaCompiler(paths.nvrtc, paths.nvrtc_builtins)
    for arch in archs:  # A bad name fails now, and not after the others have been compiled.
        compiler.usage(MODEL_KERNELS[0], arch)

    def compile_one(arch: str, name: str) -> Compiled:
        start = time.perf_counter()
        registers, spill_bytes, cubin = compiler.usage(name, arch)
        return Compiled(arch, name, registers, spill_bytes, time.perf_counter() - start, cubin)

    jobs = [(arch, name) for arch in archs for name in (kernels(arch) if names is None else names)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda job: compile_one(*job), jobs))
