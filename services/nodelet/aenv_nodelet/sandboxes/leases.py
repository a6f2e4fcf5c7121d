"""Keeping in the repository what this node's guests, and its paused sandboxes that are not durable, stand on.

Their template or snapshot may be deleted at any time. The store's grace covers them until the next renewal.
"""

import asyncio
import contextlib
from pathlib import Path

import structlog

from aenv_core.blobs import digests_in
from aenv_core.config import Settings
from aenv_core.errors import AenvError
from aenv_core.v1.collection_pb2 import NodeLease
from aenv_core.v1.collection_pb2_grpc import CollectionStub
from aenv_nodelet.sandboxes.roster import Roster

log = structlog.get_logger()

RENEWALS_PER_GRACE = 10
CALL_SECONDS = 5


async def renew_forever(store: CollectionStub, roster: Roster, guests: Path, settings: Settings) -> None:
    """`guests` holds a record of each guest, be it a sandbox's or not. Renews once more when cancelled."""

    async def renew() -> None:
        waiting = [one.record for one in roster.sandboxes.values() if not one.status.durable_manifest]
        digests = digests_in(b"\n".join(record.paused.SerializeToString() for record in waiting))
        try:
            digests |= await asyncio.to_thread(_under_guests, guests)
            lease = NodeLease(node_id=settings.node.id, digests=digests)
            await store.PutLease(lease, timeout=CALL_SECONDS * settings.deadline_scale)
        except (AenvError, OSError) as error:
            log.warning("cannot renew the node's lease", error=str(error))

    try:
        while True:
            await renew()
            await asyncio.sleep(settings.store.grace_seconds / RENEWALS_PER_GRACE)
    finally:
        await renew()


def _under_guests(folder: Path) -> set[str]:
    digests: set[str] = set()
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            digests |= digests_in(path.read_bytes())
    return digests
