"""The cached blocks of one blob: a sparse file, `table | the blob's bytes`, with an entry for each block.

The loader fills and empties these files while other processes read them, and nothing is locked or synced.
That is safe because a reader takes a block only if it matches the checksum in its entry. So a block that is
half written, evicted under the reader, torn by a crash or damaged later is just a miss.
"""

import os
import struct
import time
import weakref
from pathlib import Path

import crc32c
import numpy as np
from numpy.typing import NDArray

from overlaybd.source import punch_hole, write_fully

# Under the folder of layers. The number is the version of the files in it.
FOLDER = "blocks-1"
BLOCK = 64 << 10
# Whether the block is there, its checksum, and when it was last read. Readers write only the last.
ENTRY = struct.Struct("<IId")
ENTRY_TYPE = np.dtype([("present", "<u4"), ("checksum", "<u4"), ("used", "<f8")])
USED = struct.Struct("<d")
USED_AT = 8
FRESH_SECONDS = 0.25


class BlockFile:
    """Its name ends in a hyphen and the blob's size."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self.size = int(path.name.rpartition("-")[2])
        self._count = -(-self.size // BLOCK)
        self._data_at = -(-self._count * ENTRY.size // BLOCK) * BLOCK
        self._fd = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
        weakref.finalize(self, os.close, self._fd)

    def read(self, offset: int, length: int) -> bytes | None:
        """None unless every block of the range is there and whole."""
        first, skip = divmod(offset, BLOCK)
        count = -(-(skip + length) // BLOCK)
        entries = list(ENTRY.iter_unpack(self._entries(first, count)))
        if not all(present for present, _, _ in entries):
            return None
        data = os.pread(self._fd, count * BLOCK, self._data_at + first * BLOCK)
        view, now = memoryview(data), time.time()
        for i, (_, checksum, used) in enumerate(entries):
            if crc32c.crc32c(view[i * BLOCK : (i + 1) * BLOCK], first + i + 1) != checksum:
                return None
            if abs(now - used) > FRESH_SECONDS:
                self._touch(first + i, now)
        return data[skip : skip + length] if len(data) >= skip + length else None

    def write(self, offset: int, data: bytes) -> None:
        """`data` starts at a block's edge, and ends at one or with the blob."""
        first, view, now = offset // BLOCK, memoryview(data), time.time()
        entries = b"".join(
            ENTRY.pack(1, crc32c.crc32c(view[at : at + BLOCK], first + at // BLOCK + 1), now)
            for at in range(0, len(data), BLOCK)
        )
        try:
            write_fully(self._fd, self._data_at + offset, data)
            write_fully(self._fd, first * ENTRY.size, entries)
        except OSError:
            punch_hole(self._fd, self._data_at + offset, len(data))
            raise

    def drop(self, first: int, count: int) -> None:
        """The data goes first, as on a full disk even an overwrite may need room."""
        punch_hole(self._fd, self._data_at + first * BLOCK, count * BLOCK)
        write_fully(self._fd, first * ENTRY.size, bytes(count * ENTRY.size))

    def table(self, first: int = 0, count: int | None = None) -> NDArray[np.void]:
        return np.frombuffer(self._entries(first, self._count if count is None else count), ENTRY_TYPE)

    def _entries(self, first: int, count: int) -> bytes:
        return os.pread(self._fd, count * ENTRY.size, first * ENTRY.size).ljust(count * ENTRY.size, b"\0")

    def _touch(self, block: int, now: float) -> None:
        try:
            os.pwrite(self._fd, USED.pack(now), block * ENTRY.size + USED_AT)
        except OSError:
            return  # it only looks colder than it is
