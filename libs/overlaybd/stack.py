"""Sealed layers, and stacks of them. For each byte the highest layer that maps it wins.

Asking each layer in turn makes a read as slow as the stack is high. One merged index makes every seal copy
the whole image's extents, and gives each sandbox a copy of its own. So a stack is a short chain of merged
indexes, each several times smaller than the one below. A new layer joins only those of its own size, and the
large ones at the bottom stay shared by every stack that grew from them.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from overlaybd import lsmt, tar, zfile
from overlaybd.checksums import CheckedSource
from overlaybd.errors import CorruptLayer
from overlaybd.index import EMPTY, Index
from overlaybd.source import FileSource, Source

GROWTH = 4


@dataclass(frozen=True, eq=False)
class Layer:
    uuid: str
    # Of the disk that it was cut from.
    size: int
    index: Index
    # The LSMT bytes, inside any wrappers. Each read is held to the checksums that the layer has.
    source: Source

    @classmethod
    def read(cls, source: Source) -> "Layer":
        """Reads the index, and none of the data. Each wrapper of `tar(ZFile(LSMT))` is optional."""
        if tar.is_tar(source):
            source = tar.unwrap(source)
        if zfile.is_zfile(source):
            source = zfile.ZFile(source)
        trailer, index = lsmt.read_sealed(source)
        # A ZFile has checked its blocks already, and reading the table through it would double the work.
        if trailer.table_at and not (isinstance(source, zfile.ZFile) and source.checked):
            source = CheckedSource(source, trailer.table_at, trailer.uuid)
        return cls(trailer.uuid, trailer.size, index, source)

    @classmethod
    def open(cls, path: Path) -> "Layer":
        try:
            return cls.read(FileSource(path))
        except CorruptLayer as error:
            raise CorruptLayer(f"the layer {path.name} is damaged: {error}") from None


class Stack:
    """It never changes. `below` is a stack of its lowest layers, and `index` covers the rest."""

    def __init__(
        self, layers: tuple[Layer, ...] = (), index: Index = EMPTY, below: "Stack | None" = None
    ) -> None:
        self.layers = layers
        self.below = below
        self._index = index
        self._views = index.views()

    @classmethod
    def of(cls, layers: Iterable[Layer]) -> "Stack":
        """The lowest layer comes first."""
        stack = cls()
        for layer in layers:
            stack = stack.push(layer)
        return stack

    @property
    def size(self) -> int:
        return next((layer.size for layer in reversed(self.layers) if layer.size), 0)

    def push(self, layer: Layer) -> "Stack":
        index = layer.index.numbered(len(self.layers))
        below = self if self.layers else None
        while below and len(below._index) <= GROWTH * len(index):
            index, below = index.over(below._index), below.below
        return Stack((*self.layers, layer), index, below)

    def merged_index(self) -> Index:
        return self._index.over(self.below.merged_index()) if self.below else self._index

    def usage(self) -> list[tuple[int, int]]:
        """For each layer, the bytes of data that it holds, and how many of those no higher layer hides."""
        index = self.merged_index()
        shown = np.bincount(index.layers, index.data_lengths(), len(self.layers))
        return [
            (int(layer.index.data_lengths().sum()), int(count))
            for layer, count in zip(self.layers, shown, strict=True)
        ]

    def locate(self, start: int, end: int) -> Iterator[tuple[int, int, Source, int]]:
        """The start, end, source and position of each stored part of the range. The rest is zeros."""
        starts, ends, positions, layers = self._views
        for i in range(bisect_right(ends, start), len(ends)):
            if (first := starts[i]) >= end:
                break
            if first > start:
                if self.below:
                    yield from self.below.locate(start, first)
                start = first
            stop = min(end, ends[i])
            if (position := positions[i]) >= 0:
                yield start, stop, self.layers[layers[i]].source, position + start - first
            if stop == end:
                return
            start = stop
        if self.below:
            yield from self.below.locate(start, end)

    def read(self, offset: int, length: int) -> bytes:
        parts = []
        done = offset
        for start, end, source, position in self.locate(offset, offset + length):
            if start > done:
                parts.append(bytes(start - done))
            parts.append(source.pread(position, end - start))
            done = end
        if done < offset + length:
            parts.append(bytes(offset + length - done))
        return b"".join(parts)
