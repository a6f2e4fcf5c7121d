"""Making a sealed layer in one pass, from a sparse file or from other layers."""

import errno
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from overlaybd import lsmt
from overlaybd.extent_map import ExtentMap
from overlaybd.files import new_file, write_fully
from overlaybd.index import ZERO
from overlaybd.stack import Stack

PAGE = 4096
CHUNK = 1 << 20


def pack_sparse(source: Path, target: Path, layer_id: str) -> None:
    """The file's holes let lower layers show. Its pages of zeros hide them, and take no room."""
    with source.open("rb", buffering=0) as file, new_file(target) as fd:
        size = os.fstat(file.fileno()).st_size
        writer = _Writer(fd, size + -size % lsmt.SECTOR)
        for start, end in data_runs(file.fileno()):
            for offset in range(start, end, CHUNK):
                length = min(CHUNK, end - offset)
                if len(data := os.pread(file.fileno(), length, offset)) < length:
                    raise OSError(errno.EIO, "it shrank while it was being packed", str(source))
                _add_pages(writer, offset, data + bytes(-length % lsmt.SECTOR))
        writer.seal(layer_id)


def merge(stack: Stack, size: int, target: Path, layer_id: str, *, bottom: bool) -> None:
    """Copies only what shows. With `bottom` nothing will lie below, so zero ranges are left out."""
    if size < stack.size:
        raise ValueError(f"the layers are of a disk of {stack.size} bytes, which is more than {size}")
    with new_file(target) as fd:
        writer = _Writer(fd, size)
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
    def __init__(self, fd: int, size: int) -> None:
        lsmt.check_size(size)
        self._fd = fd
        self._size = size
        self._extents = ExtentMap()
        self._end = lsmt.HEADER_BYTES

    def add(self, offset: int, data: bytes | memoryview) -> None:
        write_fully(self._fd, self._end, data)
        self._extents.put(offset, offset + len(data), self._end)
        self._end += len(data)

    def add_zeros(self, start: int, end: int) -> None:
        self._extents.put(start, end, ZERO)

    def seal(self, layer_id: str) -> None:
        lsmt.write_seal(self._fd, self._end, self._extents.index(), self._size, layer_id)


def _add_pages(writer: _Writer, offset: int, data: bytes) -> None:
    words = np.frombuffer(data + bytes(-len(data) % PAGE), np.uint64).reshape(-1, PAGE // 8)
    used = np.bitwise_or.reduce(words, axis=1) != 0
    changes = np.flatnonzero(used[1:] != used[:-1]) + 1
    for start, end in pairwise([0, *(changes * PAGE).tolist(), len(data)]):
        if used[start // PAGE]:
            writer.add(offset + start, memoryview(data)[start:end])
        else:
            writer.add_zeros(offset + start, offset + end)
