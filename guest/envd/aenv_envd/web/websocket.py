"""GET /tunnel: a TCP connection to a port of the guest, inside a WebSocket (RFC 6455).

The gateway passes on nothing but HTTP and WebSockets, and neither can close one direction alone. So here an
empty message stands for that, and a WebSocket that closes before both sides have sent one for a reset.
"""

import asyncio
import contextlib
import hashlib
import socket
import struct
from binascii import b2a_base64

from aenv_envd import guest, limits
from aenv_envd.errors import INVALID, UNREACHABLE, Refusal
from aenv_envd.waking import Turns
from aenv_envd.web.connection import Request
from aenv_envd.web.message import Message

_ACCEPT_SUFFIX = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
_FINAL, _BINARY, _CLOSE, _PING, _PONG = 0x80, 2, 8, 9, 10
_PIECE_BYTES = 60 * limits.KIB
_CONNECT_SECONDS = 10


class _WebSocket:
    def __init__(self, peer: socket.socket, early: bytes) -> None:
        self._peer = peer
        self._unread = bytearray(early)
        self._sending = asyncio.Lock()
        self._loop = asyncio.get_running_loop()

    async def send(self, data: bytes, kind: int = _BINARY) -> None:
        size = bytes([len(data)]) if len(data) < 126 else struct.pack("!BH", 126, len(data))
        async with self._sending:
            await self._loop.sock_sendall(self._peer, bytes([_FINAL | kind]) + size + data)

    async def receive(self) -> bytes:
        while True:
            first, second = await self._read(2)
            size = second & 0x7F
            size = int.from_bytes(await self._read(2 if size == 126 else 8)) if size >= 126 else size
            if size > limits.MIB or not second & 0x80 or first & 0xF == _CLOSE:
                raise ConnectionResetError
            mask = (await self._read(4) * (size // 4 + 1))[:size]
            data = (int.from_bytes(await self._read(size)) ^ int.from_bytes(mask)).to_bytes(size)
            if first & 0xF == _PING:
                await self.send(data[:125], _PONG)
            elif first & 0xF != _PONG:
                return data

    async def _read(self, size: int) -> bytes:
        while len(self._unread) < size:
            if not (data := await self._loop.sock_recv(self._peer, _PIECE_BYTES)):
                raise ConnectionResetError
            self._unread += data
        data, self._unread[:size] = bytes(self._unread[:size]), b""
        return data


async def tunnel(request: Request) -> None:
    query, loop, client = Message(request.query), asyncio.get_running_loop(), request.connection
    address, port = query.text("address") or guest.ADDRESS, query.number("port", 65535)
    if request.headers.get("upgrade", "").lower() != "websocket":
        raise Refusal(INVALID, "/tunnel takes only a WebSocket")
    with socket.socket() as target:
        target.setblocking(False)
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            socket.inet_aton(address)  # a name would be looked up with the image's libraries
            async with asyncio.timeout(_CONNECT_SECONDS):
                await loop.sock_connect(target, (address, port))
        except OSError:
            raise Refusal(UNREACHABLE, f"nothing listens on port {port} of {address}") from None
        key = request.headers.get("sec-websocket-key", "") + _ACCEPT_SUFFIX
        accept = b2a_base64(hashlib.sha1(key.encode(errors="replace")).digest(), newline=False)
        request.answered = True
        await client.send(
            b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
            b"Sec-WebSocket-Accept: %b\r\n\r\n" % accept
        )
        await _relay(_WebSocket(client.socket, client.tunnelled), target)
    client.close()
    raise ConnectionError


async def _relay(client: _WebSocket, target: socket.socket) -> None:
    loop, turns = asyncio.get_running_loop(), Turns()

    async def pass_replies() -> None:
        while data := await loop.sock_recv(target, _PIECE_BYTES):
            await client.send(data)
            await turns.give_way()
        await client.send(b"")

    try:
        async with asyncio.TaskGroup() as directions:
            directions.create_task(pass_replies())
            # Until the client closes. If the server has stopped reading, its reply is still to be passed on.
            while True:
                data = await client.receive()
                with contextlib.suppress(OSError):
                    await loop.sock_sendall(target, data) if data else target.shutdown(socket.SHUT_WR)
                await turns.give_way()
    except* OSError:
        pass
