"""The mark on the stack node's patches, which says which slot a patch came from and when it acts."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lorasafe.comfyui.internals.protocols import Patcher


class SlotStrength(float):
    """A strength for `add_patches` that holds from `start` to `end`, in ComfyUI's percent of sampling.

    It rides in the patch itself, so every clone and model merge keeps it. To ComfyUI and to other packs it is an
    ordinary number: whatever exports the patch applies it to all steps. `slot` names it in the report, as in `lora_2`.
    """

    start: float
    end: float
    slot: str

    def __new__(cls, strength: float, start: float = 0.0, end: float = 1.0, slot: str = "") -> SlotStrength:
        self = super().__new__(cls, strength)
        self.start, self.end, self.slot = start, end, slot
        return self

    @property
    def has_range(self) -> bool:
        return (self.start, self.end) != (0, 1)

    def times(self, factor: float) -> SlotStrength:
        return SlotStrength(self * factor, self.start, self.end, self.slot)


def of_other_model(patch: Sequence[Any]) -> list[Any]:
    """The other model's patches, if `patch` is a model merge. ComfyUI lists them after that model's weight."""
    return patch[1][1:] if isinstance(patch[1], list) else []


def slot_strengths(patches: Sequence[Any]) -> Iterator[SlotStrength]:
    """The strength of each of the stack node's patches among these, those inside model merges included."""
    for patch in patches:
        if isinstance(patch[0], SlotStrength):
            yield patch[0]
        yield from slot_strengths(of_other_model(patch))


def of_patcher(patcher: Patcher) -> Iterator[SlotStrength]:
    return (strength for patches in patcher.patches.values() for strength in slot_strengths(patches))


def acting(patches: Sequence[Any], acts: Callable[[Any], bool], must_stay: Callable[[Any], Any]) -> list[Any]:
    """`patches` without those whose strength `acts` refuses. One whose adapter `must_stay` gets strength zero."""
    kept = []
    for patch in patches:
        if inner := of_other_model(patch):
            kept.append((patch[0], [patch[1][0], *acting(inner, acts, must_stay)], *patch[2:]))
        elif acts(patch[0]):
            kept.append(patch)
        elif must_stay(patch[1]):
            kept.append((0.0, *patch[1:]))
    return kept
