"""One request and its reply, streamed through one tunnel, in both directions at once."""

import asyncio
import time

from starlette.types import Receive, Scope, Send

from aenv_core.guest import ENVD_PORT
from aenv_core.sockets import reset_once_delivered
from aenv_gateway.connection import ClientConnection
from aenv_gateway.proxy.access import ACCESS_HEADER, is_our_credential
from aenv_gateway.proxy.directory import Route
from aenv_gateway.proxy.reply import BadReply, Frames, Reply, end_frame
from aenv_gateway.proxy.target import ID_HEADERS, PORT_HEADERS, Target
from aenv_gateway.proxy.tunnels import Tunnel, Tunnels
from aenv_gateway.wire import Wire

# The SDKs look for these words. With "was not found" among them, the Python SDK does not go on to ask
# /health, which would resume a sandbox that has auto-resume.
STOPPED = (
    "The sandbox was not found running: it was paused, or the sandbox was killed or reached its end of life"
)
LOST = "the connection to the sandbox ended before the stream completed"
Headers = list[tuple[bytes, bytes]]

_GAVE_UP_SECONDS = 1
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authorization proxy-connection te trailer transfer-encoding upgrade".split()
)
_NOT_FOR_GUESTS = _HOP_BY_HOP | {*ID_HEADERS, *PORT_HEADERS, b"expect", b"host"}
# Under the gateway's own host name, a guest's reply must get none of that origin's powers. A browser runs
# its page in an origin that is nobody's, and no cache takes it for one of the dashboard's files.
_ABOUT_THE_ORIGIN = frozenset(
    b"alt-svc clear-site-data nel report-to service-worker-allowed strict-transport-security".split()
)
_CONFINED: Headers = [
    (
        b"content-security-policy",
        b"sandbox allow-downloads allow-forms allow-modals allow-popups allow-scripts",
    ),
    (b"vary", b", ".join((*ID_HEADERS, *PORT_HEADERS, ACCESS_HEADER))),
]


class NoReply(Exception):
    """The tunnel closed before the reply's head was whole."""


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, tunnels: Tunnels, tunnel: Tunnel, target: Target
    ) -> None:
        self._own_origin = target.own_origin
        self._client: ClientConnection = scope["connection"]
        self._receive = receive
        self._send = send
        self._tunnels = tunnels
        self._tunnel = tunnel
        self._reply = Reply(to_head=scope["method"] == "HEAD")
        self._request_sent = False

    async def run(self, head: bytes, *, has_body: bool, chunked: bool) -> None:
        """Takes over the tunnel. Raises NoReply or BadReply only while the client has been sent nothing."""
        reply = self._reply
        self._tunnel.write(head)
        self._request_sent = not has_body
        upload = asyncio.create_task(self._upload(chunked))
        try:
            body = b""
            while not reply.status:
                if not (data := await self._tunnel.read()):
                    raise NoReply
                body = reply.feed(data)
            if reply.status != 101:
                await self._download(body)
            elif self._client.wants_websocket:
                upload.cancel()
                await self._splice()
            else:
                raise BadReply("changes protocol unasked")
        finally:
            upload.cancel()
            reply.close()
            if reply.complete and reply.reusable and self._request_sent:
                self._tunnels.give_back(self._tunnel)
            else:
                self._tunnel.close()

    async def _upload(self, chunked: bool) -> None:
        """Sends the request's body on, and then stays to close the tunnel if the client hangs up."""
        tunnel, began = self._tunnel, time.monotonic()
        while (message := await self._receive())["type"] == "http.request":
            if body := message["body"]:
                tunnel.write(*((b"%x\r\n" % len(body), body, b"\r\n") if chunked else (body,)))
            if message["more_body"]:
                await tunnel.drain()
            elif not self._request_sent:
                self._request_sent = True
                if chunked:
                    tunnel.write(b"0\r\n\r\n")
        if not self._reply.complete:
            # The node takes the blame if it had delayed the request. One that was only sent off must arrive.
            (tunnel.reset if time.monotonic() - began > _GAVE_UP_SECONDS else tunnel.close)()

    async def _download(self, body: bytes) -> None:
        reply = self._reply
        frames = Frames() if self._is_connect_stream() else None
        headers = _reply_headers(reply.headers, keep_length=not frames and reply.status not in (204, 304))
        if not self._own_origin:
            headers = [*(it for it in headers if it[0] not in _ABOUT_THE_ORIGIN), *_CONFINED]
        await self._send({"type": "http.response.start", "status": reply.status, "headers": headers})

        while True:
            if frames:
                body = frames.push(body)
            if reply.complete:
                whole = True
                break
            if body:
                await self._send({"type": "http.response.body", "body": body, "more_body": True})
            body = b""
            if not (data := await self._tunnel.read()):
                whole = reply.ends_at_close and await self._was_closed_by_guest()
                break
            try:
                body = reply.feed(data)
            except BadReply:
                whole = False
                break

        if frames:
            whole = frames.at_boundary
            if whole and not frames.ended:
                body += end_frame("unavailable", STOPPED if await self._was_stopped() else LOST)
        await self._send({"type": "http.response.body", "body": body, "more_body": not whole})
        if not whole:
            self._client.cut()

    def _is_connect_stream(self) -> bool:
        return (
            self._tunnel.port == ENVD_PORT
            and self._reply.status == 200
            and any(
                n == b"content-type" and v.startswith(b"application/connect+") for n, v in self._reply.headers
            )
        )

    async def _was_stopped(self) -> bool:
        return not self._client.hung_up and await self._tunnels.has_stopped(self._tunnel)

    async def _was_closed_by_guest(self) -> bool:
        return not self._client.hung_up and await self._tunnels.was_closed_by_guest(self._tunnel)

    async def _splice(self) -> None:
        if self._client.hung_up:
            return
        client = self._client.hand_over()
        client.write(_websocket_head(self._reply.headers))
        self._tunnel.unread(self._reply.rest)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(_copy(client, self._tunnel))
            tasks.create_task(_copy(self._tunnel, client, pass_reset=True))


async def _copy(source: Wire, sink: Wire, *, pass_reset: bool = False) -> None:
    try:
        while data := await source.read():
            sink.write(data)
            await sink.drain()
        if pass_reset and source.broken:
            await reset_once_delivered(sink.transport)
    finally:
        sink.close()


def request_head(
    scope: Scope, target: Target, route: Route, api_key: bytes, *, chunked: bool, websocket: bool
) -> bytes:
    query = b"?" + scope["query_string"] if scope["query_string"] else b""
    lines = [b"%s %s%s HTTP/1.1" % (scope["method"].encode(), target.path, query)]
    host = b"localhost:%d" % target.port
    for name, value in scope["headers"]:
        if name == b"host":
            host = value
        if name not in _NOT_FOR_GUESTS and not is_our_credential(name, value, api_key, route, target.port):
            # ASGI has lowered the names. E2B's proxy sends them so, and simple servers count on it.
            lines.append(b"%s: %s" % (name.title(), value))
    if route.request_host:
        lines.append(b"X-Forwarded-Host: " + host)
        host = route.request_host.replace(b"${PORT}", b"%d" % target.port)
    lines.insert(1, b"Host: " + host)
    if chunked:
        lines.append(b"Transfer-Encoding: chunked")
    if websocket:
        lines += [b"Connection: Upgrade", b"Upgrade: websocket"]
    return b"\r\n".join([*lines, b"\r\n"])


def _reply_headers(headers: Headers, *, keep_length: bool) -> Headers:
    return [
        (name, value)
        for name, value in headers
        if name not in _HOP_BY_HOP and (keep_length or name != b"content-length")
    ]


def _websocket_head(headers: Headers) -> bytes:
    fields = b"".join(b"%s: %s\r\n" % field for field in _reply_headers(headers, keep_length=False))
    return b"HTTP/1.1 101 Switching Protocols\r\nconnection: Upgrade\r\nupgrade: websocket\r\n%s\r\n" % fields
