"""CONNECT: raw bytes to a port that listens only on the guest's loopback."""

import asyncio
import contextlib
import socket

from aenv_envd import limits
from aenv_envd.errors import UNREACHABLE, Refusal
from aenv_envd.waking import Turns
from aenv_envd.web.connection import Request

_CONNECT_SECONDS = 10


async def _connect(port: int) -> socket.socket:
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        with contextlib.suppress(OSError), contextlib.ExitStack() as on_failure:
            target = on_failure.enter_context(socket.socket(family))
            target.setblocking(False)
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.timeout(_CONNECT_SECONDS):
                await asyncio.get_running_loop().sock_connect(target, (address, port))
            on_failure.pop_all()
            return target
    raise Refusal(UNREACHABLE, f"nothing listens on port {port}")


async def _copy(source: socket.socket, target: socket.socket, first: bytes) -> None:
    loop = asyncio.get_running_loop()
    turns = Turns()
    await loop.sock_sendall(target, first)
    while data := await loop.sock_recv(source, 64 * limits.KIB):
        await loop.sock_sendall(target, data)
        await turns.give_way()


async def tunnel(request: Request, port: int) -> None:
    client = request.connection
    with await _connect(port) as target:
        request.answered = True
        await client.send(b"HTTP/1.1 200 OK\r\n\r\n")

        broken = False

        async def send_requests() -> None:
            nonlocal broken
            try:
                await _copy(client.socket, target, client.tunnelled)
                target.shutdown(socket.SHUT_WR)
            except OSError as error:
                # The kernel reports a reset only once, so the other direction will see an orderly end.
                broken |= isinstance(error, ConnectionResetError)
                # If it was the application that stopped reading, its reply is still to be passed on.
                with contextlib.suppress(OSError):
                    target.shutdown(socket.SHUT_RDWR)

        try:
            async with asyncio.TaskGroup() as directions:
                directions.create_task(send_requests())
                await _copy(target, client.socket, b"")
                if not broken:
                    client.socket.shutdown(socket.SHUT_WR)
        except* OSError:
            broken = True
    client.close(reset=broken)
    raise ConnectionError
