"""The node's room: what is really free, what is promised, and the line of those that wait for some."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from aenv_core.config import Settings
from aenv_core.errors import NoCapacity
from aenv_core.ids import new_id
from aenv_core.v1.nodelet_pb2 import Capacity
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_nodelet.guests.room import CLAIM_SECONDS, Claim, Purpose
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.processes import cores
from aenv_nodelet.pressure.decide import Load, Waiting, disk_refusal, refusal, shortfall
from aenv_nodelet.pressure.forecast import DiskForecast
from aenv_nodelet.pressure.measurement import Granted, Measurement, Supply

CAPTURES_PER_CORE = 4
# The node is measured again this long after it gave room, by when a thaw or a warm start has answered.
REMEASURE_SECONDS = 0.005


@dataclass(eq=False)
class _Waiter:
    claim: Claim
    arrived: float
    # False if no room will come.
    granted: asyncio.Future[bool]


class Admission:
    def __init__(
        self, settings: Settings, cgroup: Cgroup, data: Path, services: Cgroup | None = None
    ) -> None:
        """`cgroup` holds the guests, and `data` is on the node's disk. The services may have a cgroup too."""
        self._services = services
        self._settings = settings.node
        self._scale = settings.deadline_scale
        self._cgroup = cgroup
        self._data = data
        # Claims that are being used, and those that ended after the last measurement.
        self._granted: list[Claim] = []
        self._spent: list[Claim] = []
        self.measure(capture_mib=0, loaded_mib=0)
        self.capacity = Capacity(
            cpu_count=min(int(cores() * self._settings.cpu_overcommit), (1 << 32) - 1),
            memory_mib=int(self.measured.enforced[0].total_mib * self._settings.memory_overcommit),
            sandboxes=self._settings.max_sandboxes,
        )
        self.reserved = Capacity()
        self.forecast = DiskForecast(settings.deadline_scale)
        self._reservations: dict[str, tuple[int, int]] = {}
        self._line: list[_Waiter] = []
        self._room_found_at = 0.0
        self._closed = False
        # Whether guests are throttled for memory, and so come before all but captures.
        self.contended = False
        # Set when the control loop should not wait for its next tick.
        self.changed = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self._line)

    @property
    def shortage(self) -> str:
        """Why a start would have to wait, or ""."""
        if disk_refusal(self.measured, self.forecast.coming_mib):
            return "its disk is nearly full"
        waited = any(time.monotonic() - waiter.arrived > 1 for waiter in self._line[:1])
        return "its memory is in use" if self.contended or waited else ""

    @property
    def granted(self) -> Granted:
        claims = [*self._granted, *self._spent]
        capture_mib = sum(it.memory_mib for it in claims if it.purpose is Purpose.CAPTURE)
        start_mib = sum(it.memory_mib for it in claims) - capture_mib
        return Granted(max(start_mib - self._loaded_mib, 0), capture_mib)

    def measure(self, capture_mib: int, loaded_mib: int) -> None:
        """`loaded_mib` is what the guests that are being started hold already."""
        info = dict(re.findall(r"(MemTotal|MemAvailable): *(\d+)", Path("/proc/meminfo").read_text()))
        host = Supply(int(info["MemAvailable"]) >> 10, int(info["MemTotal"]) >> 10)
        limit, disk, use = self._settings.memory_limit, os.statvfs(self._data), self._cgroup.memory_use()
        held = use.held
        # What guests have written and the host has yet to pass on will take its place on the disk.
        disk_free = max(disk.f_bavail * disk.f_frsize - use.dirty, 0)
        self.measured = Measurement(
            enforced=[host, *(_left(*above) for above in self._cgroup.ceilings(below=host.total_mib << 20))],
            configured=[_left(limit, held)] if limit else [],
            disk=Supply(disk_free >> 20, disk.f_blocks * disk.f_frsize >> 20),
            held_mib=held >> 20,
            capture_mib=capture_mib,
            services_mib=self._services.memory_held() >> 20 if self._services else None,
            max_mib=self._settings.max_memory >> 20,
            stalled_percent=_stalled_percent(),
        )
        self._loaded_mib = loaded_mib
        self._spent.clear()

    def admit(self, holder: str, wanted: Resources, *, is_new: bool = True) -> None:
        """One that is not new may hold the very disk that is short, so it goes on while there is any."""
        self._measure_soon()
        node, forecast = self.measured, self.forecast
        limit = refusal(node, self.capacity, self.reserved, wanted)
        if limit := limit or disk_refusal(node, forecast.coming_mib if is_new else None):
            raise NoCapacity(f"node {self._settings.id} has no room for sandbox {holder}: {limit}")
        self.reserve(holder, wanted)
        if is_new:
            forecast.add(holder)

    def admit_build(self, wanted: Resources) -> Callable[[], None]:
        """Returns what releases the reservation."""
        self.admit(holder := f"build-{new_id()}", wanted)
        return lambda: self.release(holder)

    def reserve(self, holder: str, resources: Resources) -> None:
        self.release(holder)
        self._reservations[holder] = resources.cpu_count, resources.memory_mib
        self._count(*self._reservations[holder])

    def release(self, holder: str) -> None:
        self.forecast.remove(holder)
        cpus, memory_mib = self._reservations.pop(holder, (0, 0))
        self._count(-cpus, -memory_mib)

    @contextlib.asynccontextmanager
    async def claim(self, claim: Claim, seconds: float | None = CLAIM_SECONDS) -> AsyncIterator[None]:
        """As `Room.claim`."""
        node = self.measured
        if claim.purpose is Purpose.START and claim.memory_mib > node.limit_mib:
            # In the line it would only hold up the others.
            raise NoCapacity(
                f"it needs {claim.memory_mib} MiB of memory, and its node has {node.limit_mib} for all guests"
            )
        if claim.purpose is not Purpose.CAPTURE:
            # A guest that is larger than the node can spare runs once it has most of that to itself.
            most = min([node.limit_mib - node.memory_budget.headroom_mib, node.memory.total_mib])
            claim = claim._replace(memory_mib=max(min(claim.memory_mib, most * 3 // 4), 1))
        ahead = claim.purpose is not Purpose.CAPTURE and (self._line or self.contended)
        if ahead or shortfall(self.measured, self._taken(), claim):
            await self._queue(claim, seconds)
        else:
            self._granted.append(claim)
            if claim.memory_mib:
                self._measure_soon()  # which also tells the kernel and the throttler of the grant
        try:
            yield
        finally:
            self._give_back(claim)

    def load(self) -> Load:
        now = time.monotonic()
        self._line.sort(key=lambda waiter: waiter.claim.purpose)
        line = [
            Waiting(waiter.claim, now - waiter.arrived, now - max(waiter.arrived, self._room_found_at))
            for waiter in self._line
        ]
        return self._taken()._replace(line=line)

    def grant(self, places: Sequence[int]) -> None:
        """Of the line that `load` gave."""
        for place in reversed(places):
            waiter = self._line.pop(place)
            if waiter.claim.purpose is Purpose.WAKE and not shortfall(self.measured, Load(), waiter.claim):
                self._room_found_at = time.monotonic()
            self._granted.append(waiter.claim)
            waiter.granted.set_result(True)

    def close(self) -> None:
        """The control loop has ended, so no more room will be made."""
        self._closed = True
        while self._line:
            self._line.pop().granted.set_result(False)

    async def _queue(self, claim: Claim, seconds: float | None) -> None:
        waiter = _Waiter(claim, time.monotonic(), asyncio.get_running_loop().create_future())
        self._line.append(waiter)
        self.changed.set()
        if self._closed:
            self.close()
        try:
            await asyncio.wait([waiter.granted], timeout=seconds and seconds * self._scale)
        except BaseException:
            if waiter.granted.done() and waiter.granted.result():
                self._give_back(claim)
            raise
        finally:
            if not waiter.granted.done():
                self._line.remove(waiter)
        if not waiter.granted.done():
            lack = shortfall(self.measured, self._taken(), claim)
            raise NoCapacity(lack or "others on its node are waiting for memory")
        if not waiter.granted.result():
            raise NoCapacity("its node is stopping")

    def _measure_soon(self) -> None:
        asyncio.get_running_loop().call_later(REMEASURE_SECONDS, self.changed.set)

    def _give_back(self, claim: Claim) -> None:
        self._granted.remove(claim)
        self._spent.append(claim)
        if self._line:
            self.changed.set()

    def _taken(self) -> Load:
        return Load(
            granted_mib=self.granted.total_mib,
            granted_disk_mib=sum(it.disk_mib for it in (*self._granted, *self._spent)),
            captures_left=CAPTURES_PER_CORE * cores()
            - sum(it.purpose is Purpose.CAPTURE for it in self._granted),
        )

    def _count(self, cpus: int, memory_mib: int) -> None:
        self.reserved.cpu_count += cpus
        self.reserved.memory_mib += memory_mib
        self.reserved.sandboxes = len(self._reservations)


def _left(limit: int, held: int) -> Supply:
    return Supply(max(limit - held, 0) >> 20, limit >> 20)


def _stalled_percent() -> float:
    """0 where the kernel was built or started without pressure stall information."""
    with contextlib.suppress(OSError):
        return float(Path("/proc/pressure/memory").read_text().split()[1].removeprefix("avg10="))
    return 0
