"""A blob's table of chunk hashes: making one from a stream, and checking a range against it."""

import hashlib

from aenv_core.v1.store_pb2 import Blob, ChunkTable

CHUNK_BYTES = 256 << 10
_HASH_BYTES = 32


class Hasher:
    """Takes a blob in pieces of any size."""

    def __init__(self) -> None:
        self.size = 0
        self._whole = hashlib.sha256()
        self._chunk = hashlib.sha256()
        self._hashes = bytearray()

    def update(self, data: bytes) -> None:
        self._whole.update(data)
        rest = memoryview(data)
        while part := rest[: CHUNK_BYTES - self.size % CHUNK_BYTES]:
            self._chunk.update(part)
            self.size += len(part)
            rest = rest[len(part) :]
            if self.size % CHUNK_BYTES == 0:
                self._hashes += self._chunk.digest()
                self._chunk = hashlib.sha256()

    def blob(self) -> Blob:
        return Blob(digest=f"sha256:{self._whole.hexdigest()}", size=self.size)

    def table(self) -> ChunkTable:
        last = self._chunk.digest() if self.size % CHUNK_BYTES else b""
        return ChunkTable(blob_size=self.size, chunk_size=CHUNK_BYTES, hashes=bytes(self._hashes) + last)


class Verifier:
    def __init__(self, table: ChunkTable) -> None:
        self.blob_size = table.blob_size
        self.chunk_size = table.chunk_size
        self.hashes = table.hashes  # read once, as each access to the field copies it

    def first_damage(self, offset: int, data: bytes) -> int | None:
        """The offset of the first wrong chunk of `data`, which starts at a chunk's edge."""
        for start in range(0, len(data), self.chunk_size):
            place = (offset + start) // self.chunk_size * _HASH_BYTES
            found = hashlib.sha256(memoryview(data)[start : start + self.chunk_size]).digest()
            if found != self.hashes[place : place + _HASH_BYTES]:
                return offset + start
        return None
