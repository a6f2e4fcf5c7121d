"""What a node does for all of its sandboxes at once."""

import asyncio
import contextlib

from aenv_core.errors import AenvError, WrongState
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_nodelet.sandboxes.journal import BUSY_SECONDS
from aenv_nodelet.sandboxes.roster import Roster
from aenv_nodelet.sandboxes.sandbox import Sandbox
from aenv_nodelet.sandboxes.states import PAUSED, RUNNING

PAUSES_AT_ONCE = 4
# Paused states that the store does not take in this time are published after the next start.
STALLED_UPLOAD_SECONDS = 30


async def sample_forever(roster: Roster, scale: float) -> None:
    while True:
        await asyncio.sleep(BUSY_SECONDS * scale / 2)
        for sandbox in roster.sandboxes.values():
            if sandbox.guest and not sandbox.frozen and sandbox.journal.sample_is_due(sandbox.guest, scale):
                roster.services.watchers.spawn(sandbox.journal.sample(sandbox.guest))


async def end_those_that_lose_a_device(roster: Roster) -> None:
    while True:
        lost = set(await roster.services.host.lost_devices())
        for sandbox in roster.sandboxes.values():
            if (guest := sandbox.guest) and lost & {*guest.disks, guest.record.memory_device}:
                sandbox.lose(guest, pb.END_REASON_NODE_FAULT, "the server of its disk or memory died")


async def end_those_whose_disk_fails(roster: Roster) -> None:
    """To run on would pass the node's I/O errors off as the work of whatever runs in the sandbox."""
    while True:
        await roster.services.host.await_disk_failure()
        for sandbox in roster.sandboxes.values():
            if sandbox.guest and (failure := sandbox.guest.disk_failure):
                sandbox.lose(sandbox.guest, pb.END_REASON_NODE_FAULT, failure)


async def pause_all(roster: Roster, scale: float, *, force: bool) -> None:
    """Takes no more sandboxes, pauses those that run, and waits for the store to have them."""
    turns = asyncio.Semaphore(PAUSES_AT_ONCE)
    problems: list[str] = []

    async def pause(sandbox: Sandbox) -> None:
        async def turn() -> None:
            try:
                if sandbox.status.state == RUNNING or sandbox.frozen:
                    await sandbox.vacate()
            except AenvError as error:
                if force:
                    await sandbox.end(pb.END_REASON_NODE_FAULT, f"its node was stopped by force: {error}")
                else:
                    problems.append(str(error))

        async with turns:
            await sandbox.turns.take(turn)

    roster.stopping = True
    roster.news.set()
    await asyncio.gather(*map(pause, list(roster.sandboxes.values())))
    if problems:
        roster.stopping = False
        raise WrongState(problems[0] + (f" (and {len(problems) - 1} more)" if problems[1:] else ""))

    def unsettled() -> int:
        statuses = (sandbox.status for sandbox in roster.sandboxes.values())
        return len(roster.unreported) + 2 * sum(
            s.state == PAUSED and not s.durable_manifest for s in statuses
        )

    with contextlib.suppress(TimeoutError):
        while left := unsettled():
            async with asyncio.timeout(STALLED_UPLOAD_SECONDS * scale):
                while unsettled() >= left:
                    await asyncio.sleep(0.05)
