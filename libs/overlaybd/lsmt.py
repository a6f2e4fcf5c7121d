"""The bytes of an LSMT file: `header | data | index | trailer`, in little-endian and 512-byte sectors.

We end the data with the table of its checksums. To other readers those are sectors that no extent uses.
"""

import re
import struct
import zlib
from dataclasses import dataclass

import numpy as np

from overlaybd.checksums import PAGE, CheckedFile, table_offset
from overlaybd.errors import CorruptLayer
from overlaybd.index import ZERO, Index
from overlaybd.source import Source, write_fully

SECTOR = 512
HEADER_BYTES = 4096
ENTRY_BYTES = 16
MAX_ENTRIES = 1 << 25
MAX_DISK_BYTES = 1 << 50

MAGIC = b"LSMT\0\1\2\0" + bytes.fromhex("657e63d29444084ca2d2c8ec4fcfae8a")
# magic, length of this struct, flags, index offset, entries, disk size, UUID, parent's UUID, version,
# sub-version, free text
HEADER = struct.Struct("<24sIIQQQ37s37s2xBB256s")
IS_HEADER = 0x1
IS_DATA = 0x2
IS_SEALED = 0x4
IS_SPARSE = 0x10
VERSION = 1

# An entry is two words: sector (50 bits) and length (14); file sector (55), zero range (1) and 8 unused.
SECTOR_BITS = 50
FILLER_SECTOR = (1 << SECTOR_BITS) - 1
FILLER = struct.pack("<QQ", FILLER_SECTOR, 0)
ZERO_BIT = 1 << 55

# The format has no checksum, and a flipped bit in an index would move data unnoticed. Ours goes in the
# trailer's free text, which other readers ignore.
CHECKSUM_TEXT = b"index-crc32="
# Where the table of the data's checksums starts. It follows the first text's NUL, as the readers that know
# only the index's checksum compare all that comes before.
TABLE_TEXT = b"\0data-crc32c-at="
_TABLE_AT = re.compile(re.escape(TABLE_TEXT) + rb"([0-9a-f]{16})")


@dataclass(frozen=True)
class Header:
    """A header or a trailer: they have one layout."""

    flags: int
    size: int
    uuid: str = ""
    index_offset: int = 0
    entries: int = 0
    text: bytes = b""
    # 0 if the data has no checksums.
    table_at: int = 0

    def encode(self) -> bytes:
        fields = (self.flags, self.index_offset, self.entries, self.size, self.uuid.encode())
        text = self.text + (b"%s%016x" % (TABLE_TEXT, self.table_at) if self.table_at else b"")
        return HEADER.pack(MAGIC, HEADER.size, *fields, b"", VERSION, 1, text).ljust(HEADER_BYTES, b"\0")

    @classmethod
    def read(cls, source: Source, offset: int, what: str) -> "Header":
        if offset < 0 or offset + HEADER_BYTES > source.size:
            raise CorruptLayer(f"it is too short to have a {what}")
        fields = HEADER.unpack(source.pread(offset, HEADER.size))
        magic, _, flags, index_offset, entries, size, uuid, _, _, _, text = fields
        if magic != MAGIC:
            raise CorruptLayer(f"it has no LSMT {what}")
        if size > MAX_DISK_BYTES:
            raise CorruptLayer(f"its {what} names a disk of {size} bytes")
        name = uuid.partition(b"\0")[0].decode(errors="replace").lower()
        table_at = int(found[1], 16) if (found := _TABLE_AT.search(text)) else 0
        return cls(flags, size, name, index_offset, entries, text.partition(b"\0")[0], table_at)


def check_size(size: int) -> None:
    if not 0 <= size <= MAX_DISK_BYTES or size % SECTOR:
        raise ValueError(f"a disk's size must be a multiple of {SECTOR} up to 1 PiB, and {size} is not")


def encode_entries(index: Index) -> bytes:
    """No extent may be longer than 16383 sectors."""
    words = np.empty((len(index), 2), "<i8")
    words[:, 0] = index.starts // SECTOR | (index.ends - index.starts) // SECTOR << SECTOR_BITS
    # Upstream wants even a zero range to point between the header and the index.
    words[:, 1] = np.where(index.positions < 0, ZERO_BIT | HEADER_BYTES // SECTOR, index.positions // SECTOR)
    return words.tobytes()


def decode_entries(data: bytes, data_end: int) -> Index:
    """In the order that they are stored, without filler."""
    words = np.frombuffer(data, "<i8").reshape(-1, 2)
    words = words[words[:, 0] & FILLER_SECTOR != FILLER_SECTOR]
    starts = words[:, 0] & FILLER_SECTOR
    lengths = words[:, 0] >> SECTOR_BITS & (1 << 64 - SECTOR_BITS) - 1
    sectors = words[:, 1] & ZERO_BIT - 1
    zero = words[:, 1] & ZERO_BIT != 0
    outside = (sectors < HEADER_BYTES // SECTOR) | (sectors + lengths > data_end // SECTOR)
    if (outside & ~zero | (lengths == 0)).any():
        raise CorruptLayer("its index points outside its data")
    return Index(starts * SECTOR, (starts + lengths) * SECTOR, np.where(zero, ZERO, sectors * SECTOR))


def read_sealed(source: Source) -> tuple[Header, Index]:
    """The trailer and the index. The header says nothing more: sealing in place may leave it as it was."""
    if not Header.read(source, 0, "header").flags & IS_HEADER:
        raise CorruptLayer("it starts with a trailer")
    trailer_offset = source.size - HEADER_BYTES
    trailer = Header.read(source, trailer_offset, "trailer")
    if trailer.flags & (IS_HEADER | IS_DATA | IS_SEALED) != IS_DATA | IS_SEALED:
        raise CorruptLayer("it is not sealed")
    length = trailer.entries * ENTRY_BYTES
    if trailer.entries > MAX_ENTRIES or not HEADER_BYTES <= trailer.index_offset <= trailer_offset - length:
        raise CorruptLayer("its index does not fit in it")
    entries = source.pread(trailer.index_offset, length)
    if trailer.text.startswith(CHECKSUM_TEXT) and trailer.text != _checksum(entries):
        raise CorruptLayer("its index does not match its checksum")
    if trailer.table_at and trailer.index_offset != _table_end(trailer.table_at):
        raise CorruptLayer("its table of checksums does not fit its data")
    index = decode_entries(entries, trailer.table_at or trailer.index_offset)
    if (index.starts[1:] < index.ends[:-1]).any():
        raise CorruptLayer("its index is out of order")
    return trailer, index


def read_log(data: Source, log: Source) -> tuple[Header, Index]:
    """The header of a writable layer, and the entries of its index file: later ones override earlier ones."""
    header, log_header = Header.read(data, 0, "header"), Header.read(log, 0, "index header")
    if header.flags & (IS_HEADER | IS_DATA | IS_SEALED | IS_SPARSE) != IS_HEADER | IS_DATA:
        raise CorruptLayer("it is not a writable layer with an index file")
    if log_header.flags & IS_DATA or (log_header.uuid, log_header.size) != (header.uuid, header.size):
        raise CorruptLayer("its index file is another layer's")
    length = log.size - HEADER_BYTES
    if length % ENTRY_BYTES or length > MAX_ENTRIES * ENTRY_BYTES:
        raise CorruptLayer("its index file does not hold whole entries")
    return header, decode_entries(log.pread(HEADER_BYTES, length), data.size)


def write_seal(file: CheckedFile, index: Index, size: int, uuid: str) -> int:
    """Writes all but the data, and returns the file's length."""
    if len(index) > MAX_ENTRIES:
        raise ValueError(f"a layer holds at most {MAX_ENTRIES} extents, and this one has {len(index)}")
    entries = encode_entries(index) + FILLER * (-len(index) % (HEADER_BYTES // ENTRY_BYTES))
    count = len(entries) // ENTRY_BYTES
    index_offset = _table_end(file.end)
    trailer = Header(IS_DATA | IS_SEALED, size, uuid, index_offset, count, _checksum(entries), file.end)
    padding = bytes(-len(file.table) % PAGE)
    write_fully(file.fd, file.end, b"".join((file.table, padding, entries, trailer.encode())))
    write_fully(file.fd, 0, Header(IS_HEADER | IS_DATA, size, uuid).encode())
    return index_offset + len(entries) + HEADER_BYTES


def _table_end(table_at: int) -> int:
    length = table_offset(table_at)
    return table_at + length + -length % PAGE


def _checksum(entries: bytes) -> bytes:
    return b"%s%08x" % (CHECKSUM_TEXT, zlib.crc32(entries))
