"""Reading the names that a client asks a server for: TLS's server name, and each HTTP request's host.

Bytes go on to the server as they are read, except those that complete a hello or a request's head, which
wait for the name to be judged. A server acts on neither until it is whole. Whatever a server could read in
another way than this does is refused. A reader is plain data, so that the next nodelet can carry on with it.
"""

import re
from dataclasses import dataclass
from typing import Literal

# Of a ClientHello with its records' headers, or of a request's head.
MAX_HEAD_BYTES = 64 << 10

HANDSHAKE, CLIENT_HELLO, SERVER_NAME = 22, 1, 0
RECORD_HEADER_BYTES = 5
# Any TLS record, or a hello in a record of an unknown version, which some servers take.
_TLS = re.compile(rb"[\x14-\x18]\x03|[\x15\x16][\x00-\x0f]...\x01", re.DOTALL)
_TOKEN = rb"[-!#$%&'*+.^_`|~0-9A-Za-z]++"
# As much of the first line as has come, if it starts with a word as a request does.
_FIRST_LINE = re.compile(rb"\s*+(?:\Z|%b(?:\Z|\r\Z|\r?\n|[^\S\n][^\n]*+\n?))" % _TOKEN)
_LOOKS_LIKE_HTTP = re.compile(rb"\sHTTP/|\A\s*+\S++\s++(?:https?:)?/", re.IGNORECASE)
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_REQUEST_LINE = re.compile(rb"(%b) ([^\x00-\x20]+) HTTP/1\.([01])" % _TOKEN)
_FIELD = re.compile(rb"(%b):([^\x00\r\n]*)" % _TOKEN)
_ABSOLUTE_TARGET = re.compile(rb"(?:https?|wss?)://([^/?]*)", re.IGNORECASE)
_CHUNK_SIZE = re.compile(rb"([0-9a-fA-F]{1,15})(?:[ \t]*;[^\x00\r\n]*)?\r\n")
_AUTHORITY = re.compile(rb"((?:[a-z0-9_-]{1,63}\.){0,126}[a-z0-9_-]{1,63})\.?(?::[0-9]{0,5})?")


class Refused(Exception):
    """The stream must not go on."""


@dataclass
class Reader:
    # Whether a protocol that is neither TLS, HTTP nor SSH may begin here.
    may_be_nameless: bool
    expects: Literal["start", "chunk", "end of chunk", "trailer", "anything"] = "start"
    # The start of a hello, a head or a line.
    pending: bytes = b""
    # How much of a body comes first. The caller skips that, and counts this down.
    body_bytes: int = 0

    def read(self, data: bytes) -> tuple[int, list[str]]:
        """Takes bytes up to the end of one hello, head or line. Returns their count, and the names asked."""
        seen, text = len(self.pending), (self.pending + data)[:MAX_HEAD_BYTES]
        end, names = self._start(text) if self.expects == "start" else (self._chunk_line(text), [])
        if end:
            self.pending = b""
            return end - seen, names
        if len(text) == MAX_HEAD_BYTES:
            raise Refused("its hello or head is too long")
        self.pending = text
        return len(data), []

    def end(self) -> None:
        """Some servers take the end of the stream for the end of a head."""
        if self.expects == "start" and _LOOKS_LIKE_HTTP.search(self.pending):
            raise Refused("its request is cut short")

    def _start(self, text: bytes) -> tuple[int, list[str]]:
        """Where the first hello or head ends, or 0 if more must come."""
        if 0x14 <= text[0] <= 0x18 and len(text) <= RECORD_HEADER_BYTES:
            return 0, []
        if _TLS.match(text):
            if (hello := _client_hello(text)) is None:
                return 0, []
            self.expects = "anything"
            return len(text), [_server_name(hello)]
        line = found[0].lstrip() if (found := _FIRST_LINE.match(text)) else None
        if line is not None and not line.endswith(b"\n"):
            return 0, []
        if line and _LOOKS_LIKE_HTTP.search(line):
            return self._request(text, line)
        if not (self.may_be_nameless or text.startswith(b"SSH-2.0-")):
            raise Refused("it is neither TLS nor HTTP")
        self.expects = "anything"
        return len(text), []

    def _request(self, text: bytes, line: bytes) -> tuple[int, list[str]]:
        # HTTP/0.9 is served at the end of its one line, and HTTP/2 compresses its names.
        if not (request := _REQUEST_LINE.fullmatch(line[:-1].removesuffix(b"\r"))):
            raise Refused("it is not HTTP/1")
        if not (end := _END_OF_HEAD.search(text, start := text.index(line) + len(line) - 1)):
            return 0, []
        fields: dict[bytes, list[bytes]] = {}
        for each in text[start : end.start()].split(b"\n")[1:]:
            if not (field := _FIELD.fullmatch(each.removesuffix(b"\r"))):
                raise Refused("a header is malformed")
            fields.setdefault(field[1].lower(), []).append(field[2].strip(b" \t").lower())

        method, target, minor = request.groups()
        authorities = fields.get(b"host", [])
        if method == b"CONNECT":
            authorities.append(target)
        elif absolute := _ABSOLUTE_TARGET.match(target):
            authorities.append(absolute[1])
        elif not authorities or not (target.startswith(b"/") or target == b"*"):
            raise Refused("its request names no host")

        match fields.get(b"content-length"), fields.get(b"transfer-encoding"):
            case None, None:
                pass
            case [length], None if length.isdigit() and len(length) < 19:
                self.body_bytes = int(length)
            case None, [b"chunked"] if minor == b"1":
                self.expects = "chunk"
            case _:
                raise Refused("the length of its body is ambiguous")
        # The server may decline to switch, so what follows is read like the start of a stream.
        self.may_be_nameless = method == b"CONNECT" or b"upgrade" in fields
        return end.end(), [_name(authority) for authority in authorities]

    def _chunk_line(self, text: bytes) -> int:
        if not (line := text[: text.find(b"\n") + 1]):
            return 0
        if self.expects == "chunk" and (size := _CHUNK_SIZE.fullmatch(line)):
            self.body_bytes = int(size[1], 16)
            self.expects = "end of chunk" if self.body_bytes else "trailer"
        elif self.expects != "chunk" and line == b"\r\n":
            self.expects = "start" if self.expects == "trailer" else "chunk"
        elif not (self.expects == "trailer" and _FIELD.fullmatch(line.removesuffix(b"\r\n"))):
            raise Refused("a chunk is malformed")
        return len(line)


def _client_hello(text: bytes) -> bytes | None:
    """Its body, gathered from however many records. None if more must come."""
    message, offset = bytearray(), 0
    while offset + RECORD_HEADER_BYTES <= len(text):
        start = offset + RECORD_HEADER_BYTES
        kind, offset = text[offset], start + int.from_bytes(text[start - 2 : start])
        message += text[start:offset]
        if kind != HANDSHAKE or (message and message[0] != CLIENT_HELLO):
            raise Refused("its TLS does not start with a hello")
        if len(message) >= (length := 4 + int.from_bytes(message[1:4])):
            return bytes(message[4:length])
    return None


def _server_name(hello: bytes) -> str:
    """RFC 8446, 4.1.2, and RFC 6066, 3."""
    offset = 34  # the version and the random number
    for width in (1, 2, 1):  # the session, the ciphers and the compression methods
        _, offset = _vector(hello, offset, width)
    extensions, _ = _vector(hello, offset, 2)
    found, offset = [], 0
    while offset < len(extensions):
        kind = int.from_bytes(extensions[offset : offset + 2])
        value, offset = _vector(extensions, offset + 2, 2)
        if kind == SERVER_NAME:
            found.append(value)
    if len(found) == 1:
        name, end = _vector(found[0], 3, 2)  # after the list's length and the name's type
        if end == len(found[0]):
            return _name(name)
    raise Refused("its hello does not name one server")


def _vector(data: bytes, offset: int, width: int) -> tuple[bytes, int]:
    """The bytes after a length of that width, and where they end."""
    start = offset + width
    if (end := start + int.from_bytes(data[offset:start])) > len(data):
        raise Refused("its hello is malformed")
    return data[start:end], end


def _name(authority: bytes) -> str:
    if not (found := _AUTHORITY.fullmatch(authority.lower())):
        raise Refused("it asks for something that is not a name")
    return found[1].decode()
