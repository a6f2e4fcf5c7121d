"""What the nodelet asks of the guest's kernel. A container shares the host's, which refuses the first two."""

import contextlib
import fcntl
import os
import re
import struct
import time

from aenv_envd.errors import attempt
from aenv_envd.system import small_files
from aenv_envd.system.libc import checked, libc

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207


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
