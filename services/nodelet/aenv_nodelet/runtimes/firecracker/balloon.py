"""Giving back to the host the memory that a guest has stopped using.

A balloon that stays inflated takes memory that the guest may need, and hides it from the programs that size
themselves by what is free. So this one only sweeps: it inflates over free pages, which the host then drops,
and deflates at once. The guest keeps all of its memory, and the host backs a page again when it is touched.

Where Firecracker has free page reporting the guest gives back large free blocks by itself, and sweeps are
left with small ones and with the page cache.
"""

import asyncio
import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from aenv_core.errors import AenvError
from aenv_core.tables.firecracker import FirecrackerSettings
from aenv_nodelet.runtimes.firecracker.api import Api

MIB = 1 << 20
# A sweep dirties about 2% of what it passes over, so less than this is not worth one.
WORTHWHILE = 32 * MIB
# A guest's statistics are up to one interval old, so they are trusted only if less than this has changed.
STEADY = 8 * MIB
IDLE_CPU_SHARE = 0.25
POLL_SECONDS = 0.05
STALL_SECONDS = 1


class Statistics(BaseModel):
    """In bytes, and as the guest claims."""

    actual_mib: int = Field(ge=0)
    total_memory: int = Field(ge=0)
    free_memory: int = Field(ge=0)
    available_memory: int = Field(ge=0)


@dataclass(frozen=True)
class Sample:
    guest: Statistics
    # The bytes that the host holds for this VMM alone.
    private: int
    cpu_seconds: float
    taken: float

    @property
    def used(self) -> int:
        return self.guest.total_memory - self.guest.free_memory


@dataclass
class Baseline:
    """What was found after the last sweep. Shared pages are used but not private, so only changes compare."""

    private: int
    used: int
    private_after_squeeze: int


def squeezes(now: Sample, before: Sample, baseline: Baseline) -> bool:
    """Whether the guest is idle, with page cache that the host has had to back since the last squeeze."""
    idle = now.cpu_seconds - before.cpu_seconds <= IDLE_CPU_SHARE * (now.taken - before.taken)
    cache = now.guest.available_memory - now.guest.free_memory
    return idle and min(cache, now.private - baseline.private_after_squeeze) >= WORTHWHILE


def inflation(now: Sample, before: Sample, baseline: Baseline, *, squeeze: bool) -> int:
    """How many MiB to sweep. With `squeeze`, so many that the guest has to drop its page cache."""
    if abs(now.private - before.private) > STEADY or abs(now.used - before.used) > STEADY:
        return 0
    guest = now.guest
    reserve = max(guest.total_memory // 20, 16 * MIB)
    wasted = (now.private - baseline.private) - (now.used - baseline.used)
    if squeeze:
        wanted = guest.available_memory - reserve
    elif min(wasted, now.private) >= WORTHWHILE:
        # The guest hands out what it freed last first, but not exactly.
        wanted = min(guest.free_memory - reserve, 2 * wasted)
    else:
        return 0
    return max(min(wanted, guest.total_memory - reserve), 0) // MIB


class Balloon:
    def __init__(self, api: Api, settings: FirecrackerSettings, deadline_scale: float) -> None:
        self._api = api
        self._settings = settings
        self._scale = deadline_scale
        self._baseline: Baseline | None = None
        self._last: Sample | None = None
        # Whether Firecracker may have a target above 0.
        self.inflated = False

    async def check(self) -> None:
        """To be called once an interval. If it is cancelled, `deflate` must follow."""
        before, now = self._last, await self._sample()
        self._last = now
        if now and self._baseline is None:
            self._baseline = Baseline(private=0, used=now.used, private_after_squeeze=0)
        if not (now and before and self._baseline):
            return
        squeeze = squeezes(now, before, self._baseline) and self._host_is_short()
        if mib := inflation(now, before, self._baseline, squeeze=squeeze):
            await self._sweep(mib)
            self._baseline.private, self._baseline.used = _private_bytes(self._api.pid), now.used
            if squeeze:
                self._baseline.private_after_squeeze = self._baseline.private
            # Its next statistics may have been taken with the balloon in place.
            self._last = None
        self._baseline.private_after_squeeze = min(self._baseline.private_after_squeeze, now.private)

    async def deflate(self) -> None:
        if self.inflated:
            await self._api.call("PATCH", "/balloon", {"amount_mib": 0})
            self.inflated = False

    async def _sweep(self, mib: int) -> None:
        self.inflated = True
        try:
            await self._api.call("PATCH", "/balloon", {"amount_mib": mib})
            reached, since = 0, time.monotonic()
            while reached < mib and time.monotonic() - since < STALL_SECONDS * self._scale:
                await asyncio.sleep(POLL_SECONDS * self._scale)
                if (guest := await self._statistics()) and guest.actual_mib > reached:
                    reached, since = guest.actual_mib, time.monotonic()
        except AenvError:
            await self.deflate()
            raise
        await self.deflate()

    async def _sample(self) -> Sample | None:
        if (guest := await self._statistics()) is None or guest.actual_mib:
            return None
        pid = self._api.pid
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        cpu_seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
        return Sample(guest, _private_bytes(pid), cpu_seconds, time.monotonic())

    async def _statistics(self) -> Statistics | None:
        """None until the guest's driver has sent some."""
        with contextlib.suppress(ValidationError):
            return Statistics.model_validate(await self._api.call("GET", "/balloon/statistics"))
        return None

    def _host_is_short(self) -> bool:
        text = Path("/proc/meminfo").read_text()
        percent = 100 * _field(text, "MemAvailable") / _field(text, "MemTotal")
        return percent < self._settings.reclaim_cache_below_percent


def _private_bytes(pid: int) -> int:
    return _field(Path(f"/proc/{pid}/status").read_text(), "RssAnon")


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}:\s*([0-9]+) kB", text, re.MULTILINE)
    return int(match[1]) << 10 if match else 0
