"""The repository as an origin. Whoever sends a chunk, it is held to the hash that the store has for it."""

import asyncio
import hashlib
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachetools import LRUCache

from aenv_core.errors import Corrupt, Unsupported
from aenv_core.tasks import SingleFlight, Tasks
from aenv_core.v1.store_pb2 import Digest, ReadBlobRequest
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_nodelet.layers.loader.fetching import CHUNK
from aenv_nodelet.layers.remote import Remote

if TYPE_CHECKING:
    from aenv_nodelet.layers.loader.peers import Peer, Peers

CALL_SECONDS = 30
READS_AT_ONCE = 32
HASH_BYTES = 32
# The tables that are kept: those of 512 GiB of blobs. Each counts for at least the second size.
MAX_TABLE_BYTES = 64 << 20
MIN_TABLE_BYTES = 16 << 10


@dataclass(frozen=True)
class Table:
    chunk_size: int
    hashes: bytes

    def matches(self, offset: int, data: bytes) -> bool:
        view, step = memoryview(data), self.chunk_size
        found = b"".join(hashlib.sha256(view[at : at + step]).digest() for at in range(0, len(data), step))
        return self.hashes.startswith(found, offset // step * HASH_BYTES)


def _weight(table: Table) -> int:
    return min(max(len(table.hashes), MIN_TABLE_BYTES), MAX_TABLE_BYTES // 4)


class StoreOrigin:
    def __init__(self, store: StoreStub, deadline_scale: float) -> None:
        self._store = store
        self._timeout = CALL_SECONDS * deadline_scale
        self._turns = asyncio.Semaphore(READS_AT_ONCE)
        self._tasks = Tasks()
        self._tables = LRUCache[Remote, Table](MAX_TABLE_BYTES, _weight)
        self._getting = SingleFlight[Remote, Table]()
        self.peers: Peers | None = None
        # Bytes, by who sent them.
        self.fetched: Counter[str] = Counter()

    async def read(self, remote: Remote, offset: int, length: int) -> bytes:
        if remote not in self._tables:
            self._tasks.start(self._table(remote))  # on its way beside the bytes
        async with self._turns:
            if not self.peers:
                return await self._from_store(remote, offset, length)
            end, parts = offset + length, []
            holders = await self.peers.holders(remote, range(offset // CHUNK, -(-end // CHUNK)))
            for peer, chunks in itertools.groupby(holders):
                length = min(len(list(chunks)) * CHUNK, end - offset)
                data = await self._from_peer(peer, remote, offset, length) if peer else None
                parts.append(data or await self._from_store(remote, offset, length))
                offset += length
            return b"".join(parts)

    async def _from_store(self, remote: Remote, offset: int, length: int) -> bytes:
        request = ReadBlobRequest(digest=remote.digest, offset=offset, length=length)
        data = b"".join([piece.data async for piece in self._store.ReadBlob(request, timeout=self._timeout)])
        if not await self._is_right(remote, offset, data):
            raise Corrupt(f"what the store sent of the {length} bytes at {offset} has another hash")
        self.fetched["store"] += length
        return data

    async def _from_peer(self, peer: "Peer", remote: Remote, offset: int, length: int) -> bytes | None:
        assert self.peers
        if not (data := await self.peers.read(peer, remote, offset, length)):
            return None
        if len(data) != length or not await self._is_right(remote, offset, data):
            peer.shun(f"it sent wrong bytes of blob {remote.digest}")
            return None
        self.fetched["peer"] += length
        return data

    async def _is_right(self, remote: Remote, offset: int, data: bytes) -> bool:
        table = await self._table(remote)
        return await asyncio.to_thread(table.matches, offset, data)

    async def _table(self, remote: Remote) -> Table:
        return self._tables.get(remote) or await self._getting.run(remote, lambda: self._get_table(remote))

    async def _get_table(self, remote: Remote) -> Table:
        table = await self._store.GetChunkTable(Digest(digest=remote.digest), timeout=self._timeout)
        if table.blob_size != remote.size:
            raise Corrupt(f"it has {table.blob_size} bytes, and its manifest says {remote.size}")
        if not table.chunk_size or CHUNK % table.chunk_size:
            raise Unsupported(f"it has chunks of {table.chunk_size} bytes: upgrade this node")
        self._tables[remote] = checked = Table(table.chunk_size, table.hashes)
        return checked
