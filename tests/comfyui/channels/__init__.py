"""Every way in which a patch reaches a model, or other code reads, copies or calls it.

A channel takes a `Job` and a level, 1 or 2, which give different images. It changes the job's patcher, its
sampling options, or the shared model until `job.undo` closes. `registry.py` has what a channel declares.
"""

from . import control, copies, guiders, loading, modules, options, simple_nodes, weights  # noqa: F401
from .core_nodes import extra_node
from .job import GRID, Job
from .registry import CHANNELS

__all__ = ["CHANNELS", "GRID", "Job", "extra_node"]
