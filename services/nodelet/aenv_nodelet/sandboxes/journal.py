"""What a sandbox has done lately: its log and commands, and samples of its use of resources."""

import asyncio
import contextlib
import time
from collections import deque

import structlog

from aenv_core.errors import AenvError
from aenv_core.v1.nodelet_pb2 import History
from aenv_core.v1.sandbox_pb2 import GetLogsRequest, GetMetricsRequest, LogEntry, Metric
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.runtimes.interface import Strain
from aenv_nodelet.sandboxes.strain import StrainLog
from aenv_nodelet.sandboxes.trajectory import Trajectory

log = structlog.get_logger()

MAX_REPLY_ENTRIES = 1000
MAX_SAMPLES = 240
# A sample that is no older than this is not taken again.
FRESH_SECONDS = 5
# How long somebody who reads a sandbox's events waits for its envd.
CATCH_UP_SECONDS = 1


class Journal:
    def __init__(self, strain: StrainLog, trajectory: Trajectory, scale: float) -> None:
        self._scale = scale
        self.strain = strain
        self._trajectory = trajectory
        # Serialized, which takes a tenth of the memory.
        self._samples: deque[bytes] = deque(maxlen=MAX_SAMPLES)
        self.asked_at = time.monotonic()

    @property
    def latest(self) -> Metric | None:
        return Metric.FromString(self._samples[-1]) if self._samples else None

    def note(self, message: str, level: str = "info") -> None:
        getattr(log, "warning" if level == "warn" else level)(message)
        entry = LogEntry(level=level, source="nodelet", message=message[:500])
        entry.time.FromNanoseconds((outbox := self._trajectory.outbox).now())
        outbox.add(History.Item(sandbox_id=self._trajectory.sandbox_id, log=entry))

    def measure(self, guest: Guest) -> bool:
        """Notes the guest's strain if the host can see it, and says whether it could."""
        with contextlib.suppress(OSError):
            if not guest.machine.stopped and (strain := guest.machine.strain()):
                self.strain.note(guest.machine, strain, self._scale)
                return True
        return False

    async def catch_up(self, guest: Guest) -> None:
        """Gives notice of every process killed for memory so far, and notes the commands that have ended."""
        measured = self.measure(guest)
        if not guest.machine.frozen and not guest.held_back:
            with contextlib.suppress(AenvError, TimeoutError):
                async with asyncio.timeout(CATCH_UP_SECONDS * self._scale):
                    if not measured:
                        await self._ask(guest)
                    await self._trajectory.catch_up(guest)
        self.strain.tell_kills()

    async def sample(self, guest: Guest) -> None:
        """Raises if envd does not answer."""
        guest.used.clear()
        self.asked_at = time.monotonic()
        self._samples.append((await self._ask(guest)).SerializeToString())
        await self._trajectory.catch_up(guest)

    async def metrics(self, request: GetMetricsRequest, guest: Guest | None) -> list[Metric]:
        if guest and (not self._samples or time.monotonic() - self.asked_at >= FRESH_SECONDS):
            with contextlib.suppress(AenvError):
                await self.sample(guest)
        if request.latest:
            return [latest] if (latest := self.latest) else []
        # Callers give whole seconds, and mean both ends to count.
        start = request.start.seconds
        end = request.end.seconds if request.HasField("end") else float("inf")
        return [
            metric for metric in map(Metric.FromString, self._samples) if start <= metric.time.seconds <= end
        ]

    async def logs(self, request: GetLogsRequest, guest: Guest | None) -> list[LogEntry]:
        """Those of envd."""
        since, entries = request.start.ToNanoseconds(), list[LogEntry]()
        if guest:
            with contextlib.suppress(AenvError):
                async with guest.asking() as envd:
                    entries += await envd.logs(max(since - 1, 0))
        entries = [entry for entry in entries if entry.time.ToNanoseconds() >= since]
        return entries[:MAX_REPLY_ENTRIES]

    async def _ask(self, guest: Guest) -> Metric:
        machine = guest.machine
        async with guest.asking() as envd:
            usage = await envd.usage()
        if not self.measure(guest) and not machine.stopped:
            full = usage.mem_used > 0.75 * usage.mem_total
            self.strain.note(guest, Strain(usage.oom_kills, usage.refaulted, full), self._scale)
        metric = usage.metric()
        metric.oom_kills, metric.thrashing = self.strain.oom_kills, self.strain.thrashing
        return metric
