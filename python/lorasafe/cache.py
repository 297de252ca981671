"""Where the pack keeps what it can make or fetch again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    base = os.environ.get("LOCALAPPDATA" if os.name == "nt" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "lorasafe"
