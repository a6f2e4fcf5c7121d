"""Moves a command's output from its pipes into its record, as fast as its listeners take it.

With no listener the command runs freely, and the record keeps the latest of what it wrote.
"""

import asyncio
import os
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from operator import itemgetter

from aenv_envd import limits
from aenv_envd.waking import Wakeup

# How far the command may run ahead of a listener; and how far its children may, once it has exited.
_WINDOW = 64 * limits.KIB
_LAST_WINDOW = 512 * limits.KIB
# The most that a pipe can hold.
_PIPE_BYTES = limits.MIB
# How long a listener that reads nothing may hold up another.
_PATIENCE = 2.0
PIECE_BYTES = 32 << 10
# What Python spends on a piece besides its bytes. Output that keeps changing stream is mostly this.
_OVERHEAD = 192


class Record:
    """The latest part of a command's output. An offset counts bytes from its first, over all streams."""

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

    def tails(self, size: int) -> dict[str, bytes]:
        """The last bytes of each stream."""
        tails: dict[str, bytes] = {}
        for _, stream, data in reversed(self._pieces):
            if (lacking := size - len(tail := tails.get(stream, b""))) > 0:
                tails[stream] = bytes(data[-lacking:]) + tail
        return tails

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


class Listener:
    def __init__(self, offset: int) -> None:
        # Of the next byte to send.
        self.offset = offset
        self.wakeup = Wakeup()
        # A listener that is left behind holds up no other, and may miss output.
        self.left_behind = False


class Output:
    def __init__(
        self,
        fds: dict[str, int],
        record: Record,
        on_growth: Callable[[int], None],
        on_eof: Callable[[], None],
    ) -> None:
        self.record = record
        self.listeners: list[Listener] = []
        # The offset up to which some client has acknowledged the output.
        self.delivered = 0
        self._fds = fds
        self._on_growth = on_growth
        self._on_eof = on_eof
        self._loop = asyncio.get_running_loop()
        self._window = _WINDOW
        self._reading = False
        self._recording = True
        self._patience: asyncio.TimerHandle | None = None
        self.regulate()

    @property
    def at_eof(self) -> bool:
        return not self._fds

    def _slowest(self) -> int:
        """The offset of the first byte that a listener is still owed."""
        owed = [listener for listener in self.listeners if not listener.left_behind] or self.listeners
        return min((listener.offset for listener in owed), default=self.record.end)

    def regulate(self) -> None:
        """Call this when a listener has come, gone or moved on."""
        reading = not self._recording or self.record.end - self._slowest() < self._window
        if reading != self._reading:
            self._reading = reading
            for stream, fd in self._fds.items():
                if reading:
                    self._loop.add_reader(fd, self._read, stream)
                else:
                    self._loop.remove_reader(fd)
        if reading and self._patience:
            self._patience.cancel()
            self._patience = None
        elif not reading and not self._patience and len(self.listeners) > 1:
            self._patience = self._loop.call_later(_PATIENCE, self._leave_stalled_behind)

    def _leave_stalled_behind(self) -> None:
        self._patience = None
        if any(listener.offset == self.record.end for listener in self.listeners):
            for listener in self.listeners:
                listener.left_behind = listener.offset < self.record.end
            self.regulate()

    def _read(self, stream: str) -> int:
        fd = self._fds[stream]
        try:
            data = os.read(fd, PIECE_BYTES)
        except BlockingIOError:
            return 0
        except OSError:
            # A terminal's way to say that its last user has gone.
            data = b""
        if not data:
            self._loop.remove_reader(fd)
            os.close(self._fds.pop(stream))
            if self.at_eof:
                self._on_eof()
        elif self._recording:
            self.add(stream, data)
        return len(data)

    def add(self, stream: str, data: bytes) -> None:
        before = self.record.memory
        self.record.append(stream, data)
        self._on_growth(self.record.memory - before)
        self.trim(limits.RECORD_BYTES)
        self.regulate()
        self.wake_listeners()

    def wake_listeners(self) -> None:
        for listener in self.listeners:
            listener.wakeup.wake()

    def trim(self, size: int) -> None:
        """Keeps at most `size` bytes, less if they have been delivered, and whatever a listener is owed."""
        owed = self._slowest()
        self.record.trim(size, owed)
        self.record.trim(limits.DELIVERED_BYTES, min(owed, self.delivered))

    def mark_delivered(self, offset: int) -> None:
        self.delivered = max(self.delivered, offset)
        self.trim(limits.RECORD_BYTES)

    def hurry(self) -> None:
        """The command has exited, and its children have a moment to finish."""
        self._window = _LAST_WINDOW
        self.regulate()

    def stop_recording(self) -> None:
        """Takes what the pipes hold. What surviving children write later is read and dropped."""
        for stream in list(self._fds):
            taken = 0
            while taken < _PIPE_BYTES and (count := self._read(stream)):
                taken += count
        self._recording = False
        # Without this reference back, a forgotten command is freed at once, not at the next collection.
        self._on_eof = lambda: None
        self.regulate()
