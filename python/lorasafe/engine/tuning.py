"""Whether the device picks routes, and where its choices are kept. `rust/core/src/tune` makes them."""

from __future__ import annotations

import os
from typing import NamedTuple

from lorasafe.cache import cache_folder

PINNED = "LORASAFE_TUNE is 0"

FUSED, UNGRAPHED, HOST_LEAVES, HOST_BLOCK = "fused", "ungraphed", "host_leaves", "host_block"
"""The ways to run a block, as `rust/core/src/tune/blocks.rs` names them."""
WITHOUT_LORAS = "without_loras"
WAY_NAMES = {
    FUSED: "the fused block",
    UNGRAPHED: "the fused block without CUDA graphs",
    HOST_LEAVES: "the fused block with ComfyUI's matmuls",
    HOST_BLOCK: "ComfyUI's block",
    WITHOUT_LORAS: "ComfyUI's block without LoRAs",
}


class Choice(NamedTuple):
    """A `Choice` of `rust/core/src/tune/contest.rs`."""

    winner: str | None
    seconds: list[tuple[str, float]]
    tokens: int
    dropped: list[tuple[str, str]]
    """Each entrant that was left out, and why."""


def is_on() -> bool:
    return os.environ.get("LORASAFE_TUNE") != "0"


def cache(name: str) -> str | None:
    """One of our folders in the user's cache: `choices` or `kernels`."""
    try:
        return os.path.join(os.environ.get("LORASAFE_CACHE_DIR") or cache_folder(), name)
    except RuntimeError:  # There is no home folder, as in some containers.
        return None
