"""Each check yields findings. One that is not `ok` says what to do about it."""

from __future__ import annotations

import math
import platform
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch

from lorasafe import __version__, native

if TYPE_CHECKING:
    from lorasafe.engine.executor import Executor

_MISBEHAVES = (
    "Set engine to torch on the compile node for now, update the GPU driver if this is a GPU, and report this output."
)
_SHOWN_FAILURES = 5


class Finding(NamedTuple):
    status: Literal["ok", "note", "FAIL", "..."]
    """A note is about something optional. Dots announce a wait."""
    subject: str
    text: str


def everything(archs: Sequence[str], deadline: float = math.inf) -> Iterator[Finding]:
    """No region is begun after `deadline`, a time of `time.monotonic`."""
    yield Finding("ok", "lorasafe", __version__)
    yield Finding("ok", "Python", f"{platform.python_version()} on {platform.platform()}")
    yield Finding("ok", "torch", f"{torch.__version__}, {torch.__path__[0]}")
    problem = native.problem()
    yield Finding("FAIL", "native module", problem) if problem else Finding("ok", "native module", "loaded")
    if not problem:
        yield from cuda_libraries()
        for arch in archs:
            yield Finding("...", arch, "compiling every kernel")
            yield from compiles_for(arch)
    for device, name, has_kernels in devices():
        yield from on_device(device, name, has_kernels and not problem, deadline)


def devices() -> list[tuple[torch.device, str, bool]]:
    """Each device, its description, and whether the Rust engine has kernels for its kind."""
    found, rocm = [(torch.device("cpu"), platform.machine(), True)], torch.version.hip is not None
    for index in range(torch.cuda.device_count()):
        kind = "ROCm" if rocm else "sm_{}{}".format(*torch.cuda.get_device_capability(index))
        found.append((torch.device("cuda", index), f"{torch.cuda.get_device_name(index)} ({kind})", not rocm))
    for index in range(torch.xpu.device_count()):
        found.append((torch.device("xpu", index), torch.xpu.get_device_name(index), False))
    if torch.backends.mps.is_available():
        found.append((torch.device("mps"), "Apple GPU", False))
    return found


def cuda_libraries() -> Iterator[Finding]:
    from lorasafe.engine import cuda

    if torch.version.cuda is None:
        yield Finding("note", "CUDA", "this torch is built without it. For an NVIDIA GPU, install a CUDA build.")
        return
    has_gpu = torch.cuda.is_available()
    for name, path, version, problem in cuda.libraries():
        if problem is None:
            yield Finding("ok", name, f"{version}, {path}")
        else:
            yield Finding("FAIL" if has_gpu else "note", name, problem)
    if not has_gpu:
        remedy = f"If there is one, install a driver for CUDA {torch.version.cuda} and check CUDA_VISIBLE_DEVICES."
        yield Finding("note", "CUDA", f"torch sees no NVIDIA GPU. {remedy}")


def compiles_for(arch: str) -> Iterator[Finding]:
    from lorasafe.engine import cuda

    try:
        compiled = cuda.compile_for([arch])
    except (RuntimeError, ValueError) as error:
        yield Finding("FAIL", arch, str(error))
        return
    if spilling := [each.kernel for each in compiled if each.spill_bytes]:
        yield Finding("FAIL", arch, f"{', '.join(spilling)} would spill registers and run slowly. Report this output.")
        return
    seconds = sum(each.seconds for each in compiled if each.kernel in cuda.MODEL_KERNELS)
    yield Finding("ok", arch, f"{len(compiled)} kernels compile with no spills; one model's take {seconds:.1f} s")


def on_device(device: torch.device, name: str, has_kernels: bool, deadline: float = math.inf) -> Iterator[Finding]:
    yield Finding(
        "ok", str(device), f"{name}; the families that we fuse get the {'Rust' if has_kernels else 'torch'} engine"
    )
    yield torch_engine(device, needed=not has_kernels and device.type != "cpu")
    if has_kernels:
        from lorasafe.engine.devices import executor_for

        try:
            executor = executor_for(device)
        except RuntimeError as error:
            yield Finding("FAIL", f"{device} kernels", str(error))
        else:
            if device.type != "cpu":
                yield Finding("...", f"{device} kernels", "running every kernel, and compiling those not yet cached")
            yield from kernels(executor, f"{device} kernels", deadline)
    if native.problem() is None:
        yield from attention(device)


def kernels(executor: Executor, subject: str, deadline: float = math.inf) -> Iterator[Finding]:
    from lorasafe.engine.checks.cases import cases, error_of
    from lorasafe.engine.cuda.device import CudaExecutor, matmul_policy

    if isinstance(executor, CudaExecutor):
        executor.pick_matmuls(matmul_policy())  # The choices for these regions are not worth storing.
    chosen, failures, worst = list(cases(executor)), [], 0.0
    for done, case in enumerate(chosen):
        if time.monotonic() > deadline:
            remedy = "Compiled kernels are kept, so a second run gets further."
            yield Finding("note", subject, f"there was time for {done} of {len(chosen)} regions. {remedy}")
            chosen = chosen[:done]
            break
        try:
            error = error_of(case, executor)
        except torch.OutOfMemoryError:
            yield Finding("FAIL", subject, "out of memory. Close what is using the device, and run this again.")
            return
        except (RuntimeError, ValueError) as failure:
            failures.append(f"{case}: {failure}")
            continue
        if error <= case.tolerance:
            worst = max(worst, error / case.tolerance)
        else:
            failures.append(f"{case}: error {error:.1e}, where {case.tolerance:.1e} is allowed")
    if failures:
        summary = f"{len(failures)} of {len(chosen)} regions fail. {_MISBEHAVES}"
        yield Finding("FAIL", subject, "\n".join([summary, *failures[:_SHOWN_FAILURES]]))
    else:
        yield Finding("ok", subject, f"{len(chosen)} regions match float64; the worst uses {worst:.0%} of its bound")
    yield from (Finding("note", subject, text) for text in executor.take_notes())


def torch_engine(device: torch.device, needed: bool) -> Finding:
    from lorasafe.engine.torch_compile.compiler import missing_tool

    if missing := missing_tool(device):
        return Finding("FAIL" if needed else "note", f"{device} torch engine", f"{missing}.")
    return Finding("ok", f"{device} torch engine", "its compiler is installed")


def attention(device: torch.device) -> Iterator[Finding]:
    from lorasafe.engine.attention.choice import Attention, choose
    from lorasafe.engine.attention.kernels import available

    subject, generator = f"{device} attention", torch.Generator().manual_seed(0)
    try:
        q, k, v = torch.randn(3, 2, 4, 301, 128, generator=generator).to(device, torch.float16)
        for name in ["torch_flash"] if device.type == "cpu" else available():
            kernel, reason = choose(name, Attention(q, k, v, None, 128**-0.5))
            remedy = "The swap node will use the previous attention in its place."
            yield Finding("ok", subject, name) if kernel else Finding("note", subject, f"{reason}. {remedy}")
    except RuntimeError as error:
        yield Finding("FAIL", subject, f"{error}\nTorch itself cannot use the device. Free its memory or restart.")
