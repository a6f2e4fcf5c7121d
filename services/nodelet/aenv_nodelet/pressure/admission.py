"""The node's room: what is really free, what is reserved, and the line of sandboxes that wait to wake."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from aenv_core.errors import NoCapacity
from aenv_core.ids import new_id
from aenv_core.tables import NodeSettings
from aenv_core.v1.nodelet_pb2 import Capacity
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.processes import cores
from aenv_nodelet.pressure.decide import Measurement, Supply, Wake, refusal


@dataclass(eq=False)
class _Waiter:
    mib: int
    arrived: float
    # "" to go ahead, or why not.
    answer: asyncio.Future[str]


class Admission:
    def __init__(self, settings: NodeSettings, cgroup: Cgroup, data: Path) -> None:
        """`cgroup` holds the guests, and `data` is on the node's disk."""
        self._settings = settings
        self._cgroup = cgroup
        self._data = data
        self.measure()
        self.capacity = Capacity(
            cpu_count=min(int(cores() * settings.cpu_overcommit), (1 << 32) - 1),
            memory_mib=int(self.measured.enforced[0].total_mib * settings.memory_overcommit),
            sandboxes=settings.max_sandboxes,
        )
        self.reserved = Capacity()
        self._reservations: dict[str, tuple[int, int]] = {}
        self._line: list[_Waiter] = []
        self.granted_mib = 0
        self._room_found_at = 0.0
        self._closed = False
        # Set when the control loop should not wait for its next tick.
        self.changed = asyncio.Event()

    def measure(self) -> None:
        info = dict(re.findall(r"(MemTotal|MemAvailable): *(\d+)", Path("/proc/meminfo").read_text()))
        host = Supply(int(info["MemAvailable"]) >> 10, int(info["MemTotal"]) >> 10)
        limit, disk = self._settings.memory_limit, os.statvfs(self._data)
        self.measured = Measurement(
            enforced=[host, *(_left(*above) for above in self._cgroup.ceilings(below=host.total_mib << 20))],
            configured=[_left(limit, self._cgroup.memory_held())] if limit else [],
            disk=Supply(disk.f_bavail * disk.f_frsize >> 20, disk.f_blocks * disk.f_frsize >> 20),
        )

    def admit(self, holder: str, wanted: Resources) -> None:
        self.changed.set()
        if limit := refusal(self.measured, self.capacity, self.reserved, wanted):
            raise NoCapacity(f"node {self._settings.id} has no room for sandbox {holder}: {limit}")
        self.reserve(holder, wanted)

    def admit_build(self, wanted: Resources) -> Callable[[], None]:
        """Returns what releases the reservation."""
        self.admit(holder := f"build-{new_id()}", wanted)
        return lambda: self.release(holder)

    def reserve(self, holder: str, resources: Resources) -> None:
        self.release(holder)
        self._reservations[holder] = resources.cpu_count, resources.memory_mib
        self._count(*self._reservations[holder])

    def release(self, holder: str) -> None:
        cpus, memory_mib = self._reservations.pop(holder, (0, 0))
        self._count(-cpus, -memory_mib)

    @contextlib.asynccontextmanager
    async def memory_to_wake(self, mib: int, action: str) -> AsyncIterator[None]:
        # A sandbox that is larger than the limit wakes once it has most of the limit to itself.
        mib = min(mib, self.measured.memory.total_mib * 3 // 4)
        waiter = _Waiter(mib, time.monotonic(), asyncio.get_running_loop().create_future())
        self._line.append(waiter)
        self.changed.set()
        if self._closed:
            self.close()
        try:
            if problem := await asyncio.shield(waiter.answer):
                raise NoCapacity(f"cannot {action}: {problem}")
            yield
        finally:
            if not waiter.answer.done():
                self._line.remove(waiter)
            elif not waiter.answer.result():
                self.granted_mib -= mib

    def wakes(self) -> list[Wake]:
        now = time.monotonic()
        return [Wake(waiter.mib, now - max(waiter.arrived, self._room_found_at)) for waiter in self._line]

    def answer(self, answers: Sequence[str], *, found_room: bool) -> None:
        """Answers the first in line."""
        for waiter, problem in zip(self._line, answers, strict=False):
            waiter.answer.set_result(problem)
            self.granted_mib += 0 if problem else waiter.mib
        del self._line[: len(answers)]
        if found_room:
            self._room_found_at = time.monotonic()

    def close(self) -> None:
        """The control loop has ended, so no more room will be made."""
        self._closed = True
        self.answer(["its node is stopping"] * len(self._line), found_room=False)

    def _count(self, cpus: int, memory_mib: int) -> None:
        self.reserved.cpu_count += cpus
        self.reserved.memory_mib += memory_mib
        self.reserved.sandboxes = len(self._reservations)


def _left(limit: int, held: int) -> Supply:
    return Supply(max(limit - held, 0) >> 20, limit >> 20)
