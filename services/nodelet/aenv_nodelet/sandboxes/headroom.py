"""The memory that is free for a node's sandboxes, and the line of those that wait for some to wake in."""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator
from pathlib import Path

from aenv_core.errors import NoCapacity
from aenv_core.tables.node import NodeSettings
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.sandboxes.capacity import Supply

POLL_SECONDS = 0.02
AMPLE_SHARE = 0.4
# With no room made for this long, those that run are taken to be busy for good.
STALLED_SECONDS = 10


class Headroom:
    def __init__(self, settings: NodeSettings, cgroup: Cgroup, deadline_scale: float) -> None:
        self._settings = settings
        self._cgroup = cgroup
        self._scale = deadline_scale
        self._line = asyncio.Lock()
        # Of those in line, and of those that have left it and do not show in the measure yet.
        self._waiting_mib = self._granted_mib = 0
        self._last_grant = 0.0
        # Set when one has to wait.
        self.wanted = asyncio.Event()

    def supply(self) -> Supply:
        """Of the limits that apply, the one with the least left."""
        return min(self._supplies())

    def is_ample(self) -> bool:
        """Whether memory may be spent on starts that have not been asked for."""
        supply = self.supply()
        return supply.free_mib > supply.total_mib * AMPLE_SHARE and self.lacking_mib() <= 0

    def lacking_mib(self) -> int:
        """How much should be freed, to have the reserve and let all in line wake."""
        if not (percent := self._settings.hibernate_below_percent):
            return 0
        spoken_for = self._waiting_mib + self._granted_mib
        return spoken_for + max(int(it.total_mib * percent / 100) - it.free_mib for it in self._supplies())

    @contextlib.asynccontextmanager
    async def claim(self, mib: int, what: str) -> AsyncIterator[None]:
        """Waits its turn for that much. If none is made, only the kernel's limits count, not the node's."""
        arrived = time.monotonic()
        # One that is larger than the limit wakes once it has most of that to itself.
        mib = min(mib, self.supply().total_mib * 3 // 4)
        self._waiting_mib += mib
        try:
            async with self._line:
                while self.supply().free_mib - self._granted_mib < mib:
                    if time.monotonic() - max(arrived, self._last_grant) > STALLED_SECONDS * self._scale:
                        if (free := min(self._enforced()).free_mib - self._granted_mib) < mib:
                            raise NoCapacity(f"cannot {what}: it needs {mib} MiB, and {free} MiB are free")
                        break
                    self.wanted.set()
                    await asyncio.sleep(POLL_SECONDS)
                else:
                    self._last_grant = time.monotonic()
        finally:
            self._waiting_mib -= mib
        self._granted_mib += mib
        try:
            yield
        finally:
            self._granted_mib -= mib

    def _supplies(self) -> list[Supply]:
        limit = self._settings.memory_limit
        return self._enforced() + ([_left(limit, self._cgroup.memory_held())] if limit else [])

    def _enforced(self) -> list[Supply]:
        info = dict(re.findall(r"(MemTotal|MemAvailable): *(\d+)", Path("/proc/meminfo").read_text()))
        host = Supply(int(info["MemAvailable"]) >> 10, int(info["MemTotal"]) >> 10)
        return [host, *(_left(*ceiling) for ceiling in self._cgroup.ceilings(below=host.total_mib << 20))]


def _left(limit: int, held: int) -> Supply:
    return Supply(max(limit - held, 0) >> 20, limit >> 20)
