"""A capture's folder: CRIU's images, a description, and an archive of /dev/shm if it holds anything."""

import contextlib
import os
import stat
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from aenv_core.errors import AenvError, Corrupt
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.processes import ENVIRONMENT
from aenv_nodelet.runtimes.container.wire import Message

DESCRIPTION = "container.json"
SHM_ARCHIVE = "shm.tar"
TAR = ("tar", "--numeric-owner", "--xattrs", "--xattrs-include=*")
# Two magic numbers open an image; each entry follows its length.
IMAGE_HEADER_BYTES = 8
ENTRY_LENGTH = struct.Struct("I")
REMAP_LINKED = 0


class Description(BaseModel):
    format_version: Literal[1] = 1
    boot_id: str
    # Of every other file. Given an image that is cut short, CRIU may never return.
    sizes: dict[str, int]


def save(state: Path, boot_id: str, shm: int) -> None:
    """Adds what CRIU leaves out. It would archive a tmpfs itself, but always, and through gzip."""
    if os.listdir(shm):
        with (state / SHM_ARCHIVE).open("wb") as archive:
            _tar("save", [*TAR, "--create", "--sparse", "--format=posix", "."], shm, stdout=archive.fileno())
    sizes = {file.name: file.stat().st_size for file in os.scandir(state)}
    (state / DESCRIPTION).write_text(Description(boot_id=boot_id, sizes=sizes).model_dump_json())


def discard(state: Path) -> None:
    for file in state.iterdir():
        file.unlink()


def load(state: Path) -> Description:
    try:
        description = Description.model_validate_json((state / DESCRIPTION).read_bytes())
    except (OSError, ValidationError):
        raise Corrupt(f"{state} holds no capture of a container that this version can restore") from None
    found = {file.name: file.stat() for file in os.scandir(state)}
    for name, size in description.sizes.items():
        if name not in found or found[name].st_size != size:
            raise Corrupt(f"cannot restore the container: {state / name} is missing or has the wrong size")
        # CRIU reads the images as the guest's root. The folders above keep everybody else out.
        if not found[name].st_mode & stat.S_IROTH:
            (state / name).chmod(0o644)
    if not state.stat().st_mode & stat.S_IXOTH:
        state.chmod(0o711)
    return description


def restore_shm(state: Path, shm: int, cgroup: Cgroup) -> None:
    with (state / SHM_ARCHIVE).open("rb") as archive:
        # In the cgroup, so that the pages count as the guest's.
        _tar("restore", cgroup.wrap([*TAR, "--extract", "--same-permissions"]), shm, stdin=archive.fileno())


def remove_spare_links(state: Path, root: int) -> None:
    """CRIU links each open file that has lost its name but has another, and a restore leaves those links."""
    remaps = _entries(state / "remap-fpath.img")
    if not (ids := {remap.number(2) for remap in remaps if remap.number(3) == REMAP_LINKED}):
        return
    for file in _entries(state / "files.img"):
        if file.number(2) in ids:
            *folders, name = file.message(3).string(6).strip(b"/").split(b"/")
            with contextlib.suppress(OSError):
                parent = open_below(root, folders, os.O_PATH | os.O_DIRECTORY)
                try:
                    os.unlink(name, dir_fd=parent)
                finally:
                    os.close(parent)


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


def _entries(image: Path) -> Iterator[Message]:
    data = image.read_bytes() if image.exists() else b""
    at = IMAGE_HEADER_BYTES
    while at + ENTRY_LENGTH.size <= len(data):
        (length,) = ENTRY_LENGTH.unpack_from(data, at)
        at += ENTRY_LENGTH.size + length
        yield Message(data[at - length : at])


def _tar(
    verb: str, command: list[str], folder: int, stdin: int | None = None, stdout: int | None = None
) -> None:
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL if stdin is None else stdin,
        stdout=subprocess.DEVNULL if stdout is None else stdout,
        stderr=subprocess.PIPE,
        cwd=f"/proc/{os.getpid()}/fd/{folder}",
        env=ENVIRONMENT,
        check=False,
    )
    if done.returncode:
        raise AenvError(f"cannot {verb} /dev/shm: {done.stderr[-500:].decode(errors='replace').strip()}")
