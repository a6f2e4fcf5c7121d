"""mount(2) and its relatives."""

import ctypes
import errno
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

from aenv_nodelet.linux.libc import checked, libc, syscall

MS_RDONLY = 0x1
MS_NOSUID = 0x2
MS_NODEV = 0x4
MS_NOEXEC = 0x8
MS_REMOUNT = 0x20
MS_BIND = 0x1000
MS_REC = 0x4000
MS_PRIVATE = 0x40000
MNT_FORCE = 0x1
MNT_DETACH = 0x2
UMOUNT_NOFOLLOW = 0x8

SYS_PIVOT_ROOT = {"x86_64": 155, "aarch64": 41}


def mount(source: Path | str, target: Path | str, kind: str = "", flags: int = 0, options: str = "") -> None:
    result = libc.mount(
        os.fsencode(source),
        os.fsencode(target),
        kind.encode(),
        ctypes.c_ulong(flags),
        options.encode() or None,
    )
    checked(result, f"mount {source} on {target}")


def bind(source: Path | str, target: Path | str, flags: int = 0) -> None:
    """`flags`, such as MS_RDONLY, apply to the new mount alone."""
    mount(source, target, flags=MS_BIND)
    if flags:
        mount(source, target, flags=MS_BIND | MS_REMOUNT | flags)


def unmount(target: Path | str, *, force: bool = False) -> bool:
    """Detaches the top mount at `target` with all below it, and says whether there was one.

    `force` first aborts a FUSE mount's connection, which fails every request that waits for its server.
    """
    result = libc.umount2(os.fsencode(target), MNT_DETACH | UMOUNT_NOFOLLOW | MNT_FORCE * force)
    if result < 0 and ctypes.get_errno() in (errno.EINVAL, errno.ENOENT):
        return False
    checked(result, f"unmount {target}")
    return True


def mount_points() -> list[Path]:
    """Those of this mount namespace, in the order that they were made."""
    return [point for _, point in mounted_devices("self")]


def mounted_devices(pid: int | str) -> Iterator[tuple[int, Path]]:
    """The device number and the point of each mount that a process sees."""
    for _, _, device, _, point, *_ in _table(pid):
        yield os.makedev(*map(int, device.split(b":"))), _path(point)


def mounted_folders() -> dict[Path, Path]:
    """For each mount point, the folder of its file system that shows there."""
    return {_path(point): _path(folder) for _, _, _, folder, point, *_ in _table("self")}


def _table(pid: int | str) -> list[list[bytes]]:
    return [line.split(b" ") for line in Path(f"/proc/{pid}/mountinfo").read_bytes().split(b"\n")[:-1]]


def _path(escaped: bytes) -> Path:
    return Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), escaped)))


def syncfs(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        checked(libc.syncfs(fd), f"flush {path}")
    finally:
        os.close(fd)


def pivot_root() -> None:
    """Makes the current folder, which must be a mount, the root, and lets go of the old one."""
    checked(syscall(SYS_PIVOT_ROOT[platform.machine()], b".", b"."), "change the root")
    unmount(".")
    os.chdir("/")
