"""multipart/form-data, parsed as it streams by."""

import re
from collections.abc import Awaitable, Callable

from aenv_envd import limits
from aenv_envd.errors import INVALID, Refusal
from aenv_envd.web.connection import as_text, unescape

Reader = Callable[[], Awaitable[bytes]]

_PARAMETER = re.compile(r';\s*([\w*-]+)\s*=\s*(?:"((?:\\.|[^"\\])*)"|([^;\s]*))')
# All that form encoders escape in a name. Any other `%` or `\` is the name's own.
_ESCAPES = {"%22": '"', "%0A": "\n", "%0D": "\r", '\\"': '"', "\\\\": "\\"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))


def parameters(header: str) -> dict[str, str]:
    """What follows the first `;` of a Content-Type or Content-Disposition."""
    found = {
        name.lower(): bare or _ESCAPE.sub(lambda match: _ESCAPES[match[0]], quoted)
        for name, quoted, bare in _PARAMETER.findall(header)
    }
    if "filename*" in found:
        found["filename"] = unescape(found["filename*"].split("'", 2)[-1].encode(errors="surrogateescape"))
    return found


class Multipart:
    def __init__(self, read: Reader, content_type: str) -> None:
        if not (boundary := parameters(content_type).get("boundary")):
            raise Refusal(INVALID, "the multipart Content-Type names no boundary")
        self._read = read
        self._delimiter = b"\r\n--" + boundary.encode(errors="surrogateescape")
        # The first delimiter needs no line break before it. What precedes it is read as a part, and dropped.
        self._buffer = bytearray(b"\r\n")
        self._in_part = True

    async def _fill(self) -> None:
        if not (piece := await self._read()):
            raise Refusal(INVALID, "the multipart body ends before its closing boundary")
        self._buffer += piece

    async def next_part(self) -> dict[str, str] | None:
        """Moves to the next part, and returns the parameters of its Content-Disposition."""
        while await self.read():
            pass
        if self._buffer.startswith(b"--"):
            return None
        while (end := self._buffer.find(b"\r\n\r\n", 0, limits.HEAD_BYTES)) < 0:
            if len(self._buffer) >= limits.HEAD_BYTES:
                raise Refusal(INVALID, f"a part's head is over {limits.HEAD_BYTES} bytes")
            await self._fill()
        lines = as_text(self._buffer[:end]).split("\r\n")
        del self._buffer[: end + 4]
        self._in_part = True
        return parameters(
            next((line for line in lines if line.lower().startswith("content-disposition:")), "")
        )

    async def read(self) -> bytes:
        """The next piece of the current part, or nothing at its end."""
        while self._in_part:
            at = self._buffer.find(self._delimiter)
            if at == 0:
                after = bytes(self._buffer[len(self._delimiter) : len(self._delimiter) + 2])
                if after in (b"--", b"\r\n"):
                    del self._buffer[: len(self._delimiter)]
                    self._in_part = False
                    break
                # Text that merely starts like the delimiter is content.
                at = 2 if len(after) == 2 else 0
            elif at < 0:
                # The tail may be the start of a delimiter.
                at = len(self._buffer) - len(self._delimiter)
            if at > 0:
                piece = bytes(self._buffer[:at])
                del self._buffer[:at]
                return piece
            await self._fill()
        return b""
