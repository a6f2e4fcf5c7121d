"""A connection that has left HTTP, to carry a process's input and output."""

import asyncio
import contextlib
import fcntl
import select
import socket
import struct
import sys
import termios
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from aiohttp import web

from aenv_cli.docker.process import Controls
from aenv_core.errors import AenvError

# The stream, three zeros, and the length.
_FRAME_HEAD = struct.Struct(">BxxxI")
_STREAMS = {"stdout": 1, "pty": 1, "stderr": 2, "failure": 3}
_INPUT_BYTES = 1 << 20
_LOOK_SECONDS = 1
_PARTING_SECONDS = 60
# For a client to read the reply's head: at most, and where the kernel cannot tell whether it has.
_HEAD_SECONDS, _BLIND_SECONDS = 5, 0.05


def frame(stream: str, data: bytes, *, raw: bool) -> bytes:
    """A terminal's output is raw, and has no frames."""
    return data if raw else _FRAME_HEAD.pack(_STREAMS.get(stream, 1), len(data)) + data


def content_type(*, raw: bool) -> str:
    return f"application/vnd.docker.{'raw' if raw else 'multiplexed'}-stream"


class Wire:
    """Once the client has gone, what is sent is dropped."""

    def __init__(
        self, peer: socket.socket, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, raw: bool
    ) -> None:
        self._peer, self._reader, self._writer, self._raw = peer, reader, writer, raw
        self._head_was_read = False

    async def send(self, stream: str, data: bytes) -> None:
        if not self._head_was_read:
            await self._await_reader()
        if data and not self._writer.is_closing():
            self._writer.write(frame(stream, data, raw=self._raw))
            with contextlib.suppress(OSError):
                await self._writer.drain()

    async def pass_input(self, controls: Controls) -> None:
        """Until its end, which is the client's closing of its own side."""
        with contextlib.suppress(ConnectionError):
            while (data := await self._reader.read(_INPUT_BYTES)) and await controls.write(data):
                pass

    async def await_hang_up(self) -> None:
        """Of both sides. Clients close theirs at once if they have no input."""
        with contextlib.suppress(ConnectionError):
            while await self._reader.read(_INPUT_BYTES):
                pass
        while not self._writer.is_closing():
            poll = select.poll()
            poll.register(self._peer, select.POLLOUT)
            if any(events & select.POLLHUP for _, events in poll.poll(0)):
                return
            await asyncio.sleep(_LOOK_SECONDS)

    async def part(self) -> None:
        """Closing with input unread would reset the connection, which a client takes for a failure."""
        with contextlib.suppress(OSError):
            self._writer.write_eof()
            async with asyncio.timeout(_PARTING_SECONDS):
                while await self._reader.read(_INPUT_BYTES):
                    pass

    async def _await_reader(self) -> None:
        """docker-py reads the head through a buffer that it then drops, with any early output."""
        self._head_was_read, deadline = True, time.monotonic() + _HEAD_SECONDS
        if sys.platform != "linux":
            await asyncio.sleep(_BLIND_SECONDS)
            return
        while not self._writer.is_closing() and time.monotonic() < deadline:
            if not int.from_bytes(fcntl.ioctl(self._peer, termios.TIOCOUTQ, bytes(4))):
                return
            await asyncio.sleep(0.001)


def hijack(
    request: web.Request, serve: Callable[[Wire], Awaitable[None]], *, raw: bool
) -> Coroutine[Any, Any, None]:
    """Takes the request's connection from the server now. The work that it returns replies, and closes it."""
    assert request.transport
    peer: socket.socket = request.transport.get_extra_info("socket").dup()
    request.transport.abort()
    upgrade = (
        "101 UPGRADED\r\nConnection: Upgrade\r\nUpgrade: tcp" if "Upgrade" in request.headers else "200 OK"
    )

    async def work() -> None:
        reader, writer = await asyncio.open_unix_connection(sock=peer, limit=_INPUT_BYTES)
        wire = Wire(peer, reader, writer, raw)
        with contextlib.closing(writer):
            writer.write(f"HTTP/1.1 {upgrade}\r\nContent-Type: {content_type(raw=raw)}\r\n\r\n".encode())
            try:
                await serve(wire)
            except AenvError as error:
                await wire.send("failure", f"{error}\r\n".encode())
            await wire.part()

    return work()
