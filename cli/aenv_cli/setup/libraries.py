"""Running a program of Debian's on any system, with the loader and libraries that it came with."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from aenv_cli.setup.programs import run
from aenv_core.errors import AenvError

LOADER = "ld.so"


def folder_of(tree: Path) -> Path:
    return next(tree.glob("usr/lib/*-linux-gnu"))


def gather(tree: Path, binaries: Iterable[Path], target: Path) -> None:
    """Copies the loader of `tree`, and each library that `binaries` need, into `target`."""
    folder = folder_of(tree)
    target.mkdir(parents=True, exist_ok=True)
    loader = shutil.copy(next(folder.glob("ld-linux*")), target / LOADER)
    listing: list[str] = []
    for binary in binaries:
        command = [loader, "--inhibit-cache", "--library-path", folder, "--list", binary]
        run(command, f"list the libraries of {binary.name}", report=listing.append)
    for name in {match[1] for line in listing if (match := re.match(r"(lib\S+) => ", line))}:
        if not (folder / name).exists():
            raise AenvError(f"cannot find {name} among Debian's packages")
        shutil.copy(folder / name, target / name)
