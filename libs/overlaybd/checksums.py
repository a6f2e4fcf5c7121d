"""A CRC32C for each page of an LSMT file's data, which the format itself does not check.

A page's checksum is taken from the bytes on their way to the file, and never from the file. So it covers all
their time on the disk, and a seal has only to append the table.
"""

import os
import struct

import numpy as np
from crc32c import crc32c

from overlaybd.errors import CorruptLayer
from overlaybd.source import Source, punch_hole, read_exactly

PAGE = 4096
# The first page is the header, which has no checksum.
DATA_START = PAGE
CHECKSUM_BYTES = 4
CHUNK = 1 << 20


def checksums(pages: bytes | memoryview) -> bytes:
    if len(pages) == PAGE:
        return crc32c(pages).to_bytes(CHECKSUM_BYTES, "little")
    rows = np.frombuffer(pages, np.uint8).reshape(-1, PAGE)
    return struct.pack(f"<{len(rows)}I", *map(crc32c, rows))  # type: ignore[arg-type]


OF_ZEROS = checksums(bytes(PAGE))


def table_offset(position: int) -> int:
    """Where in the table the checksum of the page at `position` is."""
    return (position - DATA_START) // PAGE * CHECKSUM_BYTES


class CheckedFile:
    """The data of a layer that is being written. It grows by whole pages, and with no gaps."""

    def __init__(self, fd: int, name: str) -> None:
        self.fd = fd
        self.table = bytearray()
        self._name = name

    @property
    def end(self) -> int:
        return DATA_START + len(self.table) // CHECKSUM_BYTES * PAGE

    def pread(self, position: int, length: int) -> bytes:
        skip = position % PAGE
        start, stop = position - skip, position + length + -(position + length) % PAGE
        data = read_exactly(self.fd, start, stop - start, self._name)
        if checksums(data) != self.table[table_offset(start) : table_offset(stop)]:
            raise _mismatch(self._name, start, stop)
        return data[skip : skip + length]

    def write(self, position: int, data: bytes | memoryview) -> None:
        """After an error each page is old or new, and has the checksum to match."""
        end = position + len(data)
        before, after = position % PAGE, -end % PAGE
        if before or after:
            # The rest of a page is checked first, or its damage would get a good checksum.
            head = self.pread(position - before, before) if before else b""
            tail = self.pread(end, after) if after and end < self.end else bytes(after)
            position, data = position - before, b"".join((head, data, tail))
        table, at, done = checksums(data), table_offset(position), 0
        try:
            while done < len(data):
                done += os.pwrite(self.fd, data[done:], position + done)
        finally:
            written = done // PAGE * CHECKSUM_BYTES
            self.table[at : at + written] = table[:written]

    def release(self, position: int, length: int) -> None:
        """Gives back the room of the range's whole pages, where the file system can."""
        start, stop = position + -position % PAGE, (position + length) // PAGE * PAGE
        if start >= stop:
            return
        if punch_hole(self.fd, start, stop - start):
            self.table[table_offset(start) : table_offset(stop)] = OF_ZEROS * ((stop - start) // PAGE)
        else:
            self.adopt(start, stop)

    def adopt(self, start: int, stop: int) -> None:
        """Takes these pages as the file has them."""
        for first in range(start, stop, CHUNK):
            end = min(first + CHUNK, stop)
            data = read_exactly(self.fd, first, end - first, self._name)
            self.table[table_offset(first) : table_offset(end)] = checksums(data)


class CheckedSource:
    """A sealed LSMT file whose table lies at `data_end`. A damaged table reads as damaged data."""

    def __init__(self, source: Source, data_end: int, name: str) -> None:
        self._source = source
        self._data_end = data_end
        self._name = name
        self.size = source.size

    def pread(self, offset: int, length: int) -> bytes:
        end = offset + length
        first, stop = max(offset - offset % PAGE, DATA_START), min(end + -end % PAGE, self._data_end)
        if first >= stop:
            return self._source.pread(offset, length)
        start = min(offset, first)
        data = self._source.pread(start, max(end, stop) - start)
        found = checksums(data if len(data) == stop - first else data[first - start : stop - start])
        if found != self._source.pread(self._data_end + table_offset(first), len(found)):
            raise _mismatch(self._name, first, stop)
        return data[offset - start : end - start]


def _mismatch(name: str, start: int, stop: int) -> CorruptLayer:
    return CorruptLayer(f"bytes {start} to {stop} of the layer {name} do not match their checksums")
