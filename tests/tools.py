"""Tools that some tests need. Without one they skip, except in CI, which must run them all."""

import importlib.util
import os

import pytest


def require(present, reason):
    if present:
        return
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"{reason}. With CI=true, that is a failure", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def require_module(name):
    require(importlib.util.find_spec(name), f"{name} is not installed")
    return importlib.import_module(name)


def require_cpp_compiler():
    import torch._inductor.cpp_builder

    try:
        compiler = torch._inductor.cpp_builder.get_cpp_compiler()
    except RuntimeError:
        compiler = None
    require(compiler, "torch.compile finds no C++ compiler")
