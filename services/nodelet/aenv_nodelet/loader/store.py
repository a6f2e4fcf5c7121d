"""The repository as an origin. Whoever sends a chunk, it is held to the hash that the store has for it."""

import asyncio
import hashlib
import itertools
from collections import Counter, OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from aenv_core.errors import Corrupt, Unsupported
from aenv_core.tasks import Tasks
from aenv_core.v1.store_pb2 import Digest, ReadBlobRequest
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_nodelet.disks.remote import Remote
from aenv_nodelet.loader.fetching import CHUNK

if TYPE_CHECKING:
    from aenv_nodelet.loader.peers import Peer, Peers

CALL_SECONDS = 30
READS_AT_ONCE = 32
HASH_BYTES = 32
# The tables that are kept are those of this many blobs, and of blobs of this size together.
MAX_TABLES = 4096
MAX_TABLED_BYTES = 512 << 30


@dataclass(frozen=True)
class Table:
    chunk_size: int
    hashes: bytes

    def matches(self, offset: int, data: bytes) -> bool:
        view, step = memoryview(data), self.chunk_size
        found = b"".join(hashlib.sha256(view[at : at + step]).digest() for at in range(0, len(data), step))
        return self.hashes.startswith(found, offset // step * HASH_BYTES)


class StoreOrigin:
    def __init__(self, store: StoreStub, deadline_scale: float) -> None:
        self._store = store
        self._timeout = CALL_SECONDS * deadline_scale
        self._turns = asyncio.Semaphore(READS_AT_ONCE)
        self._tasks = Tasks()
        self._tables: OrderedDict[Remote, asyncio.Task[Table]] = OrderedDict()
        self.peers: Peers | None = None
        # Bytes, by who sent them.
        self.fetched: Counter[str] = Counter()

    async def read(self, remote: Remote, offset: int, length: int) -> bytes:
        self._table(remote)  # on its way beside the bytes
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
        table = await asyncio.shield(self._table(remote))
        return await asyncio.to_thread(table.matches, offset, data)

    def _table(self, remote: Remote) -> asyncio.Task[Table]:
        task = self._tables.pop(remote, None)
        if task is None or (task.done() and task.exception()):
            task = self._tasks.start(self._get_table(remote))
            size = sum(other.size for other in self._tables)
            while len(self._tables) >= MAX_TABLES or size > MAX_TABLED_BYTES:
                size -= self._tables.popitem(last=False)[0].size
        self._tables[remote] = task
        return task

    async def _get_table(self, remote: Remote) -> Table:
        table = await self._store.GetChunkTable(Digest(digest=remote.digest), timeout=self._timeout)
        if table.blob_size != remote.size:
            raise Corrupt(f"it has {table.blob_size} bytes, and its manifest says {remote.size}")
        if not table.chunk_size or CHUNK % table.chunk_size:
            raise Unsupported(f"it has chunks of {table.chunk_size} bytes: upgrade this node")
        return Table(table.chunk_size, table.hashes)
