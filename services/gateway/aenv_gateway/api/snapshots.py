"""Routes for snapshots."""

from aenv_core.v1 import scheduler_pb2
from aenv_gateway.api import replies, requests
from aenv_gateway.api.operations import Call, Operations

api = Operations()


@api.route("POST", "/sandboxes/{sandboxID}/snapshots", 201)
async def create(call: Call, body: requests.NewSnapshot) -> replies.Snapshot:
    """Saves a sandbox, which keeps running. The snapshot's id and names work as a `templateID`."""
    request = scheduler_pb2.CreateSnapshotRequest(
        sandbox_id=call.sandbox_id,
        name=body.name or "",
        disk_only=body.memory is False,
        idempotency_key=call.idempotency_key,
    )
    return replies.Snapshot.of(await call.make(call.scheduler.CreateSnapshot(request, timeout=call.seconds)))


@api.route("GET", "/snapshots", 200)
async def list_page(call: Call, query: requests.SnapshotFilter) -> list[replies.Snapshot]:
    """One page of snapshots, newest first. The header X-Next-Token says that there are more."""
    request = scheduler_pb2.ListSnapshotsRequest(
        sandbox_id=query.sandbox_id, name=query.name, page_size=query.limit, page_token=query.next_token
    )
    page = await call.scheduler.ListSnapshots(request, timeout=call.seconds)
    call.more_at(page.next_page_token)
    return [replies.Snapshot.of(snapshot) for snapshot in page.snapshots]


@api.route("GET", "/snapshots/{snapshotID}", 200)
async def get(call: Call) -> replies.Snapshot:
    """A snapshot, by id or name."""
    request = scheduler_pb2.SnapshotName(name=call.path("snapshotID"))
    return replies.Snapshot.of(await call.scheduler.GetSnapshot(request, timeout=call.seconds))
