"""The top layer: an LSMT data file that is still being written.

New sectors are appended, sectors that it has are overwritten where they lie, and the room of discarded ones
is used again. So the file never outgrows the disk, and sealing only has to append its checksums and index.
"""

import contextlib
import os
import uuid
from pathlib import Path

from overlaybd import lsmt
from overlaybd.checksums import PAGE, CheckedFile, CheckedSource
from overlaybd.extent_map import ExtentMap
from overlaybd.index import ZERO
from overlaybd.source import FileSource, new_file, write_fully
from overlaybd.stack import Layer


class WritableLayer:
    """Takes whole sectors. The file is made by the first write, so an idle layer costs nothing."""

    def __init__(self, path: Path, size: int) -> None:
        lsmt.check_size(size)
        self.path = path
        self.size = size
        self.extents = ExtentMap()
        self._uuid = str(uuid.uuid4())
        self._data: CheckedFile | None = None
        self._end = lsmt.HEADER_BYTES
        # The position and length of each run before `_end` that no extent uses.
        self._free: list[tuple[int, int]] = []

    @classmethod
    def reopen(cls, path: Path, index_file: Path) -> "WritableLayer":
        """Continues from the two files of a writable layer, be they ours or upstream's.

        They hold no checksums, so the data is taken as it is found.
        """
        data = FileSource(path)
        header, entries = lsmt.read_log(data, FileSource(index_file))
        layer = cls(path, header.size)
        for start, end, position, _ in zip(*entries.views(), strict=True):
            layer.extents.put(start, end, position)
        starts, ends, positions, _ = layer.extents.index().views()
        for position, start, end in sorted(zip(positions, starts, ends, strict=True)):
            if position > layer._end:
                layer._free.append((layer._end, position - layer._end))
            layer._end = max(layer._end, position + end - start)
        layer._uuid = header.uuid
        layer._data = CheckedFile(os.open(path, os.O_RDWR), path.name)
        end = layer._end + -layer._end % PAGE
        os.ftruncate(layer._data.fd, max(end, data.size))
        layer._data.adopt(lsmt.HEADER_BYTES, end)
        return layer

    def save_index(self, index_file: Path) -> None:
        """Writes what `reopen` needs. It holds until the next change, as the index lives in memory."""
        self._file()
        header = lsmt.Header(lsmt.IS_HEADER, self.size, self._uuid, lsmt.HEADER_BYTES)
        with new_file(index_file) as fd:
            write_fully(fd, 0, header.encode() + lsmt.encode_entries(self.extents.index()))

    def pread(self, position: int, length: int) -> bytes:
        return self._file().pread(position, length)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        """After an error each sector of the range is old or new, and all others are as they were."""
        file = self._file()
        for start, end, position in self.extents.find(offset, offset + len(data)):
            if position is not None and position >= 0:
                file.write(position, data[start - offset : end - offset])
                continue
            while start < end:
                position, room = self._free[-1] if self._free else (self._end, end - start)
                length = min(room, end - start)
                file.write(position, data[start - offset : start - offset + length])
                if not self._free:
                    self._end += length
                elif length < room:
                    self._free[-1] = (position + length, room - length)
                else:
                    self._free.pop()
                self.extents.put(start, start + length, position)
                start += length

    def forget(self, start: int, end: int) -> None:
        """Lets the lower layers show through again."""
        for first, stop, position in reversed(self.extents.find(start, end)):
            if position is None:
                continue
            self.extents.remove(first, stop)
            if position >= 0:
                self._file().release(position, stop - first)
                self._free.append((position, stop - first))

    def hide(self, start: int, end: int) -> None:
        """Makes the range read as zeros, whatever is below."""
        self.forget(start, end)
        self.extents.put(start, end, ZERO)

    def seal(self, target: Path, layer_id: str) -> Layer:
        """Moves the file to `target`, a new name on its file system. After an error nothing has changed."""
        file = self._file()
        index = self.extents.index()
        try:
            # A write that failed may have left bytes beyond where the trailer ends.
            os.ftruncate(file.fd, lsmt.write_seal(file, index, self.size, layer_id))
            source = CheckedSource(FileSource(self.path, name=target.name), file.end, layer_id)
            os.link(self.path, target)
        except BaseException:
            with contextlib.suppress(OSError):
                os.ftruncate(file.fd, file.end)
                self._write_header(file.fd)
            raise
        self.delete()
        return Layer(layer_id, self.size, index, source)

    def delete(self) -> None:
        """Slow for a large file, unless it has been sealed."""
        self.close()
        with contextlib.suppress(OSError):
            self.path.unlink()

    def close(self) -> None:
        if self._data:
            os.close(self._data.fd)
            self._data = None

    def _file(self) -> CheckedFile:
        if not self._data:
            fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            self._data = CheckedFile(fd, self.path.name)
            try:
                self._write_header(fd)
            except OSError:
                self.delete()
                raise
        return self._data

    def _write_header(self, fd: int) -> None:
        write_fully(fd, 0, lsmt.Header(lsmt.IS_HEADER | lsmt.IS_DATA, self.size, self._uuid).encode())
