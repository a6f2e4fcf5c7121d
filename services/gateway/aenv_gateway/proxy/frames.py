"""Keeps a Connect stream at a frame's boundary, so that an end frame can follow at any moment. No I/O.

A frame is one byte of flags, a big-endian length of four bytes, and that many bytes.
"""

import json
import struct

_HEADER = struct.Struct(">BI")
_END_FLAG = 0x02
# envd's frames are far smaller. A larger one passes through in pieces, so no guest can fill our memory.
MAX_HELD_BYTES = 1 << 20


def end_frame(code: str, message: str) -> bytes:
    payload = json.dumps({"error": {"code": code, "message": message}}).encode()
    return _HEADER.pack(_END_FLAG, len(payload)) + payload


class Frames:
    def __init__(self) -> None:
        # The stream's own end frame has been let through.
        self.ended = False
        self._held = bytearray()
        # How much must be held before the frame at its start is whole, or its header is.
        self._needed = 0
        # What is still to come of a frame that is too large to hold.
        self._owed = 0

    @property
    def at_boundary(self) -> bool:
        return not self._owed

    def push(self, data: bytes) -> bytes:
        """Returns what may be sent on."""
        if self._held:
            if len(self._held) + len(data) < self._needed:
                self._held += data
                return b""
            data = b"".join((self._held, data))
            self._held.clear()
        offset, size = self._owed, len(data)
        while offset < size:
            self._needed = _HEADER.size
            if size - offset < _HEADER.size:
                break
            flags, length = _HEADER.unpack_from(data, offset)
            self._needed += length
            if size - offset < self._needed <= MAX_HELD_BYTES:
                break
            self.ended |= bool(flags & _END_FLAG)
            offset += self._needed
        self._owed = max(0, offset - size)
        self._held += data[offset:]
        return data[:offset]
