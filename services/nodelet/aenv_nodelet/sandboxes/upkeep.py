"""What befalls many sandboxes at once: a device that fails, and a node that stops."""

import asyncio
import contextlib

from aenv_core.errors import AenvError, WrongState
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_nodelet.linux.processes import cores
from aenv_nodelet.sandboxes.index import Sandboxes
from aenv_nodelet.sandboxes.sandbox import Sandbox
from aenv_nodelet.sandboxes.states import CAPTURED

# Paused states that the store does not take in this time are published after the next start.
STALLED_UPLOAD_SECONDS = 30


async def drop_what_a_block_server_took(sandboxes: Sandboxes) -> None:
    while True:
        await sandboxes.deps.guests.lost_devices()
        sandboxes.deps.warm_pool.distrust()


async def end_those_whose_disk_fails(sandboxes: Sandboxes) -> None:
    """To run on would pass the node's I/O errors off as the work of whatever runs in the sandbox."""
    while True:
        await sandboxes.deps.guests.await_disk_failure()
        for sandbox in sandboxes.by_id.values():
            if sandbox.guest and (ending := sandbox.guest.fault()):
                sandbox.lose(sandbox.guest, ending.reason, ending.detail)


async def pause_all(sandboxes: Sandboxes, *, force: bool) -> None:
    """Takes no more sandboxes, pauses those that run, and waits for the store to have all."""
    turns = asyncio.Semaphore(max(cores(), 4))
    problems: list[str] = []

    async def pause(sandbox: Sandbox) -> None:
        async def vacate() -> None:
            try:
                await sandbox.pausing.vacate()
            except AenvError as error:
                if force:
                    await sandbox.end(pb.END_REASON_NODE_FAULT, f"its node was stopped by force: {error}")
                else:
                    problems.append(str(error))

        async with turns:
            await sandbox.owner.run(vacate)

    sandboxes.stopping = True
    sandboxes.news.set()
    await asyncio.gather(*map(pause, list(sandboxes.by_id.values())))
    if problems:
        sandboxes.stopping = False
        raise WrongState(problems[0] + (f" (and {len(problems) - 1} more)" if problems[1:] else ""))

    checkpoints = sandboxes.deps.checkpoints
    checkpoints.hurry()

    def unsettled() -> int:
        return len(sandboxes.unreported) + 2 * sandboxes.counts[CAPTURED] + len(checkpoints.manifests)

    with contextlib.suppress(TimeoutError):
        while left := unsettled():
            async with asyncio.timeout(STALLED_UPLOAD_SECONDS * sandboxes.deps.deadline_scale):
                while unsettled() >= left:
                    await asyncio.sleep(0.05)
    with contextlib.suppress(AenvError):
        await sandboxes.deps.outbox.flush()
