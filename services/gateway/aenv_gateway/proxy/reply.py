"""Parses an HTTP reply from a guest, which may send anything, and its Connect frames. No I/O."""

import json
import struct

import httptools

MAX_HEAD_BYTES = 64 << 10
_HEADER = struct.Struct(">BI")
_END_FLAG = 0x02
# envd's frames are far smaller. A larger one passes through in pieces, so no guest can fill our memory.
MAX_HELD_BYTES = 1 << 20


class BadReply(Exception):
    """The message completes "the reply ..."."""


class _Enough(Exception):
    """Stops the parser at bytes that follow the reply."""


class Reply:
    def __init__(self, *, to_head: bool = False) -> None:
        # 0 until the final head is whole.
        self.status = 0
        # Names in lower case.
        self.headers: list[tuple[bytes, bytes]] = []
        self.complete = False
        # The connection may carry another request.
        self.reusable = False
        # The body has no length: it ends with the connection.
        self.ends_at_close = False
        # After a 101: the first bytes of the new protocol.
        self.rest = b""
        self._to_head = to_head
        self._body: list[bytes] = []
        # Whole fields of all heads and trailers; and reads since the last one that yielded anything.
        self._field_bytes = 0
        self._barren_bytes = 0
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def feed(self, data: bytes) -> bytes:
        """Returns the part of the body that `data` holds."""
        assert self._parser is not None
        self._barren_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self.status != 101:
                raise BadReply("changes protocol without status 101") from None
            self.rest = data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            if not self.complete:
                cause = error.__context__
                raise cause if isinstance(cause, BadReply) else BadReply("is not HTTP/1.1") from None
            self.reusable = False
        if self._barren_bytes > MAX_HEAD_BYTES and not self.complete:
            raise _too_large()
        body, self._body = b"".join(self._body), []
        return body

    def close(self) -> None:
        """Frees the parser now. It and this object refer to each other."""
        self._parser = None

    def on_message_begin(self) -> None:
        if self.complete:
            raise _Enough
        self.headers = []
        self._count(64)  # so that interim replies cannot go on for ever

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count(len(name) + len(value) + 4)
        if not self.status:
            self.headers.append((name.lower(), value.rstrip(b" \t")))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        status = self._parser.get_status_code()
        if not 100 <= status <= 599:
            raise BadReply(f"has the status {status}")
        if status < 200 and status != 101:
            return
        codings = [value.lower() for name, value in self.headers if name == b"transfer-encoding"]
        if codings not in ([], [b"chunked"]):
            raise BadReply("has a transfer encoding other than chunked")
        self.status = status
        self._barren_bytes = 0
        self.reusable = self._parser.should_keep_alive() and status != 101
        self.complete = self._to_head or status in (101, 204, 304)
        self.ends_at_close = not codings and all(name != b"content-length" for name, _ in self.headers)

    def on_body(self, body: bytes) -> None:
        if self.complete:
            raise _Enough
        self._barren_bytes = 0
        self._body.append(body)

    def on_message_complete(self) -> None:
        self.complete = bool(self.status)

    def _count(self, size: int) -> None:
        self._field_bytes += size
        if self._field_bytes > MAX_HEAD_BYTES:
            raise _too_large()


def _too_large() -> BadReply:
    return BadReply(f"has more than {MAX_HEAD_BYTES >> 10} KiB of headers")


def end_frame(code: str, message: str) -> bytes:
    payload = json.dumps({"error": {"code": code, "message": message}}).encode()
    return _HEADER.pack(_END_FLAG, len(payload)) + payload


class Frames:
    """Keeps a Connect stream at a frame's boundary, so that an end frame can follow at any moment.

    A frame is one byte of flags, a big-endian length of four bytes, and that many bytes.
    """

    def __init__(self) -> None:
        # The stream's own end frame has arrived.
        self.ended = False
        # Of the frame that is arriving: what is held back, its header so far, and how much is to follow that.
        self._held = bytearray()
        self._header = b""
        self._left = 0
        self._too_large = False

    @property
    def at_boundary(self) -> bool:
        return not self._too_large

    def push(self, data: bytes) -> bytes:
        """Returns the bytes that may be sent on."""
        offset = boundary = 0
        size = len(data)
        while offset < size:
            if missing := _HEADER.size - len(self._header):
                self._header += data[offset : offset + missing]
                offset += missing
                if offset > size:
                    break
                _, self._left = _HEADER.unpack(self._header)
                self._too_large = self._left > MAX_HELD_BYTES
            taken = min(self._left, size - offset)
            offset += taken
            self._left -= taken
            if not self._left:
                self.ended |= bool(self._header[0] & _END_FLAG)
                self._header, self._too_large, boundary = b"", False, offset
        if self._too_large:
            boundary = size
        if boundary == size and not self._held:
            return data
        view, ready = memoryview(data), b""
        if boundary:
            ready = b"".join((self._held, view[:boundary]))
            self._held.clear()
        self._held += view[boundary:]
        return ready
