"""Reads ext4's journal, to see a disk that was sealed while mounted as its next mount would."""

import struct
from collections.abc import Callable, Iterator

MAGIC = b"\xc0\x3b\x39\x98"
_HEADER = struct.Struct(">4sII")
_DESCRIPTOR, _COMMIT, _REVOKE = 1, 2, 5
# Features.
_REVOKES, _WIDE, _CHECKSUM_2, _CHECKSUM_3 = 0x1, 0x2, 0x8, 0x10
# A tag's flags.
_ESCAPED, _SAME_UUID, _LAST = 0x1, 0x2, 0x8
_UUID_BYTES = 16

# The journal's block that holds a newer copy, and whether that began with the magic number, which was zeroed.
Copy = tuple[int, bool]


class BadFileSystem(Exception):
    """The message completes "the file system ..."."""


def committed(read: Callable[[int], bytes]) -> dict[int, Copy]:
    """By the disk's block. `read` gives a block of the journal."""
    head = read(0)
    length, first, sequence, at = struct.unpack_from(">IIII", head, 16)
    (features,) = struct.unpack_from(">I", head, 40)
    if not at:
        return {}
    if (
        head[:4] != MAGIC
        or not 0 < first < length
        or features & ~(_REVOKES | _WIDE | _CHECKSUM_2 | _CHECKSUM_3)
    ):
        raise BadFileSystem("has a journal that is damaged, or of an unknown kind")

    copies: dict[int, Copy] = {}
    written: dict[int, Copy] = {}
    revoked: list[int] = []
    ring = (first + (at - first + step) % (length - first) for step in range(length - first))
    for place in ring:
        magic, kind, number = _HEADER.unpack_from(block := read(place))
        if magic != MAGIC or number != sequence:
            break
        if kind == _DESCRIPTOR:
            for (target, escaped), copy in zip(_tags(block, features), ring, strict=False):
                written[target] = copy, escaped
        elif kind == _REVOKE:
            (end,) = struct.unpack_from(">I", block, _HEADER.size)
            revoked += (it for (it,) in struct.iter_unpack(">Q" if features & _WIDE else ">I", block[16:end]))
        elif kind == _COMMIT:
            copies |= written
            for target in revoked:
                copies.pop(target, None)
            written, revoked, sequence = {}, [], (sequence + 1) % (1 << 32)
        else:
            break
    return copies


def _tags(block: bytes, features: int) -> Iterator[tuple[int, bool]]:
    wide, summed = bool(features & _WIDE), bool(features & (_CHECKSUM_2 | _CHECKSUM_3))
    size = 16 if features & _CHECKSUM_3 else 8 + 4 * wide + 2 * summed
    offset = _HEADER.size
    while offset + size <= len(block) - 4 * summed:
        low, flags = struct.unpack_from(">I2xH", block, offset)
        high = struct.unpack_from(">I", block, offset + 8)[0] if wide else 0
        yield high << 32 | low, bool(flags & _ESCAPED)
        if flags & _LAST:
            return
        offset += size + (0 if flags & _SAME_UUID else _UUID_BYTES)
