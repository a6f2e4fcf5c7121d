"""Capturing an idle guest ahead of need, so that its next fork or snapshot stalls it only briefly.

That costs a copy of all that has changed, and a request that comes meanwhile waits for it. So it is done only
for a sandbox that has lately been forked or snapshotted, and is likely to be again.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from aenv_core import metrics
from aenv_core.errors import AenvError, NoCapacity
from aenv_nodelet.children.effort import Effort
from aenv_nodelet.guests import capturing
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.guests.health import BUSY_SHARE
from aenv_nodelet.sandboxes.states import RUNNING

if TYPE_CHECKING:
    from aenv_nodelet.sandboxes.sandbox import Sandbox

LATELY_SECONDS = 600
IDLE_SECONDS = 1
# Less is copied in the time that any capture takes.
WORTHWHILE_MIB = 64


async def keep_ahead(sandbox: "Sandbox", guest: Guest, has_room: Callable[[], bool], scale: float) -> None:
    """Gives up at the first failure, as the next try would most likely stall the guest for nothing too."""
    saved_at = time.monotonic()

    def is_due() -> bool:
        """A guest is taken to change only by what clients ask of it."""
        quiet = time.monotonic() - guest.last_traffic >= IDLE_SECONDS * scale
        in_use = sandbox.visitors or sandbox.requests.count or guest.held_back
        return quiet and not in_use and guest.last_traffic > max(saved_at, sandbox.copied_at) and has_room()

    async def capture() -> None:
        if sandbox.state is RUNNING and sandbox.guest is guest and is_due():
            with metrics.stage("ahead"):
                await capturing.capture_ahead(guest)
            sandbox.journal.note("captured ahead")

    with contextlib.suppress(AenvError, OSError):
        while time.monotonic() < sandbox.copied_at + LATELY_SECONDS:
            await asyncio.sleep(IDLE_SECONDS * scale)
            if not is_due():
                continue
            if guest.machine.unsaved_mib() >= WORTHWHILE_MIB:
                if await _is_working(guest, scale):
                    continue
                with contextlib.suppress(NoCapacity):
                    await sandbox.owner.run(capture)
            saved_at = time.monotonic()


async def _is_working(guest: Guest, scale: float) -> bool:
    """Whether it uses a tenth of a core. What it changes now would have to be copied again."""
    seconds, pids = IDLE_SECONDS * scale / 4, guest.cell.cgroup.processes()
    before = sum(Effort.of(pid).cpu_seconds for pid in pids)
    await asyncio.sleep(seconds)
    return abs(sum(Effort.of(pid).cpu_seconds for pid in pids) - before) > BUSY_SHARE * seconds
