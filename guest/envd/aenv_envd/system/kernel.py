"""What the nodelet asks of the guest's kernel. A container shares the host's, which refuses the first two."""

import contextlib
import ctypes
import fcntl
import os
import re
import struct
import time

from aenv_envd.errors import INVALID, Refusal, attempt
from aenv_envd.guest import SOURCES_MOUNT
from aenv_envd.system import small_files
from aenv_envd.system.libc import checked, libc

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_MS_RDONLY = 0x1
_MS_NOATIME = 0x400
_MS_BIND = 0x1000


def mount(device: str, mount_path: str, sub_path: str, writable: bool) -> None:
    """Mounting a microVM's attached drives. A container's are mounted by its runtime."""
    with attempt(f"mount the drive for {mount_path}"):
        os.makedirs(point := os.path.realpath(mount_path), exist_ok=True)
        within = "/dev" if mount_path.startswith(SOURCES_MOUNT) else "/"
        if os.stat(point).st_dev != os.stat(within).st_dev or point == "/":
            raise Refusal(INVALID, f"a drive cannot be mounted on {point}")
        _mount(device, point, b"ext4", _MS_NOATIME | (0 if writable else _MS_RDONLY), b"noinit_itable")
        if sub_path:
            folder = f"{point}/{sub_path}"
            if not os.path.isdir(folder) or os.path.realpath(folder) != folder:
                raise Refusal(INVALID, f"the drive for {mount_path} has no folder {sub_path}")
            _mount(folder, point, None, _MS_BIND, None)


def _mount(source: str, point: str, kind: bytes | None, flags: int, options: bytes | None) -> None:
    checked(libc.mount(os.fsencode(source), os.fsencode(point), kind, ctypes.c_ulong(flags), options))


def set_clock(nanoseconds: int) -> None:
    if nanoseconds:
        with attempt("set the clock"), contextlib.suppress(PermissionError):
            time.clock_settime_ns(time.CLOCK_REALTIME, nanoseconds)


class Randomness:
    """Holds the device open, so that nothing a command does to /dev can keep clones from being reseeded."""

    def __init__(self) -> None:
        self._fd = os.open("/dev/urandom", os.O_RDONLY)

    def reseed(self, entropy: bytes) -> None:
        if entropy:
            with attempt("reseed the kernel"), contextlib.suppress(PermissionError):
                # As a bytearray, since fcntl copies bytes into a buffer of 1 KiB.
                pool = bytearray(struct.pack("ii", 8 * len(entropy), len(entropy)) + entropy)
                fcntl.ioctl(self._fd, _RNDADDENTROPY, pool)
                # Without this, the generator takes from the pool only once a minute.
                fcntl.ioctl(self._fd, _RNDRESEEDCRNG)


def flush_file_systems() -> None:
    """Flushes each writable disk. In a container, sync(2) would wait for every disk of the host."""
    mount_points = {"/"}
    for line in small_files.read("/proc/self/mounts").splitlines():
        source, mount_point, _, options, *_ = line.split(" ")
        if source.startswith("/dev/") and options.startswith("rw"):
            mount_points.add(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), mount_point))
    for mount_point in mount_points:
        try:
            fd = os.open(mount_point, os.O_RDONLY | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        try:
            checked(libc.syncfs(fd))
        finally:
            os.close(fd)
