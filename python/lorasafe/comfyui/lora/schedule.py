"""When each patch acts: throughout a run, within a range of sampling, or while its hook is applied.

Each patch has a *switch*, which says which of those it is. At any moment each switch has a *level*, by which the
strengths of its patches are multiplied: 1 or 0 for a range, and the keyframe's strength for a hook.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from lorasafe.comfyui.lora.ranges import SlotStrength
from lorasafe.engine.branch import ALWAYS, Levels

_EDGE = 2e-6
"""A sigma this close to an end of a range, relatively, lies on it. Schedulers compute in f32, and the ends in f64."""


class Window(NamedTuple):
    """The switch of a slot with a range, in sigmas. As for a ControlNet, both ends count as inside."""

    first_sigma: float
    last_sigma: float
    slot: str

    def holds(self, sigma: float) -> bool:
        return self.last_sigma <= sigma <= self.first_sigma


class Switched(NamedTuple):
    """One of ComfyUI's patches, and its key in `Levels`: `ALWAYS`, a `Window`, or its hook's reference."""

    patch: Sequence[Any]
    switch: Hashable

    def at(self, level: float) -> Sequence[Any]:
        return (self.patch[0] * level, *self.patch[1:])


class Schedule:
    """The ranges of one run, and which of them hold the present step. Until a step begins, that is the first."""

    def __init__(self, model_sampling: Any, sigmas: torch.Tensor, strengths: Iterable[SlotStrength]) -> None:
        self._sigmas: list[float] = sigmas.float().tolist()
        self._windows: dict[tuple[float, float, str], Window] = {}
        for start, end, slot in {(each.start, each.end, each.slot) for each in strengths if each.has_range}:
            first, last = (float(model_sampling.percent_to_sigma(percent)) for percent in (start, end))
            self._windows[start, end, slot] = Window(first * (1 + _EDGE), last * (1 - _EDGE), slot)
        self.current = self._holding(self._sigmas[0])
        self._reached: set[Window] = set()

    @property
    def has_ranges(self) -> bool:
        return bool(self._windows)

    def move_to(self, sigma: float) -> None:
        self.current = self._holding(sigma)
        self._reached |= self.current

    def levels(self) -> Levels:
        """The levels of all switches but hooks."""
        return dict.fromkeys((ALWAYS, *self.current), 1.0)

    def switch(self, strength: Any) -> Window | None:
        has_range = isinstance(strength, SlotStrength) and strength.has_range
        return self._windows[strength.start, strength.end, strength.slot] if has_range else ALWAYS

    def acts_now(self, strength: Any) -> bool:
        return (window := self.switch(strength)) is ALWAYS or window in self.current

    def is_off(self, strength: SlotStrength) -> bool:
        """Whether this is one of the run's ranges, and the present step is outside it."""
        window = self._windows.get((strength.start, strength.end, strength.slot))
        return window is not None and window not in self.current

    def may_act(self, switch: Hashable) -> bool:
        """Whether it overlaps this run at all. Some samplers also call the model between their steps."""
        low, high = min(self._sigmas), max(self._sigmas)
        return not isinstance(switch, Window) or (switch.last_sigma <= high and switch.first_sigma >= low)

    def has_acted(self, strength: Any) -> bool:
        return self.any_was_on([self.switch(strength)])

    def any_was_on(self, switches: Iterable[Hashable]) -> bool:
        return any(not isinstance(switch, Window) or switch in self._reached for switch in switches)

    def is_partial(self, window: Window) -> bool:
        """Whether some of this run's steps are inside the range and others are not."""
        return len(set(map(window.holds, self._sigmas[:-1]))) > 1

    def _holding(self, sigma: float) -> frozenset[Window]:
        return frozenset(window for window in self._windows.values() if window.holds(sigma))


def hook_levels(patcher: Any) -> Levels:
    """The strength of each hook that `patcher` has applied, at its current keyframe."""
    levels: dict[Hashable, float] = {}
    for hook in getattr(getattr(patcher, "current_hooks", None), "hooks", ()):
        levels[hook.hook_ref] = levels.get(hook.hook_ref, 0.0) + hook.strength
    return levels
