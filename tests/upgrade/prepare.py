"""Installs the last release out of git's history, with a cache of its own. Harmless twice."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from aenv_core.assets import Assets
from aenv_core.config import load_settings

RELEASE = "5106a27"
FOLDER = load_settings().cache / "tests" / f"release-{RELEASE}-{sys.implementation.cache_tag}"
PYTHON = FOLDER / "venv/bin/python"
CACHE = FOLDER / "cache"
_SET_UP_GUEST_KERNEL = (
    "from aenv_cli.setup import install_guest_kernel; from aenv_core.config import load_settings; "
    "install_guest_kernel(load_settings())"
)


def _install():
    print(f"Installing {FOLDER}", flush=True)
    shutil.rmtree(FOLDER, ignore_errors=True)
    CACHE.mkdir(parents=True)
    checkout, uv = Path(__file__).parents[2], shutil.which("uv", path=Path(sys.executable).parent)
    with tempfile.TemporaryDirectory() as source:
        git = ["git", "-c", f"safe.directory={checkout}", "-C", checkout]
        if (archive := subprocess.run([*git, "archive", RELEASE], stdout=subprocess.PIPE)).returncode:
            sys.exit(f"the tests need the commit {RELEASE}: run `git fetch --unshallow`")
        subprocess.run(["tar", "--extract", "--directory", source], input=archive.stdout, check=True)
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, FOLDER / "venv"], check=True)
        pip = [uv, "pip", "install", "--quiet", "--compile-bytecode", "--python", PYTHON]
        subprocess.run([*pip, "--constraint", f"{source}/requirements.txt", source], check=True)
    # It makes again those whose recipe has changed since.
    for pattern in ("base-*", "interpreter-*"):
        for piece in load_settings().cache.glob(pattern):
            subprocess.run(["cp", "--archive", "--link", piece, CACHE], check=True)


def _run(*arguments):
    subprocess.run([PYTHON, "-P", *arguments], env=os.environ | {"AENV_CACHE": str(CACHE)}, check=True)


if __name__ == "__main__":
    if not (CACHE / "assets.json").exists():
        _install()
        _run("-m", "aenv_cli", "setup", "--runtime", "container")
    if Assets.load(load_settings().cache).guest_kernel and not Assets.load(CACHE).guest_kernel:
        _run("-c", _SET_UP_GUEST_KERNEL)
