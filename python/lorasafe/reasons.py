"""Says in a user's words why a layer or a block was not fused, and what to do about it.

A report's fields are keyed by short reasons, which come from `rust/core/src/plan/`, the families and the tuner.
"""

from __future__ import annotations

import re

WON = "it won the trials on this device"
"""The one reason for leaving a block to ComfyUI that costs no speed."""

_NOTHING = "nothing needs doing"
_BYPASS = "the image is right, and bypassing that node brings full speed"
_UPDATE = "the image is right, and a newer lora_safe_compile may fuse it"
_REPORT = "the image is right, but please send us the output of lorasafe doctor"

_EXPLANATIONS = (
    (WON, "that is faster on this device", _NOTHING),
    (r"forward hook on (.+)", r"another node hooks into \1", _BYPASS),
    (r"forward hook", "another node hooks into the layer", _BYPASS),
    (r"global module hook", "another node hooks into every layer", _BYPASS),
    (r"replaced forward", "another node has replaced the code", _BYPASS),
    (r"replaced by (.+)", r"another node has put its own \1 there", _BYPASS),
    (r"replaced (.+)", r"another node has replaced \1", _BYPASS),
    (r"unknown submodule (.+)", r"another node has added \1", _BYPASS),
    (r"unknown patch kind (.+)", r"another node adds a patch of the kind \1", _BYPASS),
    (r"autograd or autocast is on", "another node has turned on gradients or autocast", _BYPASS),
    (r"another node .+", r"\g<0>", _BYPASS),
    (
        r"(\S+) activations",
        r"our kernels do not compute in \1",
        "the image is right, and bf16, fp16 and fp32 are fused",
    ),
    (r"(.+) weights", r"our kernels do not read \1 weights", f"the image is right, and {_NOTHING}"),
    (r"the GPU failed its self-check.*", "our kernel failed its check on this GPU", _REPORT),
    (r"the fused block failed .+", r"\g<0>", _REPORT),
    (r"the first-use check found .+", "this ComfyUI's block computes something else than ours", _UPDATE),
    (r"the first-use check could not run on this ComfyUI (.+)", r"ours could not be checked against it \1", _UPDATE),
    (r"no program", "we do not know this kind of block", _UPDATE),
    (r"no ([\w.]+)", r"the block has no \1", _UPDATE),
    (r"unknown block class (.+)", r"we do not know the block \1", _UPDATE),
    (r"unknown (argument|option) (.+)", r"the block is given the \1 \2, which we do not know", _UPDATE),
    (
        r"unknown .+|.+ of an unknown shape or type|head size .+|.+ of two \w+|fewer heads .+|an exact GELU|.+ blocks",
        r"our kernels do not cover this variant of the model, with \g<0>",
        _UPDATE,
    ),
)
"""A pattern for the reason, the cause as a clause, and the advice. The first that matches counts."""


def explained(reason: str) -> str:
    """`reason` as a clause that follows "since", with advice in brackets. One that is a clause already stays."""
    for pattern, cause, advice in _EXPLANATIONS:
        if match := re.fullmatch(pattern, reason, re.DOTALL):
            return f"{match.expand(cause)} ({advice})"
    return f"{reason} (the image is right)"
