"""Sending a runtime's state as its difference from an ancestor's, and putting it together again."""

import asyncio
import contextlib
from pathlib import Path

from cachetools import LRUCache

from aenv_core import blobs
from aenv_core.errors import AenvError, Corrupt
from aenv_core.v1.store_pb2 import Blob, Digests, MachineState
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_nodelet.layers import pages
from aenv_nodelet.layers.cache import Cache
from aenv_nodelet.layers.remote import START_WAIT_SECONDS, Remote, RemoteSource
from overlaybd import CorruptLayer, FileSource, zfile

MAX_ANCESTORS = 16
MAX_REMEMBERED = 16384
# Enough for 8 GiB of pages. Other hashes are read back from their blobs.
MAX_HASH_BYTES = 32 << 20


def descend(machine: MachineState, state_id: str) -> None:
    """Makes `machine` describe a guest that runs on from that state."""
    for field in ("id", "state", "pages"):
        machine.ClearField(field)
    if state_id:
        machine.ancestors[:] = [*machine.ancestors, state_id][-MAX_ANCESTORS:]


async def upload_draft(store: StoreStub, draft: Path) -> Blob:
    """Sends a ZFile. If the file is whole afterwards, the digest was taken of whole bytes."""
    blob = await blobs.upload(store, draft)
    try:
        await asyncio.to_thread(lambda: zfile.ZFile(FileSource(draft)).verify())
    except CorruptLayer as error:
        raise Corrupt(f"the node's disk damaged a compressed copy on its way to the store: {error}") from None
    return blob


class States:
    def __init__(self, store: StoreStub, cache: Cache, timeout: float, deadline_scale: float) -> None:
        self._store = store
        self._cache = cache
        self._timeout = timeout
        self._patience = START_WAIT_SECONDS * deadline_scale
        # By a state's id: blobs that have many of its pages.
        self._bases: LRUCache[str, list[Blob]] = LRUCache(MAX_REMEMBERED)
        self._hashes: LRUCache[str, bytes] = LRUCache(MAX_HASH_BYTES, _weight)

    def note(self, machine: MachineState) -> None:
        """Lets the descendants of a published state be compared with it."""
        if machine.state.digest:
            self._set_basis(machine.id, [*machine.pages, machine.state])

    async def upload(self, machine: MachineState) -> list[Blob]:
        """Returns the earlier blobs that the state needs, and last its own."""
        earlier = await self._basis(machine)
        with self._cache.lease() as lease:
            draft, folder = lease.add(self._cache.draft()), self._cache.state(machine.id)
            used, hashes = await asyncio.to_thread(pages.pack, folder, [table for _, table in earlier], draft)
            # After the state was read, as damage that came before would otherwise pass.
            await self._cache.verify_state(folder)
            own = await upload_draft(self._store, draft)
        self._hashes[own.digest] = hashes
        result = [*(earlier[number][0] for number in used), own]
        self._set_basis(machine.id, result)
        # The origin of a fork is never published, so its children are compared with the first that is.
        for ancestor in machine.ancestors:
            if ancestor not in self._bases:
                self._set_basis(ancestor, result)
        return result

    def unpack(self, machine: MachineState, folder: Path) -> None:
        """Blocks while the blobs are loaded."""
        pages.unpack([self.source(blob) for blob in (*machine.pages, machine.state)], folder)

    def source(self, blob: Blob) -> RemoteSource:
        return RemoteSource(self._cache.layers, Remote(blob.digest, blob.size), self._patience)

    async def _basis(self, machine: MachineState) -> list[tuple[Blob, bytes]]:
        """The nearest ancestor's blobs that the repository still has, and their pages' hashes."""
        if not (known := next(filter(None, map(self._bases.get, reversed(machine.ancestors))), None)):
            return []
        asked = Digests(digests=[blob.digest for blob in known])
        gone = (await self._store.FindMissingBlobs(asked, timeout=self._timeout)).digests
        found = []
        for blob in (blob for blob in known if blob.digest not in gone):
            # Without one, the new blob is just larger.
            with contextlib.suppress(AenvError, CorruptLayer):
                if (hashes := self._hashes.get(blob.digest)) is None:
                    hashes = await asyncio.to_thread(pages.read_hashes, self.source(blob))
                self._hashes[blob.digest] = hashes
                found.append((blob, hashes))
        return found

    def _set_basis(self, state_id: str, basis: list[Blob]) -> None:
        # Copies, as a part of a message keeps the whole of it in memory.
        self._bases[state_id] = [Blob(digest=blob.digest, size=blob.size) for blob in basis]


def _weight(hashes: bytes) -> int:
    return min(max(len(hashes), MAX_HASH_BYTES // MAX_REMEMBERED), MAX_HASH_BYTES)
