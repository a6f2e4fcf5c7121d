"""Checkpoints: snapshots that do not wait for the store.

The node that took one holds it, stores it a little later, and writes all its refs but the name's. Meanwhile a
row in the database stands for it. To settle a checkpoint is to make the refs agree with the row, and then
delete the row. Any replica may do that, any number of times.
"""

import asyncio
import contextlib
import time
from functools import partial

import structlog
from sqlalchemy import Connection

from aenv_core.errors import AenvError, TimedOut, Unavailable
from aenv_core.manifests import CHECKPOINT_PREFIX
from aenv_core.tasks import SingleFlight
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.nodelet_pb2 import CaptureRequest, SettleCheckpointRequest, TakeCheckpointRequest
from aenv_core.v1.store_pb2 import Ref
from aenv_scheduler import names, snapshot_refs
from aenv_scheduler.db import checkpoints
from aenv_scheduler.db.checkpoints import Checkpoint
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import KEPT_AFTER_END_SECONDS, Entry
from aenv_scheduler.idempotency import IdempotentCall
from aenv_scheduler.templates import Template

log = structlog.get_logger()

# One that is deleted within this time costs no upload.
STORE_AFTER_SECONDS = 10
_BEGUN_IN_A_TICK = 256


async def take(
    deps: Dependencies,
    entry: Entry,
    name: str,
    request: pb.CreateSnapshotRequest,
    call: IdempotentCall,
    hung_up: asyncio.Event,
) -> pb.Snapshot:
    new_id = names.new_snapshot_id()
    ref = snapshot_refs.new(new_id, entry.sandbox, name, CHECKPOINT_PREFIX + new_id, request)
    order = TakeCheckpointRequest(
        capture=CaptureRequest(target=entry.target, disk_only=request.disk_only),
        id=new_id,
        refs=[Ref(name=place, labels=ref.labels) for place in snapshot_refs.places(ref)],
        store_after_seconds=STORE_AFTER_SECONDS,
    )
    snapshot = snapshot_refs.describe(ref, named=bool(name))

    def complete(connection: Connection) -> None:
        checkpoints.complete(connection, new_id, name, runtime, time.time() + STORE_AFTER_SECONDS)
        call.record(connection, snapshot)

    # By then the node has answered or given up.
    latest = time.time() + deps.timeouts.transfer
    await deps.database.write(lambda connection: checkpoints.add(connection, ref, entry.node_id, latest))
    try:
        async with deps.fleet.calling(entry.node_id) as nodelet:
            runtime = await nodelet.TakeCheckpoint(order, timeout=deps.timeouts.transfer)
        if hung_up.is_set() and not call.key:
            raise AenvError(f"did not keep the snapshot of sandbox {entry.id}: the caller has hung up")
    except AenvError as error:
        if not isinstance(error, Unavailable | TimedOut):
            await deps.database.write(lambda connection: checkpoints.change(connection, new_id, due=0))
        raise
    await deps.database.write(complete)
    return snapshot


async def delete(deps: Dependencies, checkpoint_id: str) -> bool:
    """False if it is no checkpoint, or no longer one. What cannot be cleared away now is later."""
    later = time.time() + deps.timeouts.report
    if not await deps.database.write(lambda c: checkpoints.make_void(c, checkpoint_id, later)):
        return False
    with contextlib.suppress(AenvError, TimeoutError):
        async with asyncio.timeout(deps.timeouts.report):
            await settle(deps, checkpoint_id)
    return True


async def in_store(deps: Dependencies, template: Template) -> Template:
    """The same template, for use on any node. That takes an upload if it is a checkpoint."""
    if template.node_id:
        await settle(deps, template.id)
        return await deps.templates.resolve(template.id)
    return template


async def resolve_in_store(deps: Dependencies, text: str) -> Template:
    return await in_store(deps, await deps.templates.resolve(text))


async def store_those_of(deps: Dependencies, node_id: str) -> None:
    held = await deps.database.read(lambda connection: checkpoints.on_node(connection, node_id))
    await asyncio.gather(*(settle(deps, one.id) for one in held if one.is_there))


async def settle_those_due(deps: Dependencies, under_way: SingleFlight[str, None]) -> None:
    """Does not wait for them, so that one large upload holds up no other."""

    async def attend(checkpoint: Checkpoint) -> None:
        try:
            await settle(deps, checkpoint.id)
        except AenvError as error:
            log.warning("cannot settle a checkpoint yet", id=checkpoint.id, cause=str(error))
            with contextlib.suppress(AenvError):
                due = time.time() + deps.timeouts.slow_tick
                await deps.database.write(lambda c: checkpoints.change(c, checkpoint.id, due=due))

    due = await deps.database.read(lambda connection: checkpoints.due(connection, time.time()))
    for checkpoint in [one for one in due if one.id not in under_way][:_BEGUN_IN_A_TICK]:
        under_way.run(checkpoint.id, partial(attend, checkpoint))


async def settle(deps: Dependencies, checkpoint_id: str) -> None:
    async def read() -> Checkpoint | None:
        return await deps.database.read(lambda connection: checkpoints.find(connection, checkpoint_id))

    if not (seen := await read()):
        return
    # A lost node may come back, and store what it holds.
    given_up = time.time() > int(seen.ref.labels["taken"]) / 1e9 + KEPT_AFTER_END_SECONDS
    if seen.name and (seen.void or (seen.lost and given_up)):
        # Or the snapshot that had the name before would get it back.
        await deps.snapshot_refs.remove_one(f"templates/{seen.name}")
        await deps.database.write(lambda connection: checkpoints.change(connection, checkpoint_id, name=""))
    answered = await _tell_node(deps, seen)
    stored = await deps.templates.find(seen.ref.name)
    if not (now := await read()) or now.void != seen.void:
        return
    if now.void:
        await deps.snapshot_refs.remove(now.ref, with_name=False)
    elif stored:
        await _name(deps, now, stored, answered)
    if (stored and not now.void) or (now.void and answered) or given_up:
        await deps.database.write(lambda connection: checkpoints.remove(connection, now))
    else:
        due = time.time() + deps.timeouts.node_timeout
        await deps.database.write(lambda c: checkpoints.change(c, checkpoint_id, lost=True, due=due))


async def _tell_node(deps: Dependencies, checkpoint: Checkpoint) -> bool:
    """False if the node is lost. Raises if it only does not answer."""
    try:
        async with deps.fleet.calling(checkpoint.node_id) as nodelet:
            order = SettleCheckpointRequest(id=checkpoint.id, drop=checkpoint.void)
            await nodelet.SettleCheckpoint(order, timeout=deps.timeouts.transfer)
    except Unavailable:
        node = deps.fleet.nodes.get(checkpoint.node_id)
        expected = node and not node.row.lost
        # One that has shut down has stored all that it held.
        if expected and not (node and node.info.stopping and await deps.templates.find(checkpoint.ref.name)):
            raise
        return False
    return True


async def _name(deps: Dependencies, checkpoint: Checkpoint, stored: Ref, answered: bool) -> None:
    """A node that was lost may have written only the first of its refs."""
    places = [] if answered else snapshot_refs.places(stored)[1:]
    places += [f"templates/{checkpoint.name}"] * bool(checkpoint.name)
    for place in places:
        await deps.snapshot_refs.put(stored, place)
    if places and not await deps.templates.find(stored.name):  # it was deleted meanwhile
        await deps.snapshot_refs.remove(stored, with_name=bool(checkpoint.name))
