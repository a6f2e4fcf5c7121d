"""Installing a program from conda-forge, for the modules that prepare tests."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

# conda's own library does the work on a machine that has no conda.
_RATTLER = "py-rattler==0.30.0"
_INSTALL = """
import asyncio, pathlib, sys
import rattler

async def install(packages, prefix, scratch):
    records = await rattler.solve(
        ["conda-forge"],
        packages.split(),
        gateway=rattler.Gateway(cache_dir=scratch / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=scratch / "packages", show_progress=False)

asyncio.run(install(sys.argv[1], *map(pathlib.Path, sys.argv[2:])))
"""


def install(packages, prefix, scratch):
    """`packages` has spaces between them."""
    if conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        options = ["--yes", "--quiet", "--prefix", prefix, "--override-channels", "--channel", "conda-forge"]
        subprocess.run([conda, "create", *options, *packages.split()], check=True)
        return
    uv = [Path(sys.executable).with_name("uv"), "pip", "install", "--quiet", "--python", sys.executable]
    subprocess.run([*uv, "--target", scratch / "python", _RATTLER], check=True)
    variables = os.environ | {"PYTHONPATH": str(scratch / "python")}
    subprocess.run([sys.executable, "-c", _INSTALL, packages, prefix, scratch], env=variables, check=True)
