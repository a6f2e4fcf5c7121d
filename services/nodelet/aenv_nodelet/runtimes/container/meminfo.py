"""The guests' /proc/meminfo: a plain file, which is brought up to date whenever it is about to be read."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from aenv_nodelet.linux.cgroups import MemoryUse
from aenv_nodelet.linux.fanotify import ReadGate

# For this long after an update, reads cost the node nothing.
FRESH_SECONDS = 0.01
UNUSED = MemoryUse(0, 0, 0, 0, 0, 0, 0)


def render(total: int, use: MemoryUse = UNUSED) -> bytes:
    """Always as long for one total: a restore fails if an open file has changed its size."""
    sizes = {
        "MemTotal": total,
        "MemFree": total - use.charged,
        "MemAvailable": total - use.held,
        "Buffers": 0,
        "Cached": use.active_file + use.inactive_file + use.shared,
        "SwapCached": 0,
        "Active": use.active_file + use.active_anon,
        "Inactive": use.inactive_file + use.inactive_anon,
        "SwapTotal": 0,
        "SwapFree": 0,
        "Dirty": use.dirty,
        "Shmem": use.shared,
    }
    width = max(8, len(str(total >> 10)))
    lines = (
        f"{name + ':':<16}{min(max(size, 0), total) >> 10:>{width}} kB\n" for name, size in sizes.items()
    )
    return "".join(lines).encode()


class _File(NamedTuple):
    fd: int
    content: Callable[[], bytes]


class Meminfos:
    def __init__(self) -> None:
        self._gate = ReadGate()
        # By device: each guest's is on a file system of its own.
        self._files: dict[int, _File] = {}
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._gate.fd, self._serve)

    def add(self, fd: int, content: Callable[[], bytes]) -> None:
        self._gate.watch(fd)
        self._files[os.fstat(fd).st_dev] = _File(fd, content)

    def remove(self, fd: int) -> None:
        if fd >= 0:
            self._files.pop(os.fstat(fd).st_dev, None)

    def close(self) -> None:
        self._files.clear()
        self._loop.remove_reader(self._gate.fd)
        self._gate.close()

    def _serve(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for status in self._gate.waiting():
                if file := self._files.get(status.st_dev):
                    with contextlib.suppress(OSError):  # its guest is going
                        os.pwrite(file.fd, file.content(), 0)
                        self._gate.wave_through(file.fd, True)
                        self._loop.call_later(FRESH_SECONDS, self._expire, status.st_dev, file)

    def _expire(self, device: int, file: _File) -> None:
        if self._files.get(device) is file:
            self._gate.wave_through(file.fd, False)
