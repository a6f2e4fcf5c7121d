"""Installs MinIO from conda-forge into the cache, for the tests of the oss backend. Harmless twice."""

import shutil
import subprocess
import sys
from pathlib import Path

from aenv_core.config import load_settings


def folder():
    return load_settings().cache / "tests" / "minio"


def minio():
    """The program, or None."""
    found = shutil.which("minio", path=folder() / "bin") or shutil.which("minio")
    return found and Path(found)


if __name__ == "__main__" and not minio():
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if not installer:
        sys.exit("the store's tests need MinIO: put `minio` on the PATH, or install micromamba to fetch it")
    shutil.rmtree(folder(), ignore_errors=True)  # what an interrupted run left
    options = ["--yes", "--quiet", "--prefix", folder(), "--override-channels", "--channel", "conda-forge"]
    subprocess.run([installer, "create", *options, "minio-server"], check=True)
