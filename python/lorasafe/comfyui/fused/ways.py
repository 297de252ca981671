"""Where a block's runner asks which way the block is to run. `rust/core/src/tune/blocks.rs` describes the ways."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from lorasafe.engine.tuning import FUSED

if TYPE_CHECKING:
    from torch import Tensor

    from lorasafe.comfyui.fused.host_block import HostBlock
    from lorasafe.comfyui.fused.leaves import LeafRunner
    from lorasafe.comfyui.fused.runner import BlockRunner
    from lorasafe.comfyui.host.layer_calls import Around
    from lorasafe.engine.executor import Executor
    from lorasafe.engine.plans import Call, ExecutionPlan
    from lorasafe.engine.program import Program


class Planned(NamedTuple):
    """A block that could be fused, at its first call in a run."""

    runner: BlockRunner
    known: HostBlock
    program: Program
    plan: ExecutionPlan
    executor: Executor
    modules: list[dict[str, Any]]
    """As `inspection.describe` gives them."""
    leaves: dict[str, LeafRunner]
    x: Tensor
    given: Mapping[str, Any]
    """The call's arguments."""


class Layer(NamedTuple):
    """A layer that ComfyUI's own code calls and that our matmul could run, at its first call of this size."""

    runner: LeafRunner
    executor: Executor
    matmul: str
    ours: Callable[[Tensor, Around], Tensor]
    x: Tensor
    around: Around


class Ways:
    """Every block runs in one way. The tuner is a subclass."""

    def __init__(self, way: str = FUSED) -> None:
        self._way = way

    def meet(self, executor: Executor) -> None:
        """Is told of each executor before a run first uses it."""

    def choose(self, planned: Planned, call: Call) -> Call:
        """`call`, with whatever makes the block's plan take its way."""
        return call._replace(way=self._way)

    def ours_is_faster(self, layer: Layer) -> bool:
        """Whether our matmul is to run `layer`, and not ComfyUI's."""
        return True

    def close(self) -> None:
        """Is told that the run has ended."""
