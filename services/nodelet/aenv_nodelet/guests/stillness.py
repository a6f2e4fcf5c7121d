"""How long a guest has gone with no request, no command, no use of the CPU and no packet."""

import contextlib
import time
from dataclasses import dataclass

from aenv_core.errors import AenvError
from aenv_nodelet.guests.envd import Activity
from aenv_nodelet.guests.guest import Guest

# Of one core. A process that only wakes to look at the clock stays below it.
IDLE_CPU_SHARE = 0.02


@dataclass(frozen=True)
class Sample:
    activity: Activity
    packets: int
    taken: float


def is_still(before: Sample, now: Sample) -> bool:
    # It falls when a process goes that nobody waits for, which is a sign of life too.
    cpu_seconds = abs(now.activity.cpu_ms - before.activity.cpu_ms) / 1000
    return (
        not (before.activity.busy or now.activity.busy)
        and now.packets == before.packets
        and cpu_seconds <= IDLE_CPU_SHARE * (now.taken - before.taken)
    )


class Stillness:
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

    async def look(self) -> float:
        """For how many seconds it has been still. 0 the first time, and if envd does not tell."""
        guest, before, self._last = self.guest, self._last, None
        with contextlib.suppress(AenvError, OSError):
            async with guest.asking() as envd:
                activity = await envd.activity()
            self._last = Sample(activity, guest.cell.network.packets(), time.monotonic())
        self.looked_at = time.monotonic()
        if not (before and self._last and is_still(before, self._last)):
            self._moved = self.looked_at
        return self.looked_at - self.since
