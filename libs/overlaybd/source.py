"""Where a layer's bytes come from, and writing them to local files."""

import contextlib
import ctypes
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol

from overlaybd.errors import CorruptLayer

FALLOC_FL_KEEP_SIZE = 0x1
FALLOC_FL_PUNCH_HOLE = 0x2

_libc = ctypes.CDLL(None)


def write_fully(fd: int, offset: int, data: bytes | memoryview) -> None:
    done = os.pwrite(fd, data, offset)
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)


def punch_hole(fd: int, offset: int, length: int) -> bool:
    """Gives the room back, and the range reads as zeros. If it says False, the content is undefined."""
    mode = FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
    return not _libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length))


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[int]:
    """A descriptor of an empty file at `path`, which is removed if the block fails."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        yield fd
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    finally:
        os.close(fd)


class Source(Protocol):
    @property
    def size(self) -> int: ...

    def pread(self, offset: int, length: int) -> bytes:
        """Exactly `length` bytes, or an exception."""


class FileSource:
    """A local file. It is closed with the last reference, as stacks share their layers freely."""

    def __init__(self, path: Path, name: str = "") -> None:
        """`name` is what errors call a file that is about to be renamed."""
        self._name = name or path.name
        self._fd = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._fd)
        self.size = os.fstat(self._fd).st_size

    def pread(self, offset: int, length: int) -> bytes:
        return read_exactly(self._fd, offset, length, self._name)


class Window:
    """A part of another source."""

    def __init__(self, source: Source, start: int, size: int) -> None:
        if start + size > source.size:
            raise CorruptLayer(f"it is cut short: {source.size} bytes of {start + size}")
        self._source = source
        self._start = start
        self.size = size

    def pread(self, offset: int, length: int) -> bytes:
        if offset + length > self.size:
            raise CorruptLayer(f"it ends before byte {offset + length}")
        return self._source.pread(self._start + offset, length)


def read_exactly(fd: int, offset: int, length: int, name: str) -> bytes:
    data = os.pread(fd, length, offset)
    while len(data) < length:
        if not (more := os.pread(fd, length - len(data), offset + len(data))):
            raise CorruptLayer(f"the file {name} ends before byte {offset + length}")
        data += more
    return data
