"""ComfyUI's own nodes, from the table that its server uses."""

import asyncio
import contextlib
import functools
import importlib
from concurrent.futures import ThreadPoolExecutor

import nodes


def extra_node(module, name):
    """One class of `comfy_extras`, or `None` on a ComfyUI without it. It does not wait for the whole table."""
    with contextlib.suppress(ModuleNotFoundError):
        return getattr(importlib.import_module(f"comfy_extras.{module}"), name, None)


@functools.cache
def unimported():
    """Fills the table, and returns the files of `comfy_extras` that could not be imported."""
    with ThreadPoolExecutor(1) as thread:  # The browser's tests keep an event loop running in this one.
        return thread.submit(asyncio.run, nodes.init_builtin_extra_nodes()).result()


def table():
    """Each node's class, by its id."""
    unimported()
    return nodes.NODE_CLASS_MAPPINGS


def inputs_of(name, groups=("required", "optional")):
    """Each input's type and options."""
    declared = table()[name].INPUT_TYPES()
    return {key: (*spec, {})[:2] for group in groups for key, spec in declared.get(group, {}).items()}


def takes_a_model(name):
    return any(isinstance(kind, str) and "MODEL" in kind.split(",") for kind, _ in inputs_of(name).values())


def call(name, /, **inputs):
    """The node's outputs. An input that is left out has the value that a new node has in the editor."""
    node = table()[name]
    for key, (kind, options) in inputs_of(name, ["required"]).items():
        if key not in inputs:
            inputs[key] = options["default"] if "default" in options else options.get("options", kind)[0]
    if getattr(node, "INPUT_IS_LIST", False):
        inputs = {key: [value] for key, value in inputs.items()}
    outputs = getattr(node(), node.FUNCTION)(**inputs)
    return getattr(outputs, "result", outputs)
