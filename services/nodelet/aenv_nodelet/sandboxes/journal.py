"""What a sandbox has done lately: a bounded log, and samples of its use of resources."""

import asyncio
import contextlib
import math
import random
import time
from collections import deque

import structlog

from aenv_core.errors import AenvError
from aenv_core.v1.sandbox_pb2 import GetLogsRequest, GetMetricsRequest, LogEntry, Metric
from aenv_nodelet.guests.guest import Guest

log = structlog.get_logger()

MAX_ENTRIES = 100
MAX_REPLY_ENTRIES = 1000
MAX_SAMPLES = 240
# Asking costs the guest some CPU and dirties its memory, so one that nobody talks to is asked seldom.
BUSY_SECONDS = 5
IDLE_SECONDS = 300


class Journal:
    def __init__(self) -> None:
        # Serialized, which takes a tenth of the memory.
        self._entries: deque[bytes] = deque(maxlen=MAX_ENTRIES)
        self._samples: deque[bytes] = deque(maxlen=MAX_SAMPLES)
        self._asked_at = time.monotonic()

    def note(self, message: str, level: str = "info") -> None:
        getattr(log, "warning" if level == "warn" else level)(message)
        entry = LogEntry(level=level, source="nodelet", message=message[:500])
        entry.time.GetCurrentTime()
        self._entries.append(entry.SerializeToString())

    async def sample_forever(self, guest: Guest, scale: float) -> None:
        step = BUSY_SECONDS * scale
        while True:
            # Idle guests are asked in batches, since waking the nodelet costs more than the call.
            batch_at = math.ceil((self._asked_at + IDLE_SECONDS * scale) / step) * step
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(batch_at - time.monotonic()):
                    await guest.used.wait()
                    # Not at once, when the guest has better things to do.
                    left = self._asked_at + step - time.monotonic()
                    await asyncio.sleep(max(left, 0) + random.uniform(0, step / 2))
            if time.monotonic() - self._asked_at >= step:
                await self.sample(guest)

    async def sample(self, guest: Guest) -> None:
        guest.used.clear()
        self._asked_at = time.monotonic()
        with contextlib.suppress(AenvError):
            async with guest.asking() as envd:
                self._samples.append((await envd.metric()).SerializeToString())

    async def metrics(self, request: GetMetricsRequest, guest: Guest | None) -> list[Metric]:
        if guest and (not self._samples or time.monotonic() - self._asked_at >= BUSY_SECONDS):
            await self.sample(guest)
        # Callers give whole seconds, and mean both ends to count.
        start = request.start.seconds
        end = request.end.seconds if request.HasField("end") else float("inf")
        return [
            metric for metric in map(Metric.FromString, self._samples) if start <= metric.time.seconds <= end
        ]

    async def logs(self, request: GetLogsRequest, guest: Guest | None) -> list[LogEntry]:
        since = request.start.ToNanoseconds()
        entries = list(map(LogEntry.FromString, self._entries))
        if guest:
            with contextlib.suppress(AenvError):
                async with guest.asking() as envd:
                    entries += await envd.logs(max(since - 1, 0))
        entries = [entry for entry in entries if entry.time.ToNanoseconds() >= since]
        entries.sort(key=lambda entry: entry.time.ToNanoseconds())
        return entries[: min(request.limit or MAX_REPLY_ENTRIES, MAX_REPLY_ENTRIES)]
