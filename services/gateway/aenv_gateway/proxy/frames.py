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
