"""The kernel's inotify interface."""

import os
import struct
from collections.abc import Iterator

from aenv_envd.system.libc import checked, libc

MODIFY = 0x2
ATTRIB = 0x4
MOVED_FROM = 0x40
MOVED_TO = 0x80
CREATE = 0x100
DELETE = 0x200
DELETE_SELF = 0x400
MOVE_SELF = 0x800
QUEUE_OVERFLOW = 0x4000
IGNORED = 0x8000
IS_FOLDER = 0x40000000

_ONLY_FOLDER = 0x1000000
_SKIP_UNLINKED = 0x4000000
_CHANGES = MODIFY | ATTRIB | MOVED_FROM | MOVED_TO | CREATE | DELETE | DELETE_SELF | MOVE_SELF
_EVENT = struct.Struct("iIII")


class Inotify:
    def __init__(self) -> None:
        self.fd = checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    def add(self, folder: str) -> int:
        """Returns the watch's number, which is the same for every path to one folder."""
        return checked(
            libc.inotify_add_watch(self.fd, os.fsencode(folder), _CHANGES | _ONLY_FOLDER | _SKIP_UNLINKED)
        )

    def remove(self, watch: int) -> None:
        """Harmless if the watch has gone with its folder."""
        libc.inotify_rm_watch(self.fd, watch)

    def read(self) -> Iterator[tuple[int, int, str]]:
        """A batch of events, as watch, mask and name."""
        try:
            data = os.read(self.fd, 64 << 10)
        except BlockingIOError:
            return
        offset = 0
        while offset < len(data):
            watch, mask, _, length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + length
            yield watch, mask, os.fsdecode(data[offset - length : offset].rstrip(b"\0"))
