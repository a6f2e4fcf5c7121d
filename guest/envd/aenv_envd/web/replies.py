"""Writing HTTP replies."""

import json
import re

from aenv_envd.errors import Refusal
from aenv_envd.web.connection import Request

JSON = "Content-Type: application/json\r\n"
CHUNKED = "Transfer-Encoding: chunked\r\n"
LAST_CHUNK = b"0\r\n\r\n"

_REASONS = {200: "OK", 204: "No Content", 206: "Partial Content"}
_SURROGATE = re.compile("[\ud800-\udfff]")
_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


def to_json(value: object) -> bytes:
    text = _encoder.encode(value)
    try:
        return text.encode()
    except UnicodeEncodeError:
        # A file name that is not UTF-8 must not make the whole reply unreadable.
        return _SURROGATE.sub("\ufffd", text).encode()


def status_line(status: int) -> str:
    return f"HTTP/1.1 {status} {_REASONS.get(status, 'Error')}\r\n"


def head(request: Request, status: int, headers: str) -> bytes:
    """The caller must send this next. `headers` are whole lines."""
    request.answered = True
    # A client that was never told to continue may or may not send its body.
    if request.awaits_continue and not request.complete:
        request.keep_alive = False
    closing = "" if request.keep_alive else "Connection: close\r\n"
    return f"{status_line(status)}{headers}{closing}\r\n".encode()


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


async def reply(request: Request, status: int, body: bytes = b"", headers: str = JSON) -> None:
    headers = "" if status == 204 else f"{headers}Content-Length: {len(body)}\r\n"
    await request.connection.send(
        head(request, status, headers) + (b"" if request.method == "HEAD" else body)
    )


def error_body(refusal: Refusal) -> bytes:
    return to_json({"code": refusal.status, "message": refusal.message})
