"""A connection's bytes, with back-pressure in both directions.

asyncio's streams would do, but they copy every byte twice more.
"""

import asyncio
import os
from collections import deque
from typing import cast

from aenv_core import sockets

_READ_AHEAD_BYTES = 256 << 10
_FLUSH_SECONDS = 30


class Wire(asyncio.Protocol):
    """One task may read while another writes. uvloop sets TCP_NODELAY."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self._chunks: deque[bytes] = deque()
        self._unread = 0
        self._reading = True
        self._ended = False
        self._readable: asyncio.Future[None] | None = None
        self._writable: asyncio.Future[None] | None = None
        # The connection ended with an error, such as a reset, and not with the peer's goodbye.
        self.broken = False

    async def read(self) -> bytes:
        """The next bytes, or none once the connection has ended."""
        while not self._chunks:
            if self._ended:
                return b""
            self._readable = asyncio.get_running_loop().create_future()
            await self._readable
        data = self._chunks.popleft()
        self._unread -= len(data)
        if not self._reading and self._unread <= _READ_AHEAD_BYTES and not self.transport.is_closing():
            self._reading = True
            self.transport.resume_reading()
        return data

    def unread(self, data: bytes) -> None:
        if data:
            self._chunks.appendleft(data)
            self._unread += len(data)

    def write(self, *parts: bytes) -> None:
        """Does nothing once the connection has ended: the reader finds that out."""
        if not self.transport.is_closing():
            self.transport.writelines(parts)

    async def drain(self) -> None:
        if self._writable is not None:
            await self._writable

    def is_quiet(self) -> bool:
        """Whether the connection is open with nothing to read. Asks the kernel, as the loop may lag."""
        if self._ended or self._chunks or self.transport.is_closing():
            return False
        try:
            os.read(self.transport.get_extra_info("socket").fileno(), 1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def close(self) -> None:
        """Sends the buffered bytes, unless the peer does not take them."""
        if not self.transport.is_closing():
            if self.transport.get_write_buffer_size():
                asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.transport.abort)
            self.transport.close()
        self._end()

    def reset(self) -> None:
        sockets.reset(self.transport)
        self._end()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._chunks.append(data)
        self._unread += len(data)
        if self._reading and self._unread > _READ_AHEAD_BYTES:
            self._reading = False
            self.transport.pause_reading()
        _wake(self._readable)

    def eof_received(self) -> None:
        self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self.broken = not self._ended  # TLS that is cut short gives no `exc`
        self._end()

    def pause_writing(self) -> None:
        if not self._ended:
            self._writable = asyncio.get_running_loop().create_future()

    def resume_writing(self) -> None:
        _wake(self._writable)
        self._writable = None

    def _end(self) -> None:
        self._ended = True
        _wake(self._readable)
        self.resume_writing()


def _wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
