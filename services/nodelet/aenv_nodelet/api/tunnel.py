"""The traffic tunnel: a gateway's connections to guests' ports.

The client sends `CONNECT <sandbox id>:<port> HTTP/1.1` with `Proxy-Authorization: Bearer <cluster
credential>`, and waits for the reply. After 200 the connection carries the port's raw bytes. 404 means
that the sandbox does not run here, 502 that nothing listens on the port, 403 that the port is envd's
control port, 407 that the credential is wrong, and 429 that the sandbox hibernates and cannot be woken yet.

Beyond loopback all of this is inside TLS, where to close one direction closes both. A guest that resets its
connection in the middle of a reply has the tunnel reset too. Nothing that a guest sends after a fault is
passed on, and its sandbox ends before the connection does.

A gateway names itself in the header `Gateway`. It opens the lifeline that `exchanges` describes with
`OPTIONS * HTTP/1.1` and the same headers, and gets no reply.
"""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import cast

from aenv_core import cluster_tls
from aenv_core.errors import AenvError, NoCapacity, NotFound, TimedOut, Unavailable, WrongState
from aenv_core.guest import CONTROL_PORT, ENVD_PORT
from aenv_core.ids import platform_mark, same_token
from aenv_core.settings_types import Address
from aenv_core.sockets import probe_when_idle, reset, reset_once_delivered
from aenv_core.tasks import Tasks
from aenv_nodelet.api.exchanges import Exchanges, Lifeline, Lifelines
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.sandboxes.index import Sandboxes

MAX_HEAD_BYTES = 4096
HEAD_SECONDS = 30
DIAL_SECONDS = 20
# How long a slow client may take over the end of a reply, after the guest has closed a tunnel with TLS.
CLOSE_SECONDS = 24 * 3600
# What is read of a request that has to wait for its guest.
MAX_EARLY_BYTES = 256 << 10
_REQUEST = re.compile(rb"CONNECT ([a-z0-9]{1,64}):([0-9]{1,5}) HTTP/1\.1\r\n")
_CREDENTIAL = re.compile(rb"\r\nproxy-authorization: *Bearer ([^\r]*)\r\n", re.IGNORECASE)
_GATEWAY = re.compile(rb"\r\ngateway: *([^\r]*)\r\n", re.IGNORECASE)
_LIFELINE = b"OPTIONS * HTTP/1.1\r\n"


class _End(asyncio.Protocol):
    """Writes what it reads to its peer, and reads no faster than the peer's socket takes it."""

    transport: asyncio.Transport
    guest: Guest
    # The other end. None while the tunnel has only one.
    peer: "_End | None" = None
    at_eof = False
    backed_up = False

    def data_received(self, data: bytes) -> None:
        if onward := self._onward():
            self.guest.note_traffic()
            onward.write(data)

    def eof_received(self) -> bool:
        self.at_eof = True
        if onward := self._onward():
            (onward.write_eof if onward.can_write_eof() else onward.close)()
        return self.transport.can_write_eof() and self.peer is not None and not self.peer.at_eof

    def pause_writing(self) -> None:
        self.backed_up = True
        if onward := self._onward():
            onward.pause_reading()

    def resume_writing(self) -> None:
        self.backed_up = False
        if onward := self._onward():
            onward.resume_reading()

    def _onward(self) -> asyncio.Transport | None:
        return self.peer.transport if self.peer and not self.peer.transport.is_closing() else None


class _GuestEnd(_End):
    def __init__(self, guest: Guest, client: "_ClientEnd") -> None:
        self.guest = guest
        self._client = client

    def data_received(self, data: bytes) -> None:
        if self._may_pass():
            self.guest.last_heard = time.monotonic()
            self._client.exchanges.note_received(data)
            super().data_received(data)

    def eof_received(self) -> bool:
        self._client.exchanges.finish()
        return self._may_pass() and super().eof_received()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # A stopped guest takes no more bytes, so there is no use in waiting to send them.
        self.guest.connections.add(self._cut)
        if self.guest.stopped or (self._client.transport.is_closing() and not self._client.left_a_request):
            self.transport.abort()
        else:
            self._client.pair(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.guest.connections.discard(self._cut)
        if not self.peer:
            return
        # A reset after a whole reply says nothing, and could overtake that reply.
        cut_short = exc is not None and self._client.exchanges.is_open
        self._client.exchanges.finish()
        if self.guest.fault():
            self._client.close_once_settled()
        elif cut_short:
            self._client.reset_once_delivered()
        else:
            self._client.transport.close()

    def _cut(self) -> None:
        reset(self.transport)
        self.transport.abort()

    def _may_pass(self) -> bool:
        if fault := self.guest.fault():
            self.transport.abort()
        return not fault


class _ClientEnd(_End):
    """To close an idle tunnel when its sandbox hibernates would lose a request that is just being sent on it.

    So it is parked: it keeps the gateway's side open, and finds the guest again when bytes come.
    """

    def __init__(self, transport: asyncio.Transport, exchanges: Exchanges, port: int, tasks: Tasks) -> None:
        self.transport = transport
        self.exchanges = exchanges
        self._sandbox = exchanges.sandbox
        self._port = port
        self._tasks = tasks
        # What came while it was parked, or its guest held back. None until it first has a peer.
        self._early: bytes | None = None

    @property
    def can_park(self) -> bool:
        peer = self.peer
        ends = (self, peer) if peer else ()
        unsettled = any(end.at_eof or end.backed_up or end.transport.get_write_buffer_size() for end in ends)
        # Only envd is known to keep no state in an idle connection.
        return self._port == ENVD_PORT and not self._early and not unsettled

    @property
    def left_a_request(self) -> bool:
        """Whether the client sent off a request and closed, and the guest has yet to get that request."""
        return self.at_eof and bool(self._early)

    def park(self) -> None:
        if peer := self.peer:
            self.peer = peer.peer = None
            peer.transport.abort()

    def close_if_parked(self) -> None:
        if self.peer is None:
            self.transport.close()

    def close_once_settled(self) -> None:
        self._tasks.spawn(self._sandbox.settle()).add_done_callback(lambda _: self.transport.close())

    def reset_once_delivered(self) -> None:
        self._tasks.spawn(reset_once_delivered(self.transport))

    async def join(self) -> None:
        async with self._sandbox.visit() as guest:
            try:
                async with guest.deadline(DIAL_SECONDS, "the guest did not answer"):
                    connection = await guest.connect(self._port)
            except (OSError, TimedOut):
                if guest.fault():
                    await self._sandbox.settle()
                    raise NotFound("the sandbox has ended") from None
                raise
            end = _GuestEnd(guest, self)
            await asyncio.get_running_loop().create_connection(lambda: end, sock=connection)
            if self.peer is None:
                raise NotFound("the sandbox has stopped")

    def pair(self, end: _GuestEnd) -> None:
        self.guest, self.peer, end.peer = end.guest, end, self
        if self._early is None:
            self._sandbox.tunnels.add(self)
            self.transport.set_protocol(self)
            self.transport.write(b"HTTP/1.1 200 OK\r\n\r\n")
        else:
            self._pass_early()
        self._early = b""

    def data_received(self, data: bytes) -> None:
        self.exchanges.note_sent(data)
        if self.peer and not self._early and not self.guest.held_back:
            super().data_received(data)
            return
        if not self._early:
            # TCP would send it again ever more seldom, and so late once the guest is back.
            self._tasks.spawn(self._await_guest() if self.peer else self._rejoin())
        self._early = (self._early or b"") + data
        if len(self._early) > MAX_EARLY_BYTES:
            self.transport.pause_reading()

    def eof_received(self) -> bool:
        self.exchanges.note_hang_up(reset=False)
        if not self._early:
            return super().eof_received()
        self.at_eof = True
        return self.transport.can_write_eof()

    def connection_lost(self, exc: Exception | None) -> None:
        self._sandbox.tunnels.discard(self)
        self.exchanges.note_hang_up(reset=exc is not None)
        if self.peer and not self.left_a_request:
            self.peer.transport.close()

    def _pass_early(self) -> None:
        early, self._early = self._early, b""
        if early and (self.at_eof or not self.transport.is_closing()):
            if len(early) > MAX_EARLY_BYTES and not self.at_eof:
                self.transport.resume_reading()
            super().data_received(early)
            if self.at_eof and not super().eof_received():
                for end in filter(None, (self, self.peer)):
                    end.transport.close()

    async def _await_guest(self) -> None:
        await self._sandbox.delay.over.wait()
        self._pass_early()

    async def _rejoin(self) -> None:
        try:
            await self.join()
        except NoCapacity as error:
            # In envd's place, since the request has been sent.
            message = f"{error} {platform_mark(self._sandbox.record.sandbox.traffic_token)}"
            body = json.dumps({"code": 429, "message": message}).encode()
            _answer(self.transport, HTTPStatus.TOO_MANY_REQUESTS, body)
        except (AenvError, OSError):
            self.transport.close()


def _answer(transport: asyncio.Transport, status: HTTPStatus, body: bytes = b"") -> None:
    if not transport.is_closing():
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Length: {len(body)}\r\n"
        transport.write(f"{head}Content-Type: application/json\r\nConnection: close\r\n\r\n".encode() + body)
        transport.close()


class _Handshake(asyncio.Protocol):
    def __init__(self, sandboxes: Sandboxes, token: str, lifelines: Lifelines, tasks: Tasks) -> None:
        self._sandboxes = sandboxes
        self._lifelines = lifelines
        self._token = token
        self._tasks = tasks
        self._head = b""
        self._end: _ClientEnd | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._timer = asyncio.get_running_loop().call_later(HEAD_SECONDS, self._transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        if self._end:
            self._end.connection_lost(exc)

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
        gateway = named[1] if (named := _GATEWAY.search(self._head)) else b""
        if not credential or not same_token(credential[1].decode(errors="replace"), self._token):
            self._refuse(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED)
        elif gateway and self._head.startswith(_LIFELINE):
            if not self._transport.is_closing():
                self._transport.set_protocol(Lifeline(gateway, self._lifelines))
        elif not request or not 0 < (port := int(request[2])) < 65536:
            self._refuse(HTTPStatus.BAD_REQUEST)
        elif port == CONTROL_PORT:
            self._refuse(HTTPStatus.FORBIDDEN)
        else:
            try:
                sandbox = self._sandboxes.find(request[1].decode())
                exchanges = Exchanges(sandbox, port, gateway, self._lifelines)
                self._end = _ClientEnd(self._transport, exchanges, port, self._tasks)
                await self._end.join()
            except NoCapacity:
                self._refuse(HTTPStatus.TOO_MANY_REQUESTS)
            except (NotFound, WrongState):
                self._refuse(HTTPStatus.NOT_FOUND)
            except (OSError, TimedOut):
                self._refuse(HTTPStatus.BAD_GATEWAY)

    def _refuse(self, status: HTTPStatus) -> None:
        _answer(self._transport, status)


@contextlib.asynccontextmanager
async def serve_tunnel(listen: Address, token: str, sandboxes: Sandboxes) -> AsyncIterator[Address]:
    tasks, lifelines = Tasks(), Lifelines(sandboxes.deps.deadline_scale)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(tasks.cancel)
        try:
            endpoints = await cluster_tls.listeners(listen)
            for address, tls in endpoints:
                server = await asyncio.get_running_loop().create_server(
                    lambda: _Handshake(sandboxes, token, lifelines, tasks),
                    *address,
                    backlog=4096,
                    reuse_port=len(endpoints) > 1,
                    ssl=cluster_tls.server_context(token) if tls else None,
                    ssl_shutdown_timeout=CLOSE_SECONDS if tls else None,
                )
                stack.callback(server.close)
                for listener in server.sockets:
                    probe_when_idle(listener)  # accepted connections inherit it
        except OSError as error:
            raise Unavailable(f"cannot listen on {listen}: {error.strerror}") from None
        yield Address(listen.host, listener.getsockname()[1])
