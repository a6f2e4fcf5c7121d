"""Blobs, and their tables of chunk hashes. A blob exists once its table does, which is written last."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Sequence

from cachetools import LRUCache

from aenv_core.errors import Corrupt, InvalidArgument, NotFound
from aenv_core.v1.store_pb2 import Blob, ChunkTable
from aenv_store import layout
from aenv_store.backends.interface import map_in_batches
from aenv_store.rounds import Rounds

MAX_BLOB_BYTES = 512 << 30
MAX_PIECE_BYTES = 2 << 20
MAX_DIGESTS = 10_000
_CHUNKS_PER_PIECE = 4
_CACHED_TABLES = 4096
_CACHED_TABLE_BYTES = 64 << 20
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


class Blobs:
    def __init__(self, rounds: Rounds) -> None:
        self.rounds = rounds
        self._backend = rounds.backend
        # A digest has one table for ever, so no replica can make this stale.
        self._verifiers: LRUCache[str, Verifier] = LRUCache(_CACHED_TABLE_BYTES, _cache_cost)

    async def put(self, blob: Blob, pieces: AsyncIterator[bytes]) -> None:
        """Overwrites any stored copy, so sending a damaged blob again mends it."""
        key, table_key = layout.blob_key(blob.digest), layout.chunks_key(blob.digest)
        if blob.size > MAX_BLOB_BYTES:
            raise InvalidArgument(f"cannot store blob {blob.digest}: it is larger than 512 GiB")
        hasher = Hasher()

        async def checked() -> AsyncIterator[bytes]:
            size, hashing = 0, asyncio.ensure_future(asyncio.sleep(0))
            async for data in pieces:
                if len(data) > MAX_PIECE_BYTES:
                    raise InvalidArgument(f"cannot store blob {blob.digest}: a piece is larger than 2 MiB")
                # A piece is hashed while it is written and the next one arrives.
                await hashing
                hashing = asyncio.ensure_future(asyncio.to_thread(hasher.update, data))
                if (size := size + len(data)) > blob.size:
                    break
                yield data
            await hashing
            if hasher.blob() != blob:
                raise Corrupt(f"cannot store blob {blob.digest}: what arrived has another digest or size")
            # Only now, as an upload may last longer than the grace.
            await self.rounds.protect([blob.digest])

        await self._backend.put_stream(key, blob.size, checked())
        table = await asyncio.to_thread(lambda: layout.seal(table_key, hasher.table().SerializeToString()))
        await self._backend.put(table_key, table)

    async def sizes(self, digests: Sequence[str]) -> list[int | None]:
        """None for each blob that the repository lacks."""
        if len(digests) > MAX_DIGESTS:
            raise InvalidArgument(f"cannot look up {len(digests)} blobs at once: the most is {MAX_DIGESTS}")

        async def size(digest: str) -> int | None:
            if await self._backend.size(layout.chunks_key(digest)) is None:
                return None
            return await self._backend.size(layout.blob_key(digest))

        return await map_in_batches(size, digests)

    async def table(self, digest: str) -> ChunkTable:
        key = layout.chunks_key(digest)
        if (data := await self._backend.get(key)) is None:
            raise NotFound(f"the repository has no blob {digest}")
        return await asyncio.to_thread(lambda: ChunkTable.FromString(layout.unseal(key, data)))

    async def read(self, digest: str, offset: int, length: int) -> AsyncGenerator[bytes, None]:
        """Reads whole chunks, so as to verify them, and yields the part that was asked for."""
        verifier = await self._verifier(digest)
        size, chunk = verifier.blob_size, verifier.chunk_size
        end = offset + length if length else size
        if not offset <= end <= size:
            raise InvalidArgument(f"cannot read {length} bytes at {offset} of blob {digest}: it has {size}")
        if offset == end:
            return
        position, stop = offset - offset % chunk, min(end + -end % chunk, size)
        stream = self._backend.read(layout.blob_key(digest), position, stop, chunk * _CHUNKS_PER_PIECE)
        async with contextlib.aclosing(stream):
            async for data in stream:
                if (damage := await asyncio.to_thread(verifier.first_damage, position, data)) is not None:
                    raise Corrupt(f"blob {digest} is damaged in the repository, in the chunk at {damage}")
                yield data[max(offset - position, 0) : end - position]
                position += len(data)
        if position < stop:
            await self.table(digest)  # NotFound, if the blob was deleted since its table was cached
            raise Corrupt(f"blob {digest} is damaged in the repository: it has no bytes from {position} on")

    async def _verifier(self, digest: str) -> Verifier:
        if digest not in self._verifiers:
            self._verifiers[digest] = Verifier(await self.table(digest))
        return self._verifiers[digest]


def _cache_cost(verifier: Verifier) -> int:
    """A minimum cost bounds the number of tables too. The largest blob's table fills the cache exactly."""
    return max(len(verifier.hashes), _CACHED_TABLE_BYTES // _CACHED_TABLES)
