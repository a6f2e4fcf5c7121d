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

PACKAGE = "minio-server"
LACKING = "MinIO is missing, so the S3 backend goes untested: put `minio` on the PATH to test it"
REQUIRED = bool(os.environ.get("AENV_TEST_COMPLETE"))

# conda's own library does the work on a machine that has no conda.
_RATTLER = "py-rattler==0.30.0"
_INSTALL = """
import asyncio, pathlib, sys
import rattler

async def install(package, prefix, scratch):
    records = await rattler.solve(
        ["conda-forge"],
        [package],
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=scratch / "packages", show_progress=False)

asyncio.run(install(sys.argv[1], *map(pathlib.Path, sys.argv[2:])))
"""


def folder():
    return load_settings().cache / "tests" / "minio"


def minio():
    """The program, or None."""
    found = shutil.which("minio", path=folder() / "bin") or shutil.which("minio")
    return found and Path(found)


def _install(prefix, scratch):
    if conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        options = ["--yes", "--quiet", "--prefix", prefix, "--override-channels", "--channel", "conda-forge"]
        subprocess.run([conda, "create", *options, PACKAGE], check=True)
        return
    uv = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--python", sys.executable]
    subprocess.run([*uv, "--target", scratch / "python", _RATTLER], check=True)
    variables = os.environ | {"PYTHONPATH": str(scratch / "python")}
    subprocess.run([sys.executable, "-c", _INSTALL, PACKAGE, prefix, scratch], env=variables, check=True)


def main():
    print(f"Installing {folder()}", flush=True)
    folder().parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=folder().parent) as scratch:
            _install(draft := Path(scratch, "minio"), Path(scratch))
            shutil.rmtree(folder(), ignore_errors=True)
            draft.rename(folder())
    except (OSError, subprocess.CalledProcessError):
        print(f"Cannot install {PACKAGE} from conda-forge. {LACKING}", file=sys.stderr)
        if REQUIRED:
            sys.exit(1)


if __name__ == "__main__" and not minio():
    main()
