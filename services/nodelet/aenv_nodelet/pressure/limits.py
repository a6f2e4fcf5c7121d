"""The limit that the kernel puts on all guests together, so that they cannot take the services' memory."""

import asyncio
import contextlib

from aenv_nodelet.guests.throttler import DISK, MEMORY
from aenv_nodelet.guests.throttling import Throttling
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.pressure.measurement import STEP_MIB, Measurement


class Limits:
    def __init__(self, guests: Cgroup, throttling: Throttling) -> None:
        self._guests = guests
        self._throttling = throttling
        self._wanted_mib = 0
        self._changed = asyncio.Event()

    def follow(self, node: Measurement) -> None:
        memory = node.memory_budget
        headroom = {MEMORY: memory.headroom_mib << 20, DISK: node.disk_budget.headroom_mib << 20}
        self._throttling.set_limits(node.limit_mib << 20, headroom)
        # When others have taken the memory, the control loop chooses which guest gives way, not the kernel.
        wanted = max(node.limit_mib, node.held_mib + memory.headroom_mib * (memory.last_mib < 0) // 2)
        if abs(wanted - self._wanted_mib) >= STEP_MIB:
            self._wanted_mib = wanted
            self._changed.set()

    async def enforce_forever(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            # Lowering it waits for the page cache to be written. Under cgroup v1 that can fail.
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._guests.limit_memory, self._wanted_mib << 20)
