"""Protocol buffers by field number: enough for CRIU's requests, replies and images."""

from collections.abc import Iterable

from aenv_core.errors import Corrupt

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5


def encode(fields: Iterable[tuple[int, int | str | bytes]]) -> bytes:
    message = b""
    for number, value in fields:
        if isinstance(value, int):
            message += _varint(number << 3 | VARINT) + _varint(value % 2**64)
        else:
            data = value.encode() if isinstance(value, str) else value
            message += _varint(number << 3 | BYTES) + _varint(len(data)) + data
    return message


class Message:
    """A decoded message. An absent field is 0 or empty, and a repeated one has its last value."""

    def __init__(self, data: bytes) -> None:
        self._numbers: dict[int, int] = {}
        self._strings: dict[int, bytes] = {}
        at = 0
        while at < len(data):
            key, at = _read_varint(data, at)
            field, kind = key >> 3, key & 7
            if kind == VARINT:
                self._numbers[field], at = _read_varint(data, at)
                continue
            if kind not in (BYTES, FIXED32, FIXED64):
                raise Corrupt(f"a message from CRIU has a field of the unknown type {kind}")
            size, at = _read_varint(data, at) if kind == BYTES else (4 if kind == FIXED32 else 8, at)
            if at + size > len(data):
                raise Corrupt("a message from CRIU is cut short")
            self._strings[field], at = data[at : at + size], at + size

    def number(self, field: int) -> int:
        return self._numbers.get(field, 0)

    def string(self, field: int) -> bytes:
        return self._strings.get(field, b"")

    def message(self, field: int) -> "Message":
        return Message(self.string(field))


def _varint(value: int) -> bytes:
    groups = bytearray()
    while value > 0x7F:
        groups.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*groups, value])


def _read_varint(data: bytes, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise Corrupt("a message from CRIU is cut short")
