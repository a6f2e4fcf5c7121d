"""Installs MinIO from conda-forge into the cache, for the tests of the oss backend. Harmless twice.

Where that fails, those tests are left out, unless AENV_TEST_COMPLETE is set, as it is in CI.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from aenv_core.config import load_settings
from tests.framework import conda

PACKAGE = "minio-server"
LACKING = "MinIO is missing, so the S3 backend goes untested: put `minio` on the PATH to test it"
REQUIRED = bool(os.environ.get("AENV_TEST_COMPLETE"))


def folder():
    return load_settings().cache / "tests" / "minio"


def minio():
    """The program, or None."""
    found = shutil.which("minio", path=folder() / "bin") or shutil.which("minio")
    return found and Path(found)


def main():
    print(f"Installing {folder()}", flush=True)
    folder().parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder().parent) as scratch:
            conda.install(PACKAGE, draft := Path(scratch, "minio"), Path(scratch))
            shutil.rmtree(folder(), ignore_errors=True)
            draft.rename(folder())
    except (OSError, subprocess.CalledProcessError):
        print(f"Cannot install {PACKAGE} from conda-forge. {LACKING}", file=sys.stderr)
        if REQUIRED:
            sys.exit(1)


if __name__ == "__main__" and not minio():
    main()
