"""The traffic tunnel: a gateway's connections to guests' ports.

The client sends `CONNECT <sandbox id>:<port> HTTP/1.1` with `Proxy-Authorization: Bearer <cluster
credential>`, and waits for the reply. After 200 the connection carries the port's raw bytes. 404 means
that the sandbox does not run here, 502 that nothing listens on the port, 403 that the port is envd's
control port, and 407 that the credential is wrong.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import cast

from aenv_core.errors import NotFound, TimedOut, Unavailable, WrongState
from aenv_core.guest import CONTROL_PORT
from aenv_core.ids import same_token
from aenv_core.settings_types import Address
from aenv_core.tasks import Tasks
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.sandboxes.roster import Roster
from aenv_nodelet.sandboxes.states import Verb

MAX_HEAD_BYTES = 4096
HEAD_SECONDS = 30
DIAL_SECONDS = 20
_REQUEST = re.compile(rb"CONNECT ([a-z0-9]{1,64}):([0-9]{1,5}) HTTP/1\.1\r\n")
_CREDENTIAL = re.compile(rb"\r\nproxy-authorization: *Bearer ([^\r]*)\r\n", re.IGNORECASE)


class _End(asyncio.Protocol):
    """Writes what it reads to its peer, and reads no faster than the peer's socket takes it."""

    transport: asyncio.Transport

    def __init__(self, guest: Guest, peer: "_End | None" = None) -> None:
        self._guest = guest
        self._at_eof = False
        self.peer = peer or self
        self.peer.peer = self

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._guest.connections.add(self.transport.close)

    def data_received(self, data: bytes) -> None:
        self._guest.last_traffic = time.monotonic()
        if not self.peer.transport.is_closing():
            self.peer.transport.write(data)

    def eof_received(self) -> bool:
        self._at_eof = True
        if not self.peer.transport.is_closing():
            self.peer.transport.write_eof()
        return not self.peer._at_eof

    def pause_writing(self) -> None:
        if not self.peer.transport.is_closing():
            self.peer.transport.pause_reading()

    def resume_writing(self) -> None:
        if not self.peer.transport.is_closing():
            self.peer.transport.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._guest.connections.discard(self.transport.close)
        self.peer.transport.close()


class _GuestEnd(_End):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # A stopped guest takes no more bytes, so there is no use in waiting to send them.
        self._guest.connections.add(self.transport.abort)
        client = self.peer.transport
        if client.is_closing():
            self.transport.abort()
            return
        client.set_protocol(self.peer)
        self.peer.connection_made(client)
        client.write(b"HTTP/1.1 200 OK\r\n\r\n")

    def connection_lost(self, exc: Exception | None) -> None:
        self._guest.connections.discard(self.transport.abort)
        super().connection_lost(exc)


class _Handshake(asyncio.Protocol):
    def __init__(self, roster: Roster, token: str, tasks: Tasks) -> None:
        self._roster = roster
        self._token = token
        self._tasks = tasks
        self._head = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(HEAD_SECONDS, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()

    def data_received(self, data: bytes) -> None:
        self._head += data
        end = self._head.find(b"\r\n\r\n")
        if len(self._head) > MAX_HEAD_BYTES or -1 < end < len(self._head) - 4:
            self._refuse(HTTPStatus.BAD_REQUEST)
        elif end > -1:
            self._timer.cancel()
            self._tasks.spawn(self._open())

    async def _open(self) -> None:
        request, credential = _REQUEST.match(self._head), _CREDENTIAL.search(self._head)
        if not credential or not same_token(credential[1].decode(errors="replace"), self._token):
            self._refuse(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED)
        elif not request or not 0 < (port := int(request[2])) < 65536:
            self._refuse(HTTPStatus.BAD_REQUEST)
        elif port == CONTROL_PORT:
            self._refuse(HTTPStatus.FORBIDDEN)
        else:
            try:
                await self._join(request[1].decode(), port)
            except (NotFound, WrongState):
                self._refuse(HTTPStatus.NOT_FOUND)
            except (OSError, TimedOut):
                self._refuse(HTTPStatus.BAD_GATEWAY)

    async def _join(self, sandbox_id: str, port: int) -> None:
        sandbox = self._roster.find(sandbox_id)

        async def running_guest() -> Guest:
            sandbox.check(Verb.CONNECT)
            return sandbox.running_guest()

        guest = await sandbox.turns.take(running_guest)
        async with guest.deadline(DIAL_SECONDS, "the guest did not answer"):
            connection = await guest.connect(port)
        client = _End(guest)
        client.transport = self._transport
        end = _GuestEnd(guest, client)
        await asyncio.get_running_loop().create_connection(lambda: end, sock=connection)
        if guest.stopped:
            end.transport.abort()

    def _refuse(self, status: HTTPStatus) -> None:
        if not self._transport.is_closing():
            self._transport.write(
                f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: 0\r\n\r\n".encode()
            )
            self._transport.close()


@contextlib.asynccontextmanager
async def serve_tunnel(listen: Address, token: str, roster: Roster) -> AsyncIterator[Address]:
    tasks = Tasks()
    try:
        server = await asyncio.get_running_loop().create_server(
            lambda: _Handshake(roster, token, tasks), listen.host, listen.port, backlog=4096
        )
    except OSError as error:
        raise Unavailable(f"cannot listen on {listen}: {error.strerror}") from None
    try:
        yield Address(listen.host, server.sockets[0].getsockname()[1])
    finally:
        server.close()
        await tasks.cancel()
