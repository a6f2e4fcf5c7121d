"""Checkpoints: snapshots that only this node has so far.

The node stores and names each by itself, so that none depends on a scheduler. Until then a record lets the
next nodelet carry on.
"""

import asyncio
import contextlib
import re
import time
from dataclasses import dataclass, field
from pathlib import Path

import structlog
from google.protobuf.message import DecodeError

from aenv_core.errors import AenvError, InvalidArgument, NotFound, Unsupported
from aenv_core.files import write_atomically
from aenv_core.tasks import Tasks, set_or_timeout
from aenv_core.v1.nodelet_pb2 import TakeCheckpointRequest
from aenv_core.v1.record_pb2 import CheckpointRecord
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.layers.cache import Cache, Damaged, Lease
from aenv_nodelet.layers.repository import MAX_RETRY_SECONDS, Repository
from aenv_nodelet.warm.pool import WarmPool

log = structlog.get_logger()

FORMAT_VERSION = 1
_ID = re.compile(r"[a-z0-9]{1,64}")


@dataclass
class _Checkpoint:
    record: CheckpointRecord
    lease: Lease
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    storing: asyncio.Task[None] = field(init=False)
    # Held while its refs are written. A write that was cancelled could land after a deletion.
    naming: asyncio.Lock = field(default_factory=asyncio.Lock)


class Checkpoints:
    def __init__(self, folder: Path, cache: Cache, repository: Repository, pool: WarmPool) -> None:
        folder.mkdir(exist_ok=True, mode=0o700)
        self._folder = folder
        self._cache = cache
        self._repository = repository
        self._pool = pool
        self._held: dict[str, _Checkpoint] = {}
        self._tasks = Tasks()

    @property
    def manifests(self) -> list[Manifest]:
        return [held.record.manifest for held in self._held.values()]

    def recover(self, *, files_are_whole: bool) -> None:
        for path in self._folder.iterdir():
            record = CheckpointRecord()
            if files_are_whole and _ID.fullmatch(path.name):
                with contextlib.suppress(DecodeError):
                    record = CheckpointRecord.FromString(path.read_bytes())
            if record.format_version > FORMAT_VERSION:
                raise Unsupported(f"{path} has format {record.format_version}: it needs a newer aenv")
            if record.refs:
                self._hold(path.name, record)
            else:
                path.unlink()

    def add(self, order: TakeCheckpointRequest, manifest: Manifest) -> None:
        """The caller has a lease on the manifest's parts."""
        if not _ID.fullmatch(order.id) or order.id in self._held:
            raise InvalidArgument(f"{order.id[:80]!r} is not the id of a new checkpoint")
        store_at = time.time() + order.store_after_seconds
        record = CheckpointRecord(
            format_version=FORMAT_VERSION, manifest=manifest, refs=order.refs, store_at=store_at
        )
        try:
            write_atomically(self._folder / order.id, record.SerializeToString())
        except OSError as error:
            raise AenvError(f"cannot record the checkpoint: {error.strerror}") from None
        self._hold(order.id, record)

    async def find(self, checkpoint_id: str) -> Manifest:
        """It may have been stored while the request was on its way. The result is shared."""
        if held := self._held.get(checkpoint_id):
            return held.record.manifest
        if stored := await self._repository.resolve(f"snapshots/{checkpoint_id}"):
            return stored
        raise NotFound(f"the snapshot {checkpoint_id} was not found")

    def hurry(self) -> None:
        for held in self._held.values():
            held.wanted.set()

    async def store(self, checkpoint_id: str) -> None:
        if held := self._held.get(checkpoint_id):
            held.wanted.set()
            await asyncio.wait([held.storing])

    async def drop(self, checkpoint_id: str) -> None:
        if held := self._held.get(checkpoint_id):
            async with held.naming:
                held.storing.cancel()
                self._pool.forget(held.record.manifest)
                self._release(checkpoint_id)

    async def close(self) -> None:
        await self._tasks.cancel()

    def _hold(self, checkpoint_id: str, record: CheckpointRecord) -> None:
        held = self._held[checkpoint_id] = _Checkpoint(record, self._cache.lease(record.manifest))
        held.storing = self._tasks.spawn(self._store_in_time(checkpoint_id, held))

    def _release(self, checkpoint_id: str) -> None:
        (self._folder / checkpoint_id).unlink(missing_ok=True)
        if held := self._held.pop(checkpoint_id, None):
            held.lease.release()

    async def _store_in_time(self, checkpoint_id: str, held: _Checkpoint) -> None:
        repository, delay = self._repository, 1
        async with repository.backlog.counting(repository.unpublished(held.record.manifest)):
            await set_or_timeout(held.wanted, held.record.store_at - time.time())
            while checkpoint_id in self._held:
                try:
                    await self._store_once(checkpoint_id, held)
                except Damaged as damage:
                    log.error("a checkpoint is lost", id=checkpoint_id, cause=str(damage))
                    self._release(checkpoint_id)
                except (AenvError, OSError) as error:
                    log.warning("cannot publish yet", id=checkpoint_id, error=str(error))
                    await asyncio.sleep(delay := min(2 * delay, MAX_RETRY_SECONDS))

    async def _store_once(self, checkpoint_id: str, held: _Checkpoint) -> None:
        manifest = Manifest()
        manifest.CopyFrom(held.record.manifest)
        digest = await self._repository.publish(manifest)
        async with held.naming:
            for ref in held.record.refs:
                await self._repository.name(ref.name, digest, labels=ref.labels)
            self._cache.keep(held.lease.parts)
            self._release(checkpoint_id)
