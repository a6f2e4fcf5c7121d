"""Which parts of a disk its mounted ext4 holds free, by FS_IOC_GETFSMAP as <linux/fsmap.h> has it.

The answer comes from the allocator's own bitmaps, as FITRIM's does. So a block is not free while it is set
aside for a file, nor before the journal has committed its release. Asking changes nothing on the disk.
"""

import contextlib
import fcntl
import os
import re
import struct
from collections.abc import Iterable, Iterator

from aenv_envd.system import small_files

# A start and an end on the disk, in bytes.
Extent = tuple[int, int]

# Of one answer. Beyond that, the longest count.
MAX_EXTENTS = 32768
_GETFSMAP = 0xC0C0583B
# flags in, flags out, room for records, records; two keys follow, which are records too
_HEAD = struct.Struct("IIII48x")
# device, flags, start, owner, offset in a file, length
_RECORD = struct.Struct("IIQQQQ24x")
_RECORDS_AT = _HEAD.size + 2 * _RECORD.size
_RECORDS_AT_ONCE = 512
_SPECIAL_OWNER, _LAST = 0x10, 0x20
_OWNER_FREE = 1
_ANY32, _ANY64 = 2**32 - 1, 2**64 - 1


def free_extents(fd: int, device: int, spans: Iterable[Extent]) -> list[Extent]:
    """Those in `spans`, ascending. There are none unless `fd` is of the file system on that very device."""
    if os.fstat(fd).st_dev != device:
        return []
    found = [extent for span in spans for extent in _query(fd, device, *span)]
    return sorted(sorted(found, key=lambda extent: extent[0] - extent[1])[:MAX_EXTENTS])


def of_disk(name: str, spans: Iterable[Extent]) -> list[Extent]:
    """For a microVM's disk such as `vda`, wherever it is mounted now."""
    number = small_files.read(f"/sys/block/{name}/dev").strip()
    for line in small_files.read("/proc/self/mountinfo").splitlines():
        _, _, mounted, _, point, *_ = line.split(" ")
        if mounted == number and " - ext4 " in line:
            point = re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), point)
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                stack.callback(os.close, fd := os.open(point, os.O_RDONLY | os.O_DIRECTORY))
                if os.fstat(fd).st_dev == (device := os.makedev(*map(int, number.split(":")))):
                    # On a folder this commits the journal, and leaves files' unwritten pages alone.
                    os.fsync(fd)
                    return free_extents(fd, device, spans)
    return []


def _query(fd: int, device: int, start: int, end: int) -> Iterator[Extent]:
    while start < end:
        low = _RECORD.pack(device, 0, start, 0, 0, 0)
        high = _RECORD.pack(device, _ANY32, end - 1, _ANY64, _ANY64, 0)
        head = _HEAD.pack(0, 0, _RECORDS_AT_ONCE, 0) + low + high
        buffer = bytearray(head) + bytes(_RECORDS_AT_ONCE * _RECORD.size)
        fcntl.ioctl(fd, _GETFSMAP, buffer)
        count, began = _HEAD.unpack_from(buffer)[3], start
        for on, flags, first, owner, _, length in _RECORD.iter_unpack(
            buffer[_RECORDS_AT : _RECORDS_AT + count * _RECORD.size]
        ):
            if on == device and flags & _SPECIAL_OWNER and owner == _OWNER_FREE:
                yield first, first + length
            start = end if flags & _LAST else max(start, first + length)
        if start == began:
            return
