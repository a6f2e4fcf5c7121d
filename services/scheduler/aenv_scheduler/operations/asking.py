"""Asking a node how a sandbox is, where its next report would come too late.

A client may see a call fail before the node has reported why. So the events are not read, and a sandbox is
not ended from here, until the directory has caught up with the node.
"""

import asyncio
import time

from aenv_core.errors import NotFound, TimedOut, Unavailable
from aenv_core.v1.nodelet_pb2 import DescribeRequest
from aenv_core.v1.sandbox_pb2 import Sandbox
from aenv_core.v1.scheduler_pb2 import Event
from aenv_scheduler import membership
from aenv_scheduler.db import events
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import Entry

_RETRY_SECONDS = 0.2


async def read_events(deps: Dependencies, sandbox_id: str) -> list[Event]:
    """A list with no platform fault in it is a verdict, which only the sandbox's node can give."""

    async def read() -> list[Event]:
        return await deps.database.read(lambda connection: events.of_sandbox(connection, sandbox_id))

    deadline = time.monotonic() + deps.timeouts.verdict
    entry = await deps.directory.remembered(sandbox_id)
    await catch_up_with_peers(deps, entry)
    cause, found = await catch_up(deps, entry, 0), await read()
    if not cause or any(event.platform_fault for event in found):
        return found
    if cause := await catch_up(deps, entry, deadline - time.monotonic()):
        raise Unavailable(f"cannot tell yet what has happened to sandbox {sandbox_id}: {cause}")
    return await read()


async def catch_up(deps: Dependencies, entry: Entry, seconds: float) -> str:
    """Takes what the sandbox's node knows, trying for that long. Returns why it could not, or ""."""
    deadline = time.monotonic() + seconds
    while entry.bound:
        try:
            await _ask(deps, entry)
            break
        except (Unavailable, TimedOut) as error:
            if time.monotonic() >= deadline:
                return str(error)
        await asyncio.sleep(_RETRY_SECONDS)
        entry = await deps.directory.find(entry.id) or entry
    return ""


async def catch_up_with_peers(deps: Dependencies, entry: Entry) -> None:
    """A fault of another member of its private network is the sandbox's too. They share its node."""
    if entry.bound:
        peers = membership.but(entry.id, await deps.directory.members(entry.network))
        await asyncio.gather(*(catch_up(deps, peer, 0) for peer in peers if not peer.unborn))


async def describe(deps: Dependencies, node_id: str, sandbox_id: str) -> Sandbox | None:
    """None if the node does not have the sandbox."""
    try:
        async with deps.fleet.calling(node_id) as nodelet:
            request = DescribeRequest(sandbox_id=sandbox_id)
            return await nodelet.Describe(request, timeout=deps.timeouts.report)
    except NotFound:
        return None


async def _ask(deps: Dependencies, seen: Entry) -> None:
    def lose(entry: Entry) -> None:
        if (entry.epoch, entry.seen, entry.node_id) == (seen.epoch, seen.seen, seen.node_id):
            entry.lose_copy(seen.node_id, f"node {seen.node_id} no longer has it", time.time())

    if found := await describe(deps, seen.node_id, seen.id):
        if (found.status.epoch, found.status.revision) > seen.seen:
            await deps.directory.change(seen.id, lambda entry: entry.merge(seen.node_id, found.status))
    elif not deps.directory.trusted:
        raise Unavailable(f"node {seen.node_id} does not have it, and the scheduler's database may be behind")
    elif not seen.pending:  # otherwise its Start may still be on the way
        await deps.directory.change(seen.id, lose)
