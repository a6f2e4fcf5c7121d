"""The heads that the gateway sends on, in both directions. No I/O."""

from starlette.types import Scope

from aenv_gateway.proxy.access import is_our_credential
from aenv_gateway.proxy.directory import Route
from aenv_gateway.proxy.target import ID_HEADERS, PORT_HEADERS, Target

Headers = list[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-authorization proxy-connection te trailer transfer-encoding upgrade".split()
)
_NOT_FOR_GUESTS = _HOP_BY_HOP | {*ID_HEADERS, *PORT_HEADERS, b"expect", b"host"}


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


def reply_headers(headers: Headers, *, keep_length: bool) -> Headers:
    return [
        (name, value)
        for name, value in headers
        if name not in _HOP_BY_HOP and (keep_length or name != b"content-length")
    ]


def websocket_head(headers: Headers) -> bytes:
    fields = b"".join(b"%s: %s\r\n" % field for field in reply_headers(headers, keep_length=False))
    return b"HTTP/1.1 101 Switching Protocols\r\nconnection: Upgrade\r\nupgrade: websocket\r\n%s\r\n" % fields
