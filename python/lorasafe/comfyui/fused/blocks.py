"""The block runners of one model, for one sampling run."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from lorasafe.comfyui.fused import first_use
from lorasafe.comfyui.fused.context import Context
from lorasafe.comfyui.fused.family import Family
from lorasafe.comfyui.fused.runner import BlockRunner, Choose, FindLeaf
from lorasafe.comfyui.internals.swaps import notice_calls
from lorasafe.fallbacks import Fallback, Reason


class BlockRunners:
    """Without a family, or without the compile node's settings in `context`, there are none."""

    def __init__(
        self, model: Any, context: Context, find_leaf: FindLeaf, family: Family | None, choose: Choose
    ) -> None:
        self._model, self._context, self._find_leaf, self._choose = model, context, find_leaf, choose
        self._family = family if context.settings else None
        self._runners: dict[str, BlockRunner] = {}
        self._current: list[BlockRunner] = []
        self._used: set[str] = set()
        """The blocks whose layers ComfyUI's code, or foreign code, has called during this call of the model."""
        self._undo = ExitStack()

    def called_leaves(self) -> list[str]:
        """The leaves that a family's code calls, such as modulation layers. We may run those even without a LoRA."""
        paths = []
        for path, block in self._family.modules(self._model) if self._family else ():
            block_type = self._family and self._family.type_of(block)
            called = tuple(f"{name}." for name in block_type.called) if block_type else ()
            leaves = (name for name, module in block.named_modules() if hasattr(module, "in_features"))
            paths += [f"{path}.{name}" for name in leaves if f"{name}.".startswith(called)]
        return paths

    def current(self) -> list[BlockRunner]:
        """A runner for each block, as the model is at the start of this call."""
        self._used.clear()
        self._current = []
        for path, block in self._family.modules(self._model) if self._family else ():
            runner = self._runners.get(path)
            if runner is None or runner.block is not block or runner.previous is not vars(block).get("forward"):
                runner = self._runners[path] = self._new_runner(path, block)
            runner.reached = False
            self._current.append(runner)
        return self._current

    def call_ended(self) -> None:
        """Reports each block that ran without us. One that was skipped, as caches do, used none of its layers."""
        for runner in self._current if self._used else ():
            if runner.path in self._used and not runner.reached:
                reason = Reason.TAKEN_OVER if runner.type else Reason.UNKNOWN_CLASS
                runner.falls_back(Fallback(reason, type(runner.block).__name__))

    def close(self) -> None:
        self._undo.close()
        self._current = []
        for runner in self._runners.values():
            runner.close()

    def _new_runner(self, path: str, block: Any) -> BlockRunner:
        assert self._family is not None
        block_type = self._family.type_of(block)
        runner = BlockRunner(path, block, block_type, self._context, self._find_leaf, first_use.check, self._choose)
        leaves = [module for module in block.modules() if hasattr(module, "in_features")]
        if leaves:
            # The MLP's last leaf, and the one before it: ComfyUI may multiply by the last one without calling it.
            last = max(range(len(leaves)), key=lambda index: leaves[index].in_features)
            for leaf in leaves[max(last - 1, 0) : last + 1]:
                notice_calls(self._undo, leaf, self._used, path)  # A program calls no native leaf.
        return runner
