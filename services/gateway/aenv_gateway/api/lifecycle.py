"""Routes that pause, resume, fork, roll back and snapshot."""

import asyncio

from aenv_core.errors import AenvError, Unsupported, WrongState
from aenv_core.guest import ENVD_PORT
from aenv_core.v1 import sandbox_pb2, scheduler_pb2
from aenv_gateway.api import replies, requests
from aenv_gateway.api.operations import Call, Operations
from aenv_gateway.api.sandboxes import OLD_TIMEOUT_SECONDS, fetch, hand_out
from aenv_gateway.errors import HttpError
from aenv_gateway.proxy.directory import Route

api = Operations()

_HEALTH_SECONDS = 5
_EXPIRY = {
    None: sandbox_pb2.EXPIRY_UNSPECIFIED,
    True: sandbox_pb2.EXPIRY_PAUSE,
    False: sandbox_pb2.EXPIRY_KILL,
}


@api.route("POST", "/sandboxes/{sandboxID}/pause", 204)
async def pause(call: Call, body: requests.Pause) -> None:
    """Freezes a sandbox. 409 means that it is paused already, or with `durable` that it cannot be saved."""
    if body.require_healthy_guest:
        await _require_health(call, Route.of(await fetch(call)))
    request = scheduler_pb2.PauseSandboxRequest(
        sandbox_id=call.sandbox_id, disk_only=body.memory is False, durable=bool(body.durable)
    )
    try:
        call.backend.directory.remember(await call.scheduler.PauseSandbox(request, timeout=call.seconds))
    except WrongState as error:
        # The SDKs take any 409 for success, so it must be true.
        if not body.durable and (await fetch(call)).status.state != sandbox_pb2.SANDBOX_STATE_PAUSED:
            raise HttpError(503, str(error)) from None
        raise


async def _require_health(call: Call, route: Route) -> None:
    if not route.running:
        return
    try:
        async with asyncio.timeout(_HEALTH_SECONDS * call.backend.deadline_scale):
            tunnel = await call.backend.tunnels.open(route, ENVD_PORT, wake=False)
            try:
                tunnel.write(b"GET /health HTTP/1.1\r\nhost: envd\r\n\r\n")
                if (await tunnel.read()).startswith(b"HTTP/1.1 2"):
                    return
            finally:
                tunnel.close()
    except (AenvError, TimeoutError):
        pass
    raise HttpError(
        503,
        f"cannot pause sandbox {route.sandbox_id}: its envd does not answer",
        error_code="sandbox_snapshot_guest_agent_unresponsive",
    )


@api.route("POST", "/v2/sandboxes/{sandboxID}/connect", 200, 201)
@api.route("POST", "/sandboxes/{sandboxID}/connect", 200, 201)
async def connect(call: Call, body: requests.Connect) -> replies.Sandbox:
    """Resumes a paused sandbox (201), or extends a running one's life (200). `timeout` defaults to 300."""
    return await _resume(call, body, scheduler_pb2.ResumeSandboxRequest(timeout_seconds=body.timeout))


@api.route("POST", "/sandboxes/{sandboxID}/resume", 201)
async def resume(call: Call, body: requests.Resume) -> replies.Sandbox:
    """Resumes a paused sandbox. 409 means that it runs already. `timeout` defaults to 15."""
    request = scheduler_pb2.ResumeSandboxRequest(
        timeout_seconds=OLD_TIMEOUT_SECONDS if body.timeout is None else body.timeout,
        must_be_paused=True,
        on_expiry=_EXPIRY[body.auto_pause],
    )
    return await _resume(call, body, request)


async def _resume(
    call: Call, body: requests.Connect, request: scheduler_pb2.ResumeSandboxRequest
) -> replies.Sandbox:
    if body.cpu_count or body.memory_mb:
        size = (await fetch(call)).spec.resources
        if body.cpu_count not in (None, size.cpu_count) or body.memory_mb not in (None, size.memory_mib):
            raise Unsupported(
                f"aenv does not resize sandboxes, and this one has cpuCount {size.cpu_count} and memoryMB "
                f"{size.memory_mib}: take a snapshot without memory, and start a new sandbox from that"
            )
    request.sandbox_id = call.sandbox_id
    request.reboot = body.memory is False
    response = await call.scheduler.ResumeSandbox(request, timeout=call.seconds)
    call.status = 201 if response.resumed else 200
    return hand_out(call, response.sandbox)


@api.route("POST", "/sandboxes/{sandboxID}/fork", 201)
async def fork(call: Call, body: requests.Fork) -> list[replies.ForkResult]:
    """Copies a running sandbox, with its memory, `count` times. Each child succeeds or fails on its own."""
    request = scheduler_pb2.ForkSandboxRequest(
        sandbox_id=call.sandbox_id,
        count=body.count or len(body.children or ()) or 1,
        timeout_seconds=body.timeout,
        idempotency_key=call.idempotency_key,
        spread=bool(body.spread),
        metadata=body.metadata,
        env=body.env_vars,
    )
    for own in body.children or ():
        request.children.add(metadata=own.metadata, env=own.env_vars)
    results = []
    for child in (await call.make(call.scheduler.ForkSandbox(request, timeout=call.seconds))).children:
        if child.HasField("sandbox"):
            results.append(replies.ForkResult(sandbox=hand_out(call, child.sandbox)))
        else:
            results.append(replies.ForkResult(error=replies.Error.of(child.failure)))
    return results


@api.route("POST", "/sandboxes/{sandboxID}/rollback", 204)
async def roll_back(call: Call, body: requests.Rollback) -> None:
    """Returns a running sandbox to a snapshot, under the same id and tokens."""
    request = scheduler_pb2.RollbackSandboxRequest(sandbox_id=call.sandbox_id, snapshot=body.snapshot_id)
    call.backend.directory.remember(await call.scheduler.RollbackSandbox(request, timeout=call.seconds))


@api.route("POST", "/sandboxes/{sandboxID}/snapshots", 201)
async def create_snapshot(call: Call, body: requests.NewSnapshot) -> replies.Snapshot:
    """Saves a sandbox, which keeps running. The snapshot's id and names work as a `templateID`."""
    request = scheduler_pb2.CreateSnapshotRequest(
        sandbox_id=call.sandbox_id,
        name=body.name or "",
        disk_only=body.memory is False,
        checkpoint=body.wait is False,
        metadata=body.metadata,
        retention_seconds=body.retention_seconds,
        idempotency_key=call.idempotency_key,
    )
    return replies.Snapshot.of(await call.make(call.scheduler.CreateSnapshot(request, timeout=call.seconds)))


@api.route("GET", "/snapshots", 200)
async def list_snapshots(call: Call, query: requests.SnapshotFilter) -> list[replies.Snapshot]:
    """One page of snapshots, newest first. The header X-Next-Token says that there are more."""
    request = scheduler_pb2.ListSnapshotsRequest(
        sandbox_id=query.sandbox_id,
        name=query.name,
        metadata=query.pairs(),
        page_size=query.limit,
        page_token=query.next_token,
    )
    page = await call.scheduler.ListSnapshots(request, timeout=call.seconds)
    call.more_at(page.next_page_token)
    return [replies.Snapshot.of(snapshot) for snapshot in page.snapshots]


@api.route("DELETE", "/snapshots", 200)
async def delete_snapshots(call: Call, query: requests.Doomed) -> replies.Deleted:
    """Deletes every snapshot that has this metadata. It is safe to repeat."""
    request = scheduler_pb2.DeleteSnapshotsRequest(metadata=query.pairs())
    return replies.Deleted(
        deleted=(await call.scheduler.DeleteSnapshots(request, timeout=call.seconds)).count
    )


@api.route("GET", "/snapshots/{snapshotID}", 200)
async def get_snapshot(call: Call) -> replies.Snapshot:
    """A snapshot, by id or name."""
    request = scheduler_pb2.SnapshotName(name=call.path("snapshotID"))
    return replies.Snapshot.of(await call.scheduler.GetSnapshot(request, timeout=call.seconds))
