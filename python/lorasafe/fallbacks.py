"""Why ComfyUI's own code runs a block or a layer, in the words that users read.

`rust/core/src/plan/fallback.rs` has the names of those that a plan finds.
"""

from enum import Enum
from typing import NamedTuple


class Reason(Enum):
    STATED = "{}"  # By a back end that cannot start, or by a family that does not know a block's form or arguments.
    ACTIVATION_DTYPE = "{} activations"
    TORCH_MODE = "autograd or autocast is on"
    GLOBAL_HOOK = "global module hook"
    HOOK = "forward hook"
    HOOK_ON = "forward hook on {}"
    REPLACED_FORWARD = "replaced forward"
    REPLACED = "replaced {}"
    REPLACED_BY = "replaced by {}"
    TAKEN_OVER = "another node runs the block its own way"
    UNKNOWN_CLASS = "unknown block class {}"
    UNKNOWN_SUBMODULE = "unknown submodule {}"
    MISSING = "no {}"

    FORMAT = "{} weights"
    INPUT_SCALED = "input-scaled {} weights"
    FULL_PRECISION = "full-precision {} weights"
    PATCHED = "patched {} weights"
    DAMAGED_INT8 = "damaged ({}) int8 weights"
    INT8_SETTING = "int8 `{}` weights"
    DYNAMIC_VRAM = "dynamic VRAM loads its weight"
    PATCHED_ON_USE = "its weight is patched on each call"
    OFFLOADED = "its weight is offloaded"

    CHECK_DIFFERS = "the first-use check found that this ComfyUI's block computes something else"
    CHECK_CRASHED = "the first-use check could not run on this ComfyUI ({})"
    SELF_CHECK = "the GPU failed its self-check ({})"
    FAILED_TRIAL = "the fused block failed its check: {}"
    SLOWER = "it won the trials on this device"


class Fallback(NamedTuple):
    reason: Reason
    detail: str = ""

    def __str__(self) -> str:
        return self.reason.value.format(self.detail)
