"""Making a sealed layer in one pass, from a sparse file or from other layers."""

import errno
import os
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path

import numpy as np

from overlaybd import lsmt
from overlaybd.checksums import PAGE, CheckedFile
from overlaybd.extent_map import ExtentMap
from overlaybd.index import EMPTY, ZERO, Column, Index
from overlaybd.source import new_file
from overlaybd.stack import Stack

# Copied at once. No packed extent is longer, so each is under the format's limit of 16383 sectors.
CHUNK = 1 << 20


def pack_sparse(source: Path, target: Path, layer_id: str) -> None:
    """The file's holes let lower layers show. Its pages of zeros hide them, and take no room.

    A guest's changed memory is hundreds of short runs, so all but their reading is done for many at once.
    """
    with source.open("rb", buffering=0) as file, new_file(target) as fd:
        size = os.fstat(file.fileno()).st_size
        size += -size % lsmt.SECTOR
        lsmt.check_size(size)
        layer = CheckedFile(fd, layer_id)
        buffer = np.empty((CHUNK // PAGE, PAGE // 8), np.uint64)
        parts, done = [(EMPTY.starts, EMPTY.ends, EMPTY.positions)], lsmt.HEADER_BYTES
        for runs in _batches(data_runs(file.fileno())):
            starts, ends = _read_pages(file, runs, buffer.data.cast("B"))
            pages = buffer[: len(starts)]
            used = np.bitwise_or.reduce(pages, axis=1) != 0
            positions = np.where(used, done + (np.cumsum(used) - 1) * PAGE, ZERO)
            if (kept := pages if used.all() else pages[used]).size:
                layer.write(done, kept.data.cast("B"))
                done += kept.nbytes
            # A page carries on the extent before it if it is the next in the file, and of the same kind.
            breaks = np.flatnonzero((np.diff(starts) != PAGE) | (ends - starts != PAGE)[:-1] | np.diff(used))
            firsts, lasts = np.append(0, breaks + 1), np.append(breaks, -1)
            parts.append((starts[firsts], ends[lasts], positions[firsts]))
        lsmt.write_seal(layer, Index(*map(np.concatenate, zip(*parts, strict=True))), size, layer_id)


def merge(stack: Stack, size: int, target: Path, layer_id: str, *, bottom: bool) -> None:
    """Copies only what shows. With `bottom` nothing will lie below, so zero ranges are left out."""
    if size < stack.size:
        raise ValueError(f"the layers are of a disk of {stack.size} bytes, which is more than {size}")
    with new_file(target) as fd:
        writer = _Writer(CheckedFile(fd, layer_id), size)
        for start, end, position, layer in zip(*stack.merged_index().views(), strict=True):
            if position >= 0:
                source = stack.layers[layer].source
                for offset in range(start, end, CHUNK):
                    writer.add(offset, source.pread(position + offset - start, min(CHUNK, end - offset)))
            elif not bottom:
                writer.add_zeros(start, end)
        writer.seal(layer_id)


def data_runs(fd: int) -> Iterator[tuple[int, int]]:
    """The start and end of each run of a file that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end


class _Writer:
    def __init__(self, file: CheckedFile, size: int) -> None:
        lsmt.check_size(size)
        self._file = file
        self._size = size
        self._extents = ExtentMap()
        self._end = lsmt.HEADER_BYTES

    def add(self, offset: int, data: bytes | memoryview) -> None:
        self._file.write(self._end, data)
        self._extents.put(offset, offset + len(data), self._end)
        self._end += len(data)

    def add_zeros(self, start: int, end: int) -> None:
        self._extents.put(start, end, ZERO)

    def seal(self, layer_id: str) -> None:
        lsmt.write_seal(self._file, self._extents.index(), self._size, layer_id)


def _batches(runs: Iterable[tuple[int, int]]) -> Iterator[list[tuple[int, int]]]:
    """Groups the runs, cut where need be, so that a group fits a chunk with each run in pages of its own."""
    batch: list[tuple[int, int]] = []
    room = CHUNK
    for start, end in runs:
        while start < end:
            length = min(end - start, room)
            batch.append((start, start + length))
            start += length
            if not (room := (room - length) // PAGE * PAGE):
                yield batch
                batch, room = [], CHUNK
    if batch:
        yield batch


def _read_pages(file: FileIO, runs: list[tuple[int, int]], buffer: memoryview) -> tuple[Column, Column]:
    """Fills the buffer from its start, and returns where in the file each of its pages starts and ends."""
    done = 0
    for start, end in runs:
        length, padding = end - start, (start - end) % PAGE
        if os.preadv(file.fileno(), (buffer[done : done + length],), start) < length:
            raise OSError(errno.EIO, "it shrank while it was being packed", file.name)
        if padding:
            buffer[done + length : done + length + padding] = bytes(padding)
        done += length + padding
    firsts, lasts = np.array(runs, np.int64).T
    counts = -((firsts - lasts) // PAGE)
    starts = np.repeat(firsts - (np.cumsum(counts) - counts) * PAGE, counts) + np.arange(0, done, PAGE)
    return starts, np.minimum(starts + PAGE, np.repeat(lasts + -lasts % lsmt.SECTOR, counts))
