import torch
from lorasafe.engine import formats


def format_of(name):
    """From a dtype, or the name that reports give a format."""
    if isinstance(name, torch.dtype):
        return formats.OF_DTYPE[name]
    groups = (None, *(4**power for power in range(1, 8)))
    known = [*map(formats.int8, groups), *formats.OF_DTYPE.values(), *formats.gguf().values()]
    return next((each for each in known if each.name == name), formats.WeightFormat("other", name))
