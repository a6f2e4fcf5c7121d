"""The limit that the kernel puts on all guests together, so that they cannot take the services' memory.

Where the services have a cgroup of their own, as `services_cgroup` explains, they get the rest of the cap.
"""

import asyncio
import contextlib
from typing import NamedTuple

from aenv_nodelet.guests.throttler import DISK, MEMORY
from aenv_nodelet.guests.throttling import Throttling
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.pressure.measurement import STEP_MIB, Granted, Measurement

# Of a cap, what neither group gets, so that a third party in it can grow for a tick.
SLACK_MIB = 32
# What the services may always grow by.
MIN_SERVICES_MIB = 64


class Division(NamedTuple):
    """In MiB."""

    guests: int = 0
    services: int = 0


def divide(node: Measurement, granted: Granted) -> Division:
    memory, guests = node.memory_budget, node.limit_mib
    if memory.last_mib < 0:
        # Others have taken the memory. The control loop chooses which guest gives way, not the kernel.
        guests = node.held_mib + memory.floor_mib
    if node.services_mib is None:
        return Division(guests)
    # Each side may take half of what is spare before the next tick. What is granted is not spare.
    guests -= max(memory.spare_mib - granted.total_mib, 0) // 2
    left = node.held_mib + min(node.enforced).free_mib - guests - SLACK_MIB
    return Division(guests, node.services_mib + max(left, MIN_SERVICES_MIB))


class Limits:
    def __init__(self, guests: Cgroup, services: Cgroup | None, throttling: Throttling) -> None:
        self._guests = guests
        self._services = services
        self._throttling = throttling
        self._wanted = Division()
        self._enforced_mib = 1 << 40
        self._changed = asyncio.Event()

    def follow(self, node: Measurement, granted: Granted) -> None:
        wanted = divide(node, granted)
        if self._services or abs(wanted.guests - self._enforced_mib) >= STEP_MIB:
            self._wanted = wanted
            self._changed.set()
        kept = node.kept_for_capture_mib
        headroom = {
            MEMORY: node.memory_budget.headroom_mib - kept << 20,
            DISK: node.disk_budget.headroom_mib << 20,
        }
        # A restore or a capture cannot be throttled, so the guests that run must leave it its memory.
        limit = min(node.limit_mib, wanted.guests, self._enforced_mib)
        self._throttling.set_limits(
            limit - granted.start_mib - max(kept, granted.capture_mib) << 20, headroom
        )

    async def enforce_forever(self) -> None:
        try:
            while True:
                await self._changed.wait()
                self._changed.clear()
                # Lowering a limit waits for the page cache to be written. Under cgroup v1 it can fail,
                # and then the next tick tries again.
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(self._enforce, self._wanted)
        finally:
            if self._services:
                self._services.limit_memory(-1)

    def _enforce(self, wanted: Division) -> None:
        """Whichever gives memory up goes first."""
        if wanted.guests < self._enforced_mib:
            with contextlib.suppress(OSError):
                self._limit_guests(wanted.guests)
        if self._services:
            self._services.limit_memory(wanted.services << 20)
        if wanted.guests > self._enforced_mib:
            self._limit_guests(wanted.guests)

    def _limit_guests(self, mib: int) -> None:
        self._guests.limit_memory(mib << 20)
        self._enforced_mib = mib
