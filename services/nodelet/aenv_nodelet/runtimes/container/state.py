"""A capture's folder: CRIU's images, a description, and archives of what the guest has put in /dev."""

import os
import stat
import subprocess
import zlib
from pathlib import Path
from typing import IO, Literal

from pydantic import BaseModel, ValidationError

from aenv_core.errors import AenvError, Corrupt
from aenv_nodelet.children.process import run_blocking
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.runtimes.container import layout

DESCRIPTION = "container.json"
# The folder of the earlier capture that holds its unchanged pages, if there is one. CRIU knows this name.
BASE = "parent"
SHM_ARCHIVE, DEV_ARCHIVE = "shm.tar", "dev.tar"
TAR = ("tar", "--numeric-owner", "--xattrs", "--xattrs-include=*")


class Description(BaseModel):
    format_version: Literal[1] = 1
    boot_id: str
    # Of every other file. Given an image that is cut short, CRIU may never return.
    sizes: dict[str, int] = {}
    # Of the images that describe the guest, as opposed to those that hold its memory and files.
    checksum: int | None = None
    # The lowest port that any user may bind.
    first_open_port: int = 1024
    # The guest's CPUs, and those of the threads that have chosen their own, by their ids in the guest.
    cpus: list[int] = []
    chosen_cpus: dict[int, list[int]] = {}


def save(state: Path, description: Description, dev: int, shm: int) -> None:
    """Adds what CRIU leaves out. It would archive a tmpfs itself, but always, and through gzip."""
    for name, folder, provided in ((SHM_ARCHIVE, shm, ()), (DEV_ARCHIVE, dev, layout.PROVIDED)):
        if set(os.listdir(folder)).difference(provided):
            command = [*TAR, "--create", "--sparse", "--format=posix", "--anchored"]
            with (state / name).open("wb") as archive:
                command += [*(f"--exclude=./{entry}" for entry in provided), "."]
                _tar("save", command, folder, stdout=archive)
    description.sizes = {name: found.st_size for name, found in _files(state).items()}
    description.checksum = _checksum(state, description)
    (state / DESCRIPTION).write_text(description.model_dump_json())


def discard(state: Path) -> None:
    """All that a dump has written."""
    for file in state.iterdir():
        if file.name != BASE:
            file.unlink()


def load(state: Path) -> Description:
    try:
        description = Description.model_validate_json((state / DESCRIPTION).read_bytes())
    except (OSError, ValidationError):
        raise Corrupt(f"{state} holds no capture of a container that this version can restore") from None
    found = _files(state)
    for name, size in description.sizes.items():
        if name not in found or found[name].st_size != size:
            raise Corrupt(f"cannot restore the container: {state / name} is missing or has the wrong size")
        # CRIU reads the images as the guest's root. The folders above keep everybody else out.
        if not found[name].st_mode & stat.S_IROTH:
            (state / name).chmod(0o644)
    if not state.stat().st_mode & stat.S_IXOTH:
        state.chmod(0o711)
    if (state / BASE).exists():
        (state / BASE).chmod(0o755)
    return description


def is_undamaged(state: Path) -> bool:
    """False if that is not known. It is asked only once a restore has failed."""
    try:
        description = load(state)
        return description.checksum == _checksum(state, description)
    except (Corrupt, OSError):
        return False


def unpack(archive: Path, folder: int, cgroup: Cgroup) -> None:
    with archive.open("rb") as file:
        # In the cgroup, so that the pages count as the guest's.
        _tar("restore", cgroup.wrap([*TAR, "--extract", "--same-permissions"]), folder, stdin=file)


def open_below(root: int, names: list[bytes], flags: int) -> int:
    """Opens a path of the guest's, following no link: one could lead onto the host."""
    fd = os.dup(root)
    for index, name in enumerate(names, 1):
        try:
            if name == b"..":
                raise PermissionError(f"{names} leaves the guest")
            mode = flags if index == len(names) else os.O_PATH | os.O_DIRECTORY
            child = os.open(name, mode | os.O_NOFOLLOW, dir_fd=fd)
        finally:
            os.close(fd)
        fd = child
    return fd


def _files(state: Path) -> dict[str, os.stat_result]:
    found = {file.name: file.stat() for file in os.scandir(state)}
    if found.pop(BASE, None):
        found |= {f"{BASE}/{file.name}": file.stat() for file in os.scandir(state / BASE)}
    return found


def _checksum(state: Path, description: Description) -> int:
    checksum = 0
    for name in sorted(description.sizes):
        if name.endswith(".img") and not name.startswith(("pages-", "ghost-", BASE)):
            checksum = zlib.crc32((state / name).read_bytes(), checksum)
    return checksum


def _tar(
    verb: str,
    command: list[str],
    folder: int,
    stdin: IO[bytes] | int = subprocess.DEVNULL,
    stdout: IO[bytes] | int = subprocess.DEVNULL,
) -> None:
    try:
        run_blocking(command, stdin=stdin, stdout=stdout, cwd=f"/proc/{os.getpid()}/fd/{folder}")
    except AenvError as error:
        raise AenvError(f"cannot {verb} the files in /dev: {error}") from None
