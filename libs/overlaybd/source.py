"""Where a layer's bytes come from."""

import os
import weakref
from pathlib import Path
from typing import Protocol

from overlaybd.errors import CorruptLayer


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
