"""A client's connection: uvicorn's HTTP/1.1, with the bounds that it lacks and a way out for WebSockets.

Each request's scope holds its connection under "connection".
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any, cast

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from aenv_gateway.errors import HttpError
from aenv_gateway.wire import Wire

MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 16
HEAD_SECONDS = 60
# The SDKs' pools keep a connection for 300 s, and must never find it closed.
IDLE_SECONDS = 640


class ClientConnection(HttpToolsProtocol):
    _serving: RequestResponseCycle | None = None
    _in_head = False
    _head_timer: asyncio.TimerHandle | None = None
    # Of the head or trailers being parsed: the fields that are whole, and the reads that finished nothing.
    _field_bytes = 0
    _barren_bytes = 0
    _refusal: HttpError | None = None
    # Once a WebSocket is asked for: what the client sent after that request's head.
    _early: bytes | None = None
    _waiting: asyncio.Timeout | None = None

    @property
    def wants_websocket(self) -> bool:
        return self._early is not None and self._serving is self.cycle

    @property
    def hung_up(self) -> bool:
        return self.transport.is_closing()

    @contextlib.asynccontextmanager
    async def until_hung_up(self) -> AsyncIterator[None]:
        """Cancels the block if the client hangs up, and goes on after it."""
        try:
            async with asyncio.timeout(None) as self._waiting:
                yield
        except TimeoutError:
            if not self.hung_up:
                raise
        finally:
            self._waiting = None

    def cut(self) -> None:
        """Ends the connection in mid-reply, which is how HTTP says that a body is incomplete."""
        self._disconnect()
        self.transport.close()

    def hand_over(self) -> Wire:
        """Leaves HTTP: from here on the caller reads and writes the connection's bytes."""
        self._disconnect()
        self.connections.discard(self)
        self.flow.resume_reading()
        wire = Wire()
        wire.connection_made(self.transport)
        self.transport.set_protocol(wire)
        if self._early:
            wire.data_received(self._early)
        return wire

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch_silence()

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnect()
        if self._waiting:
            self._waiting.reschedule(0)
        self._stop_head_timer()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._early is not None:
            self._early += data
            if len(self._early) > MAX_HEAD_BYTES:
                self.cut()
            return
        self._unset_keepalive_if_required()
        self._barren_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._parse_without_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            self._refuse(self._refusal or HttpError(400, "the request is not valid HTTP/1.1"))
        else:
            if self._barren_bytes > MAX_HEAD_BYTES:
                self._refuse(_too_large())
            else:
                self._watch_silence()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(dict[str, Any], self.scope)["connection"] = self
        self._in_head = True
        self._field_bytes = self._barren_bytes = 0

    def on_url(self, url: bytes) -> None:
        self._count(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count(len(name) + len(value) + 4)
        if self._in_head:  # a trailer must not pass for a header
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._in_head = False
        self._barren_bytes = 0
        self._stop_head_timer()
        if len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too many pipelined requests")
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._barren_bytes = 0
        super().on_body(body)

    def _should_upgrade(self) -> bool:
        return True  # so that uvicorn leaves every upgrade to `_parse_without_upgrade`

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._serving = cycle
        super()._start_asgi_task(cycle, app)

    def _parse_without_upgrade(self, rest: bytes) -> None:
        """The parser stops at any Upgrade header, body unread. Parsed again without it, the request is an
        ordinary one: an offer of HTTP/2 is ignored, and a WebSocket's waits for `hand_over`."""
        method = self.scope["method"].encode()
        if method == b"CONNECT":
            self._refuse(HttpError(405, "the gateway does not take CONNECT"))
            return
        websocket = method == b"GET" and self._get_upgrade() == b"websocket"
        dropped = (b"upgrade", b"content-length", b"transfer-encoding") if websocket else (b"upgrade",)
        fields = b"".join(b"%s: %s\r\n" % field for field in self.headers if field[0] not in dropped)
        head = b"%s %s HTTP/1.1\r\n%s\r\n" % (method, self.url, fields)
        self.parser = httptools.HttpRequestParser(self)
        if websocket:
            self.data_received(head)
            self._early = rest
            if not self.hung_up:
                self.cycle.keep_alive = False
        else:
            self.data_received(head + rest)

    def _count(self, size: int) -> None:
        self._field_bytes += size
        if self._field_bytes > MAX_HEAD_BYTES:
            self._refusal = _too_large()
            raise self._refusal

    def _watch_silence(self) -> None:
        if self._in_head or self._serving is None:
            if self._head_timer is None:
                self._head_timer = self.loop.call_later(HEAD_SECONDS, self.cut)
        elif self._serving.response_complete:  # it was answered before its body had come
            self.timeout_keep_alive_task = self.loop.call_later(IDLE_SECONDS, self.timeout_keep_alive_handler)

    def _stop_head_timer(self) -> None:
        if self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None

    def _disconnect(self) -> None:
        # uvicorn tells only the newest request, which with pipelining is not the one being served.
        if self._serving is not None and not self._serving.response_complete:
            self._serving.disconnected = True
            self._serving.message_event.set()

    def _refuse(self, error: HttpError) -> None:
        serving = self._serving
        if (
            serving is None
            or serving.response_complete
            or (not serving.response_started and not self._in_head)
        ):
            body = bytes(error.response().body)
            self.transport.write(
                b"HTTP/1.1 %d %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n"
                b"connection: close\r\n\r\n%s"
                % (error.status, HTTPStatus(error.status).phrase.encode(), len(body), body)
            )
        self.cut()


def _too_large() -> HttpError:
    return HttpError(431, f"the request's line and headers are larger than {MAX_HEAD_BYTES >> 10} KiB")
