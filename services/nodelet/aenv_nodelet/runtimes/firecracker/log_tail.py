"""The end of what a VMM writes to a pipe, kept in a file beside it."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

KEPT_BYTES = 16 << 10
# A console writes byte by byte. Resting between reads keeps a guest that floods it from busying the nodelet.
REST_SECONDS = 0.1
PIPE_BYTES = 64 << 10


class LogTail:
    """The VMM holds both ends of the pipe and never waits for it, so a nodelet may restart."""

    def __init__(self, pipe: Path) -> None:
        """Makes the pipe, or takes it over from an earlier nodelet."""
        with contextlib.suppress(FileExistsError):
            os.mkfifo(pipe, 0o600)
        self.pipe = pipe
        self._file = pipe.with_suffix(".log")
        self._tail = self._file.read_bytes() if self._file.exists() else b""
        self.fd = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
        # Called with the whole tail after it has grown.
        self.on_output: Callable[[bytes], None] = lambda _: None
        self._loop = asyncio.get_running_loop()
        self._resting: asyncio.TimerHandle | None = None
        self._listen()

    def text(self) -> str:
        """Without control characters, as it is quoted in errors and logs."""
        self._drain()
        return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "", self._tail.decode(errors="replace"))

    def close(self) -> None:
        if self.fd >= 0:
            self._drain()
            if self._resting:
                self._resting.cancel()
            self._loop.remove_reader(self.fd)
            os.close(self.fd)
            self.fd = -1

    def _listen(self) -> None:
        self._loop.add_reader(self.fd, self._read_and_rest)

    def _read_and_rest(self) -> None:
        self._loop.remove_reader(self.fd)
        self._resting = self._loop.call_later(REST_SECONDS, self._listen)
        self._drain()

    def _drain(self) -> None:
        # Also when the pipe is empty or closed, or the tmpfs is full.
        with contextlib.suppress(OSError):
            self._tail = (self._tail + os.read(self.fd, PIPE_BYTES))[-KEPT_BYTES:]
            self.on_output(self._tail)
            self._file.write_bytes(self._tail)
