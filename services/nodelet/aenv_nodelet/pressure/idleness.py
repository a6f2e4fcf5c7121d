"""How long a guest has gone with no request, command, use of the CPU or packet, and may go on so."""

import contextlib
import math
import time
from dataclasses import dataclass

from aenv_core.errors import AenvError
from aenv_nodelet.envd.control import Activity
from aenv_nodelet.guests.guest import Guest

# Of one core. A process that only wakes to look at the clock stays below it.
IDLE_CPU_SHARE = 0.02
# A server's tick may hide a timer of its own, so it is woken now and then: after as long as it has had no
# client, and at least this long. Such a timer is then late by no more than it had been set for, or than this.
MIN_TICKLESS_SECONDS = 10


@dataclass(frozen=True)
class Sample:
    activity: Activity
    packets: int
    taken: float


def is_idle(before: Sample, now: Sample) -> bool:
    # It falls when a process goes that nobody waits for, which is a sign of life too.
    cpu_seconds = abs(now.activity.cpu_ms - before.activity.cpu_ms) / 1000
    return (
        not (before.activity.busy or now.activity.busy)
        and now.packets == before.packets
        and cpu_seconds <= IDLE_CPU_SHARE * (now.taken - before.taken)
    )


def seconds_to_spare(activity: Activity, idle_seconds: float, *, keeps_time: bool, scale: float) -> float:
    """How long an idle guest may hibernate. Unless its clock `keeps_time`, every timer would be late."""
    timer = math.inf if activity.timer_ms is None else activity.timer_ms / 1000 if keeps_time else 0
    return min(timer, max(idle_seconds, MIN_TICKLESS_SECONDS * scale)) if activity.ticks else timer


class Idleness:
    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self._last: Sample | None = None
        self._moved = self.looked_at = time.monotonic()

    @property
    def since(self) -> float:
        """The last sign of life that is known."""
        return max(self._moved, self.guest.last_traffic)

    @property
    def was_busy(self) -> bool:
        return self._last is None or self._last.activity.busy

    @property
    def has_had_packets(self) -> bool:
        """Since the last look."""
        return self._last is None or self.guest.cell.network.packets() != self._last.packets

    def next_timer(self, *, applies_lag: bool, scale: float) -> float:
        """By when it has to run again, as of the last look. A time of `time.monotonic`, or infinity."""
        if self._last is None:
            return 0
        activity, taken = self._last.activity, self._last.taken
        # Some microVMs' clocks run on between a capture and a restore. Its last one has shown whether.
        keeps_time = applies_lag or activity.behind_ms < self.guest.away_ms / 2
        idle_seconds = taken - self.guest.last_traffic
        return taken + seconds_to_spare(activity, idle_seconds, keeps_time=keeps_time, scale=scale)

    async def look(self) -> float:
        """For how many seconds it has been idle. 0 the first time, and if envd does not tell."""
        guest, before, self._last = self.guest, self._last, None
        with contextlib.suppress(AenvError, OSError):
            async with guest.asking() as envd:
                activity = await envd.activity()
            self._last = Sample(activity, guest.cell.network.packets(), time.monotonic())
        self.looked_at = time.monotonic()
        if not (before and self._last and is_idle(before, self._last)):
            self._moved = self.looked_at
        return self.looked_at - self.since
