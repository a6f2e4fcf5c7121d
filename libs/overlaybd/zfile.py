"""ZFile: `header | blocks | their lengths | trailer`. Each block is compressed alone, for random access."""

import itertools
import struct
from array import array
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import crc32c
import lz4.block
import numpy as np
import zstandard

from overlaybd.errors import CorruptLayer
from overlaybd.source import Source, new_file, write_fully

MAGIC = b"ZFile\0\1\0tuji.yyf@Alibaba"
HEADER_BYTES = 512
HEADER = struct.Struct("<24sIIQQQQI4xIBxB5xIB7x")
CHECKSUM_AT = 28
IS_HEADER = 0x1
IS_DATA = 0x2
IS_SEALED = 0x4
HEADER_IS_FINAL = 0x8
HAS_CHECKSUMS = 0x10
LZ4 = 1
ZSTD = 2
BLOCK_SEED = 100007
# Upstream reads through a 64 KiB buffer, which a 64 KiB block of random bytes would overflow.
WRITABLE_BLOCK_SIZES = (4096, 8192, 16384, 32768)
READABLE_BLOCK_SIZES = (*WRITABLE_BLOCK_SIZES, 65536)
MAX_BLOCKS = 1 << 26
CHUNK = 1 << 20
SAMPLES = 256


class Header(NamedTuple):
    """A header or a trailer. In old files the unused flags and the padding hold junk."""

    magic: bytes
    length: int
    checksum: int
    flags: int
    table_offset: int
    blocks: int
    size: int
    table_checksum: int
    block_size: int
    codec: int
    uses_dictionary: int
    dictionary_bytes: int
    blocks_have_checksums: int

    def encode(self) -> bytes:
        data = bytearray(HEADER.pack(*self._replace(checksum=0)).ljust(HEADER_BYTES, b"\0"))
        struct.pack_into("<I", data, CHECKSUM_AT, checksum(data))
        return bytes(data)


class ZFile:
    """The uncompressed bytes, as a `Source`."""

    def __init__(self, source: Source) -> None:
        self._source = source
        trailer = _read_trailer(source)
        self.size = trailer.size
        self._block_size = trailer.block_size
        self.checked = bool(trailer.blocks_have_checksums)
        self._decompress = _lz4_block if trailer.codec == LZ4 else _zstd_blocks()
        table = source.pread(trailer.table_offset, 4 * trailer.blocks)
        if trailer.flags & HAS_CHECKSUMS and checksum(table) != trailer.table_checksum:
            raise CorruptLayer("its table of blocks does not match its checksum")
        lengths = np.frombuffer(table, "<u4")
        offsets = np.cumsum(
            np.concatenate(([HEADER_BYTES + trailer.dictionary_bytes], lengths)), dtype=np.int64
        )
        if offsets[-1] > trailer.table_offset or (lengths > 2 * self._block_size).any():
            raise CorruptLayer("its table of blocks does not fit its data")
        self._offsets = offsets.data

    def pread(self, offset: int, length: int) -> bytes:
        if offset + length > self.size:
            raise CorruptLayer(f"it ends before byte {offset + length}")
        if not length:
            return b""
        first, skip = divmod(offset, self._block_size)
        stop = (offset + length - 1) // self._block_size + 1
        offsets, base = self._offsets, self._offsets[first]
        stored = memoryview(self._source.pread(base, offsets[stop] - base))
        blocks = [
            self._block(i, stored[offsets[i] - base : offsets[i + 1] - base]) for i in range(first, stop)
        ]
        return b"".join(blocks)[skip : skip + length]

    def verify(self) -> None:
        """Holds every block to its checksum, and decompresses none."""
        for number, (start, end) in enumerate(itertools.pairwise(self._offsets)):
            self._payload(number, memoryview(self._source.pread(start, end - start)))

    def _payload(self, number: int, stored: memoryview) -> memoryview:
        if not self.checked:
            return stored
        if checksum(stored[:-4], BLOCK_SEED) != int.from_bytes(stored[-4:], "little"):
            raise CorruptLayer(f"its block {number} does not match its checksum")
        return stored[:-4]

    def _block(self, number: int, stored: memoryview) -> bytes:
        stored = self._payload(number, stored)
        size = min(self._block_size, self.size - number * self._block_size)
        try:
            data = self._decompress(stored, size)
        except (lz4.block.LZ4BlockError, zstandard.ZstdError):
            data = b""
        if len(data) != size:
            raise CorruptLayer(f"its block {number} does not decompress")
        return data


def compress(
    source: Source, target: Path, codec: Literal["lz4", "zstd"] = "lz4", block_size: int = 4096
) -> None:
    if block_size not in WRITABLE_BLOCK_SIZES:
        raise ValueError(f"a block's size must be one of {WRITABLE_BLOCK_SIZES}, and {block_size} is not")
    if source.size > MAX_BLOCKS * block_size:
        raise ValueError(f"{source.size} bytes are more than {MAX_BLOCKS} blocks of {block_size}")
    zstd = zstandard.ZstdCompressor(level=3)
    lengths, end = array("I"), HEADER_BYTES
    with new_file(target) as fd:
        for offset in range(0, source.size, CHUNK):
            chunk, stored = memoryview(source.pread(offset, min(CHUNK, source.size - offset))), bytearray()
            for start in range(0, len(chunk), block_size):
                block = chunk[start : start + block_size]
                packed = (
                    lz4.block.compress(block, store_size=False) if codec == "lz4" else zstd.compress(block)
                )
                stored += packed + checksum(packed, BLOCK_SEED).to_bytes(4, "little")
                lengths.append(len(packed) + 4)
            write_fully(fd, end, memoryview(stored))
            end += len(stored)
        table = np.array(lengths, "<u4").tobytes()
        trailer = Header(
            magic=MAGIC,
            length=HEADER.size,
            checksum=0,
            flags=IS_DATA | IS_SEALED | HAS_CHECKSUMS,
            table_offset=end,
            blocks=len(lengths),
            size=source.size,
            table_checksum=checksum(table),
            block_size=block_size,
            codec=LZ4 if codec == "lz4" else ZSTD,
            uses_dictionary=0,
            dictionary_bytes=0,
            blocks_have_checksums=1,
        )
        write_fully(fd, end, table + trailer.encode())
        write_fully(
            fd, 0, trailer._replace(flags=IS_HEADER | IS_DATA | HEADER_IS_FINAL | HAS_CHECKSUMS).encode()
        )


def estimate_ratio(source: Source, block_size: int) -> float:
    """What share of its size LZ4 would leave, judged by blocks from all over it."""
    step = max(source.size // SAMPLES // block_size, 1) * block_size
    blocks = [source.pread(at, min(block_size, source.size - at)) for at in range(0, source.size, step)]
    packed = sum(len(lz4.block.compress(block, store_size=False)) for block in blocks)
    return packed / max(sum(map(len, blocks)), 1)


def is_zfile(source: Source) -> bool:
    return source.size >= len(MAGIC) and source.pread(0, len(MAGIC)) == MAGIC


def checksum(data: bytes | bytearray | memoryview, seed: int = 0) -> int:
    """CRC32C without the usual inversion at the start and the end."""
    return crc32c.crc32c(data, seed ^ 0xFFFFFFFF) ^ 0xFFFFFFFF


def _read_trailer(source: Source) -> Header:
    offset = source.size - HEADER_BYTES
    if offset < HEADER_BYTES:
        raise CorruptLayer("it is too short to have a ZFile trailer")
    data = source.pread(offset, HEADER_BYTES)
    trailer = Header(*HEADER.unpack_from(data))
    if trailer.magic != MAGIC or trailer.flags & (IS_HEADER | IS_DATA | IS_SEALED) != IS_DATA | IS_SEALED:
        raise CorruptLayer("it has no ZFile trailer")
    blanked = data[:CHECKSUM_AT] + bytes(4) + data[CHECKSUM_AT + 4 :]
    if trailer.flags & HAS_CHECKSUMS and checksum(blanked) != trailer.checksum:
        raise CorruptLayer("its ZFile trailer does not match its checksum")
    if trailer.codec not in (LZ4, ZSTD) or trailer.uses_dictionary:
        raise CorruptLayer("it is compressed with neither plain LZ4 nor plain zstd")
    if trailer.block_size not in READABLE_BLOCK_SIZES:
        raise CorruptLayer(f"it has blocks of {trailer.block_size} bytes")
    if trailer.blocks != -(-trailer.size // trailer.block_size) or trailer.blocks > MAX_BLOCKS:
        raise CorruptLayer(f"it has {trailer.blocks} blocks for {trailer.size} bytes")
    if trailer.table_offset + 4 * trailer.blocks > offset:
        raise CorruptLayer("its table of blocks does not fit in it")
    return trailer


def _lz4_block(stored: memoryview, size: int) -> bytes:
    return bytes(lz4.block.decompress(stored, uncompressed_size=size))


def _zstd_blocks() -> Callable[[memoryview, int], bytes]:
    context = zstandard.ZstdDecompressor()

    def decompress(stored: memoryview, size: int) -> bytes:
        # The library allocates whatever size a frame names, and heeds the limit only if it names none.
        if zstandard.frame_content_size(stored) not in (size, -1):
            return b""
        return context.decompress(stored, max_output_size=size)

    return decompress
