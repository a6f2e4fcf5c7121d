"""Looking into a folder that services are changing."""

import contextlib
import os
from pathlib import Path


def file_sizes(folder):
    """The size of each file below `folder`. `Path.glob` would fail on a subfolder that goes meanwhile."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                sizes[Path(parent, name)] = Path(parent, name).stat().st_size
    return sizes
