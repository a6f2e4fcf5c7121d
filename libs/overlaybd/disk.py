"""A writable layer on a stack, as an array of bytes."""

from collections.abc import Callable
from pathlib import Path

from overlaybd.checksums import PAGE
from overlaybd.extent_map import REGION
from overlaybd.stack import Layer, Stack
from overlaybd.writable import WritableLayer


class Disk:
    """For one thread. `stack` may be swapped at any time for another that reads the same.

    The top is given whole pages. A lone sector would put all later data astride the pages of its file, which
    are what has a checksum and what can be given back to the host.
    """

    def __init__(self, stack: Stack, top: WritableLayer) -> None:
        if top.size < stack.size:
            raise ValueError(f"the layers are of a disk of {stack.size} bytes, which is more than {top.size}")
        self.stack = stack
        self.top = top
        self.size = top.size

    def read(self, offset: int, length: int) -> bytes:
        self._check(offset, length)
        parts = []
        for start, end, position in self.top.extents.find(offset, offset + length):
            if position is None:
                parts.append(self.stack.read(start, end - start))
            else:
                parts.append(bytes(end - start) if position < 0 else self.top.pread(position, end - start))
        return b"".join(parts)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self._check(offset, len(data))
        if not data:
            return
        end = offset + len(data)
        before, after = offset % PAGE, min(-end % PAGE, self.size - end)
        if before or after:
            data = b"".join((self.read(offset - before, before), data, self.read(end, after)))
        self.top.write(offset - before, data)

    def discard(self, offset: int, length: int) -> None:
        """The range reads as zeros afterwards."""
        self._check(offset, length)
        end = offset + length
        first = min(offset + -offset % PAGE, end)
        last = max(end - end % PAGE, first)
        self.write(offset, bytes(first - offset))
        self.write(last, bytes(end - last))
        self.top.forget(first, last)
        # Only stored data needs hiding, so trimming free space adds nothing to the next layer. A region at a
        # time, so that the cost does not follow how finely the lower layers are cut.
        while first < last and (stored := next(self.stack.locate(first, last), None)):
            first = min(stored[0] + REGION, last)
            self.top.hide(stored[0], first)

    def seal(
        self, target: Path, layer_id: str, wrap: Callable[[Layer], Layer] = lambda it: it
    ) -> Layer | None:
        """The top joins the stack as the file `target`, under a new top. None if it holds nothing.

        `wrap` may give the new layer another source of the same bytes.
        """
        if not self.top.extents:
            return None
        layer = wrap(self.top.seal(target, layer_id))
        self.stack = self.stack.push(layer)
        self.top = WritableLayer(self.top.path, self.size)
        return layer

    def _check(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise ValueError(f"{length} bytes at {offset} are not within a disk of {self.size}")
