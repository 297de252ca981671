"""What a channel declares: where it can run, and what our nodes must do about it."""

import dataclasses

from subjects import SUBJECTS

from .core_nodes import table

QKV, PROJ, LINEAR2 = "double_blocks.0.img_attn.qkv", "double_blocks.0.img_attn.proj", "single_blocks.0.linear2"
DOUBLE, SINGLE = "double_blocks.0", "single_blocks.0"
"""FLUX.1's modules, in which a channel says what the report must list."""
FLUX = ("flux1", "klein", "chroma")

# Which blocks of a subject a channel sends back to ComfyUI's code.
# fmt: off
NONE, FIRST, LAST, ENDS, EVERY = (
    lambda at: set(), lambda at: {at.first}, lambda at: {at.last}, lambda at: {at.first, at.last}, lambda at: at.blocks,
)
# fmt: on


@dataclasses.dataclass(frozen=True)
class Channel:
    apply: object

    # Where it runs
    only: tuple = tuple(SUBJECTS)
    """The subjects that it is written for."""
    needs: str | None = None
    """The field of a subject that must name a module."""
    nodes: tuple = ()
    """The ids of the core nodes that it runs."""
    absent: str | None = None
    """Why it cannot run here, if that is not for want of a node."""
    simple: bool = False
    """Whether other channels cover what it does to a model, so that a few cases are enough."""
    no_range: str | None = None
    """Why plain ComfyUI gives no reference for a range."""
    against: str | None = None
    """The channel from whose result its own must differ, if not the plain run's; itself, if it changes nothing."""

    # The whole report, on FLUX.1
    exact_report: bool = True
    """Whether the next three are all that the compile node reports, on a model that lives on."""
    leaves: dict = dataclasses.field(default_factory=dict)
    """The leaves that it sends to ComfyUI, by reason."""
    blocks: dict = dataclasses.field(default_factory=dict)
    merged: dict = dataclasses.field(default_factory=dict)
    """The layers on which it keeps LoRAs from being a branch, by reason."""

    # The path, on any subject
    unfuses: object = NONE
    stops_trials: bool = False
    """Whether it has code inside every block, so that the autotuner may try none."""
    merges_all: bool = False
    """Whether ComfyUI has to merge the LoRAs of layers that it does not aim at."""
    attention: str = "torch_flash"
    """The start of the report's line on the swapped attention."""
    unplanned: bool = False
    """Whether our nodes are on a guider's second model alone, for which a placement makes no plan."""
    leaves_our_nodes: bool = False
    """Whether what is sampled is another model, or goes around the sampler, so that our nodes have no run."""
    refused: dict = dataclasses.field(default_factory=dict)
    """The error, by the node of ours that cannot work beside it, or by that node and where the channel is from it."""

    @property
    def lacks(self):
        """Why it cannot run on this ComfyUI."""
        missing = [name for name in self.nodes if name not in table()]
        return f"this ComfyUI has no {missing[0]}" if missing else self.absent

    def fits(self, subject):
        return subject.name in self.only and (not self.needs or getattr(subject, self.needs))


CHANNELS = {}


def channel(name=None, **facts):
    def register(function):
        for group in facts.keys() & {"leaves", "blocks", "merged"}:
            facts[group] = {reason: set(paths) for reason, paths in facts[group].items()}
        if facts.get("leaves_our_nodes"):
            facts["exact_report"] = False
            facts.setdefault("no_range", "what it takes from the model has no steps")
        CHANNELS[name or function.__name__] = Channel(function, **facts)
        return function

    return register


def node_channel(*nodes, **facts):
    """A channel that runs these core nodes. The product and quantised matrices take it, and the others do not."""
    return channel(nodes=nodes, **{"exact_report": False} | facts)
