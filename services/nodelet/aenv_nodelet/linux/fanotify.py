"""fanotify(7), as far as it lets us act before a file is read."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterator

from aenv_nodelet.linux.libc import checked, libc

CLOEXEC, NONBLOCK, CLASS_CONTENT, UNLIMITED_QUEUE, UNLIMITED_MARKS = 0x1, 0x2, 0x4, 0x10, 0x20
ADD, REMOVE, IGNORED_MASK, IGNORED_SURVIVES_MODIFY = 0x1, 0x2, 0x20, 0x40
ACCESS_PERM = 0x20000
ALLOW = 1
# Length, version, a spare byte, the header's length, mask, descriptor and pid.
EVENT = struct.Struct("IBBHQii")
RESPONSE = struct.Struct("iI")
EVENTS_AT_ONCE = 64


class ReadGate:
    """Reads of a watched file wait until it has been through `waiting`. None waits for a dead owner."""

    def __init__(self) -> None:
        flags = CLOEXEC | NONBLOCK | CLASS_CONTENT | UNLIMITED_QUEUE | UNLIMITED_MARKS
        self.fd = checked(libc.fanotify_init(flags, os.O_RDONLY | os.O_CLOEXEC), "use fanotify")

    def watch(self, file: int) -> None:
        """The watch goes when the file does."""
        self._mark(ADD, file)

    def wave_through(self, file: int, on: bool) -> None:
        self._mark(IGNORED_MASK | (ADD | IGNORED_SURVIVES_MODIFY if on else REMOVE), file)

    def waiting(self) -> Iterator[os.stat_result]:
        """The files that are about to be read. Each read goes ahead when the next is asked for."""
        for *_, file, _ in EVENT.iter_unpack(os.read(self.fd, EVENTS_AT_ONCE * EVENT.size)):
            try:
                yield os.fstat(file)
            finally:
                # Its reader may have been killed.
                with contextlib.suppress(FileNotFoundError):
                    os.write(self.fd, RESPONSE.pack(file, ALLOW))
                os.close(file)

    def close(self) -> None:
        os.close(self.fd)

    def _mark(self, flags: int, file: int) -> None:
        checked(libc.fanotify_mark(self.fd, flags, ctypes.c_uint64(ACCESS_PERM), file, None), "watch a file")
