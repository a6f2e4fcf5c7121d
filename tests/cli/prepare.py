"""Unpacks sudo into the cache, without installing it on this machine. Harmless twice."""

import tempfile
from pathlib import Path

from aenv_core.config import load_settings
from tests.images.prepare import unpack


def sudo_files():
    """What the package has under /usr."""
    return load_settings().cache / "tests" / "sudo"


if __name__ == "__main__" and not sudo_files().exists():
    sudo_files().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=sudo_files().parent) as work:
        unpack("sudo", work)
        Path(work, "usr").rename(sudo_files())
