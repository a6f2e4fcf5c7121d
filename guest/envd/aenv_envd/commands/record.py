"""The latest part of a command's output. An offset counts bytes from its first, over all of its streams."""

from bisect import bisect_right
from collections import deque
from operator import itemgetter

PIECE_BYTES = 32 << 10
# What Python spends on a piece besides its bytes. Output that keeps changing stream is mostly this.
_OVERHEAD = 192


class Record:
    def __init__(self) -> None:
        self.start = 0
        self.end = 0
        # Each is an offset, a stream's name and bytes.
        self._pieces: deque[tuple[int, str, bytearray]] = deque()
        # For each stream, the offset after the last byte that it lost.
        self._dropped_until: dict[str, int] = {}

    @property
    def memory(self) -> int:
        return self.end - self.start + _OVERHEAD * len(self._pieces)

    def append(self, stream: str, data: bytes) -> None:
        last = self._pieces[-1] if self._pieces else None
        if last and last[1] == stream and len(last[2]) + len(data) <= PIECE_BYTES:
            last[2].extend(data)
        else:
            self._pieces.append((self.end, stream, bytearray(data)))
        self.end += len(data)

    def read(self, offset: int) -> tuple[str, bytearray]:
        """The stream and the bytes at an offset from `start` up to, but not at, `end`."""
        first, stream, data = self._pieces[bisect_right(self._pieces, offset, key=itemgetter(0)) - 1]
        return stream, data[offset - first :]

    def dropped_streams(self, offset: int) -> list[str]:
        """The streams that have lost bytes at or after `offset`."""
        return [stream for stream, until in self._dropped_until.items() if until > offset]

    def trim(self, size: int, keep_from: int) -> None:
        """Drops the oldest output until `size` bytes remain, but nothing from `keep_from` on."""
        while self.start < keep_from:
            # Overhead counts only once it is a large share, so that plain output is kept to the byte.
            excess = max(self.end - self.start - size, self.memory - 2 * size)
            if excess <= 0:
                return
            _, stream, data = self._pieces.popleft()
            count = min(len(data), excess, keep_from - self.start)
            self.start += count
            self._dropped_until[stream] = self.start
            if count < len(data):
                del data[:count]
                self._pieces.appendleft((self.start, stream, data))
