"""Giving back to the host the memory that a guest has stopped using.

A balloon that stays inflated takes memory that the guest may need, and hides it from the programs that size
themselves by what is free. So this one only sweeps: it inflates over free pages, which the host then drops,
and deflates at once. The guest keeps all of its memory, and the host backs a page again when it is touched.

Where Firecracker has free page reporting the guest gives back large free blocks by itself, and sweeps are
left with small ones. Page cache becomes free in two ways: a guest that has filled much of it is told to drop
what has gone cold, and on a host that is short a sweep squeezes all of it out of an idle guest.

The guest's statistics come from envd, when they are needed. The device's own are of no use: before 1.14,
Firecracker gives up on them at the first counter that it does not know, and Linux 6.12 sends several.
"""

import asyncio
import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from aenv_core.errors import AenvError
from aenv_core.tables import FirecrackerSettings
from aenv_nodelet.envd.control import Envd, Memory
from aenv_nodelet.linux.processes import private_bytes
from aenv_nodelet.runtimes.firecracker.api import Api

MIB = 1 << 20
# A sweep dirties about 2% of what it passes over, so less than this is not worth one.
WORTHWHILE = 32 * MIB
# A guest whose memory has changed by more than this in an interval is left to its work.
STEADY = 8 * MIB
IDLE_CPU_SHARE = 0.25
ANSWER_SECONDS = 5
POLL_SECONDS = 0.05
STALL_SECONDS = 1
# Of the device's statistics. With them off, Firecracker would not tell the balloon's size.
LONGEST_PERIOD = 0xFFFF


@dataclass(frozen=True)
class Usage:
    """As the host sees it."""

    # The bytes that it holds for this VMM alone.
    private: int
    cpu_seconds: float
    taken: float


@dataclass(frozen=True)
class Swept:
    """What the last sweep left. Shared pages are used but not private, so only changes can be compared."""

    private: int
    used: int


def is_idle(now: Usage, before: Usage) -> bool:
    return now.cpu_seconds - before.cpu_seconds <= IDLE_CPU_SHARE * (now.taken - before.taken)


def should_reclaim(guest: Memory) -> bool:
    """Cold cache that came with the snapshot goes too, though it is shared. So it must be the lesser part."""
    if guest.reclaiming:
        return guest.new_cache >= WORTHWHILE
    return guest.new_cache >= max(2 * WORTHWHILE, guest.cache // 2)


def inflation(guest: Memory, private: int, swept: Swept | None, *, squeeze: bool) -> int:
    """How many MiB to sweep. With `squeeze`, so many that the guest has to drop its page cache."""
    reserve = max(guest.total // 20, 16 * MIB)
    wasted = (private - swept.private) - (guest.used - swept.used) if swept else private
    if squeeze:
        wanted = guest.available - reserve
    elif wasted >= WORTHWHILE:
        # The guest hands out first what it freed last, but not exactly.
        wanted = min(guest.free - reserve, 2 * min(wasted, private))
    else:
        return 0
    return max(min(wanted, guest.total - reserve), 0) // MIB


class Balloon:
    def __init__(self, api: Api, envd: Envd, settings: FirecrackerSettings, deadline_scale: float) -> None:
        self._api = api
        self._envd = envd
        self._settings = settings
        self._scale = deadline_scale
        self._swept: Swept | None = None
        self._private_after_squeeze = 0
        self._reclaiming = False
        # At the last check, if there was enough to gain then.
        self._before: Usage | None = None
        # Whether Firecracker may have a target above 0.
        self.inflated = False

    async def check(self) -> None:
        """To be called once an interval. If it is cancelled, `settle` must follow."""
        before, self._before, private = self._before, None, private_bytes(self._api.pid)
        self._private_after_squeeze = min(self._private_after_squeeze, private)
        if private < WORTHWHILE and not self._reclaiming:
            self._swept = None
            return
        now = self._before = self._usage()
        if not before or abs(now.private - before.private) > STEADY:
            return
        async with asyncio.timeout(ANSWER_SECONDS * self._scale):
            guest = await self._envd.memory()
            seconds = self._settings.cold_cache_seconds if should_reclaim(guest) else 0
            if guest.reclaiming != bool(seconds):
                await self._envd.reclaim(seconds)
            self._reclaiming = bool(seconds)
        cache = min(guest.available - guest.free, now.private - self._private_after_squeeze)
        squeeze = cache >= WORTHWHILE and is_idle(now, before) and self._host_is_short()
        if mib := inflation(guest, now.private, self._swept, squeeze=squeeze):
            await self._sweep(mib)
            self._swept = Swept(private_bytes(self._api.pid), guest.used - squeeze * cache)
            if squeeze:
                self._private_after_squeeze = self._swept.private

    async def settle(self) -> None:
        """Leaves the guest with all of its memory."""
        if self.inflated:
            await self._api.call("PATCH", "/balloon", {"amount_mib": 0})
            self.inflated = False

    async def _sweep(self, mib: int) -> None:
        self.inflated = True
        with contextlib.suppress(AenvError):
            await self._api.call("PATCH", "/balloon", {"amount_mib": mib})
            reached, since = 0, time.monotonic()
            while reached < mib and time.monotonic() - since < STALL_SECONDS * self._scale:
                await asyncio.sleep(POLL_SECONDS * self._scale)
                if (actual := (await self._api.call("GET", "/balloon/statistics"))["actual_mib"]) > reached:
                    reached, since = actual, time.monotonic()
        await self.settle()

    def _usage(self) -> Usage:
        user, system = Path(f"/proc/{self._api.pid}/stat").read_bytes().rpartition(b")")[2].split()[11:13]
        cpu_seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
        return Usage(private_bytes(self._api.pid), cpu_seconds, time.monotonic())

    def _host_is_short(self) -> bool:
        text = Path("/proc/meminfo").read_text()
        percent = 100 * _field(text, "MemAvailable") / _field(text, "MemTotal")
        return percent < self._settings.reclaim_cache_below_percent


def _field(text: str, name: str) -> int:
    match = re.search(rf"^{name}:\s*([0-9]+) kB", text, re.MULTILINE)
    return int(match[1]) << 10 if match else 0
