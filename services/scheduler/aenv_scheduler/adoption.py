"""Taking over a sandbox that a node or the repository has, and the directory lacks or has an older state of.

Such a copy may also be one that an earlier database had given up. The repository tells which: it marks the
copies that their nodes could not be told to drop, and has no ref for a state that has been resumed.
"""

import time
from collections.abc import Collection

from aenv_core.v1.sandbox_pb2 import END_REASON_NODE_LOST, Sandbox, SandboxStatus
from aenv_scheduler.db import nodes
from aenv_scheduler.db.transaction import Transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import PLATFORM_FAULTS, STARTING, Copy, Entry
from aenv_scheduler.operations.asking import describe
from aenv_scheduler.sandbox_refs import Paused


async def from_node(deps: Dependencies, node_id: str, status: SandboxStatus) -> bool:
    """False if the node's copy is stale."""
    sandbox_id = status.sandbox_id
    copy = Copy(sandbox_id, node_id, status.epoch)
    if copy in await deps.database.read(
        lambda connection: nodes.to_drop(connection, [node_id], [sandbox_id])
    ):
        return False
    stale, paused = await deps.sandbox_refs.stale(sandbox_id), await deps.sandbox_refs.paused(sandbox_id)
    if copy in stale or (status.durable_manifest and not paused.holds(status.durable_manifest)):
        return False
    stored = paused.latest()
    if status.end_reason in PLATFORM_FAULTS and stored and stored.status.started_at == status.started_at:
        return False  # the node has lost a paused state that the repository still has
    sandbox = await describe(deps, node_id, sandbox_id)
    if sandbox is None or sandbox.status.state == STARTING:
        return True  # it has changed since the report, and the next one will say how
    return await _adopt(deps, node_id, sandbox, paused, stale)


async def from_repository(deps: Dependencies, paused: Paused, stale: Collection[Copy]) -> None:
    """`stale` holds the sandbox's void copies."""
    # A node that was cut off from the scheduler may still have reached the store.
    for epoch, ref in list(paused.states.items()):
        if Copy(paused.sandbox_id, ref.sandbox.node_id, epoch) in stale:
            await deps.sandbox_refs.delete(paused.states.pop(epoch).name)
    if sandbox := paused.latest():
        node_id = sandbox.node_id if await deps.fleet.find(sandbox.node_id) else ""
        await _adopt(deps, node_id, sandbox, paused, stale)
    elif (seconds := paused.retention) is not None:

        def retain(transaction: Transaction) -> None:
            for entry in transaction.lock([paused.sandbox_id]).values():
                entry.set_retention(seconds)

        await deps.directory.write(retain)


async def end_if_gone(deps: Dependencies, sandbox_id: str, stale: Collection[Copy]) -> None:
    """Ends a sandbox whose entry rests on a void copy, or on a durable state that has no ref any more."""
    if (seen := await deps.directory.find(sandbox_id)) is None:
        return
    if Copy(sandbox_id, seen.holder, seen.seen[0]) not in stale and (
        not seen.manifest or (await deps.sandbox_refs.paused(sandbox_id)).holds(seen.manifest)
    ):
        return

    def end(entry: Entry) -> None:
        if entry.seen == seen.seen:
            detail = "the scheduler's database was restored, and its last known state was out of date"
            entry.end(END_REASON_NODE_LOST, detail, time.time())

    await deps.directory.change(sandbox_id, end)


async def _adopt(
    deps: Dependencies, node_id: str, sandbox: Sandbox, paused: Paused, stale: Collection[Copy]
) -> bool:
    def adopt(transaction: Transaction) -> bool:
        if (entry := transaction.lock([sandbox.id]).get(sandbox.id)) is None:
            transaction.add(entry := Entry.unseen(sandbox))
        current = entry.adopt(node_id, sandbox)
        # An epoch that was given out once must not be given out again.
        entry.epoch = max(entry.epoch, *(copy.epoch for copy in stale), 0)
        if paused.retention is not None:
            entry.set_retention(paused.retention)
        return current

    return await deps.directory.write(adopt)
