"""A client for Firecracker's API.

Every request goes over one connection, so Firecracker carries them out in the order that they were made,
even those whose callers have been cancelled. A resume can then never overtake a snapshot.
"""

import asyncio
import contextlib
import json
import os
import socket
import struct
from collections import deque
from pathlib import Path
from typing import Any

import httptools

from aenv_core.errors import AenvError

MAX_REPLY_BYTES = 1 << 16
# pid, uid, gid
CREDENTIALS = struct.Struct("iII")


class VmmGone(AenvError):
    def __init__(self) -> None:
        super().__init__("Firecracker has exited")


class Api(asyncio.Protocol):
    def __init__(self, pid: int) -> None:
        # Of the process that listens.
        self.pid = pid
        self._transport: asyncio.Transport | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._waiting: deque[asyncio.Future[tuple[int, bytes] | None]] = deque()
        self._body = b""
        self._received = 0

    @classmethod
    async def connect(cls, path: Path) -> "Api":
        """Raises OSError while nothing listens."""
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.setblocking(False)
            # By descriptor: the path may be too long for an address, and is in a folder that the VMM owns.
            fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            try:
                connection.connect(f"/proc/self/fd/{fd}")
            finally:
                os.close(fd)
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size)
            api = cls(CREDENTIALS.unpack(peer)[0])
            await asyncio.get_running_loop().create_unix_connection(lambda: api, sock=connection)
            stack.pop_all()
        return api

    async def call(self, method: str, path: str, body: object = None) -> Any:
        """Returns the reply's JSON, or None if it has none."""
        if self._transport is None:
            raise VmmGone
        payload = b"" if body is None else json.dumps(body).encode()
        head = f"{method} {path} HTTP/1.1\r\n" + (f"Content-Length: {len(payload)}\r\n" if payload else "")
        self._waiting.append(answer := asyncio.get_running_loop().create_future())
        self._transport.write(f"{head}\r\n".encode() + payload)
        if (reply := await answer) is None:
            raise VmmGone
        status, content = reply
        try:
            value = json.loads(content) if content else None
        except ValueError:
            raise AenvError(f"Firecracker's reply to {method} {path} is not JSON") from None
        if status >= 300:
            fault = value.get("fault_message") if isinstance(value, dict) else status
            raise AenvError(f"Firecracker refused {method} {path}: {str(fault)[:500]}")
        return value

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def connection_lost(self, _: Exception | None) -> None:
        self._transport = None
        while self._waiting:
            self._answer(None)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.close()
        if self._received > MAX_REPLY_BYTES:
            self.close()

    def on_body(self, data: bytes) -> None:
        self._body += data

    def on_message_complete(self) -> None:
        self._answer((self._parser.get_status_code(), self._body))
        self._body, self._received = b"", 0

    def _answer(self, reply: tuple[int, bytes] | None) -> None:
        if not (answer := self._waiting.popleft()).cancelled():
            answer.set_result(reply)
