"""Sending a paused sandbox's state to the store, however long that takes."""

import asyncio
from collections.abc import Awaitable, Callable

import structlog

from aenv_core.errors import AenvError
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.storage.repository import Repository

log = structlog.get_logger()

# A sandbox that is resumed within this time is spared the upload.
DELAY_SECONDS = 1
MAX_RETRY_SECONDS = 30


async def publish_paused(
    repository: Repository, record: SandboxRecord, note: Callable[[Manifest, str], Awaitable[None]]
) -> None:
    """Returns once `note` has taken the stored manifest and its digest."""
    sandbox, delay = record.sandbox, DELAY_SECONDS
    structlog.contextvars.bind_contextvars(sandbox_id=sandbox.id)
    manifest = Manifest()
    manifest.CopyFrom(record.paused)
    async with repository.backlog.counting(repository.unpublished(manifest)):
        while True:
            await asyncio.sleep(delay)
            try:
                digest = await repository.publish(manifest)
                await repository.name(f"paused/{sandbox.id}/{sandbox.status.epoch}", digest)
                await note(manifest, digest)
                return
            except (AenvError, OSError) as error:
                log.warning("cannot publish the paused state yet", error=str(error))
                delay = min(delay * 2, MAX_RETRY_SECONDS)
