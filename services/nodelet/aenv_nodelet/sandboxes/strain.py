"""How a sandbox fares at its own memory limit: the processes that were killed, and whether it thrashes."""

import math
import time
import weakref
from collections.abc import Callable, Iterable

from aenv_core.v1.sandbox_pb2 import Notice
from aenv_nodelet.runtimes.interface import Strain

# A guest whose memory is full thrashes if it reads this much a second again, over at least that long.
THRASHING_BYTES = 4 << 20
WINDOW_SECONDS = 2
# Between two notices of a kind.
NOTICE_SECONDS = 60

Notify = Callable[[Notice.Kind.ValueType, str], None]


class StrainLog:
    """Each machine counts from zero, and a sandbox gets a new one whenever it wakes."""

    def __init__(self, notify: Notify, notices: Iterable[Notice]) -> None:
        """`notices` are those that an earlier nodelet gave."""
        self._said = {notice.detail for notice in notices}
        self._notify = notify
        self.oom_kills = self._told_kills = self._machines_kills = 0
        self.thrashing = False
        self._machine: Callable[[], object] = lambda: None
        # When the present window began, and the bytes read again by then.
        self._window = (0.0, 0)
        self._told_at = dict.fromkeys((Notice.KIND_OOM_KILL, Notice.KIND_THRASHING), -math.inf)

    def restart(self) -> None:
        self.oom_kills = self._told_kills = 0
        self._said.clear()

    def note(self, counter: object, strain: Strain, scale: float) -> None:
        """`counter` is the machine or the guest that the figures began with."""
        now = time.monotonic()
        if self._machine() is not counter or strain.oom_kills < self._machines_kills:
            self._machine, self._machines_kills, self.thrashing = weakref.ref(counter), 0, False
            self._window = now, strain.refaulted_bytes
        self.oom_kills += strain.oom_kills - self._machines_kills
        self._machines_kills = strain.oom_kills
        if (seconds := now - self._window[0]) >= WINDOW_SECONDS:
            rate = (strain.refaulted_bytes - self._window[1]) / seconds
            self.thrashing = strain.full and rate * scale >= THRASHING_BYTES
            self._window = now, strain.refaulted_bytes
            if self.thrashing and self._is_due(Notice.KIND_THRASHING):
                self._tell(
                    Notice.KIND_THRASHING,
                    f"it is at its memory limit, and reads back {rate / 2**20:.1f} MiB of its files a second",
                )
        if self._is_due(Notice.KIND_OOM_KILL):
            self.tell_kills()

    def tell_kills(self) -> None:
        if self.oom_kills > self._told_kills:
            self._told_kills = self.oom_kills
            detail = f"the kernel has killed {self.oom_kills} of its processes at the sandbox's memory limit"
            if detail not in self._said:
                self._tell(Notice.KIND_OOM_KILL, detail)

    def _is_due(self, kind: Notice.Kind.ValueType) -> bool:
        return time.monotonic() - self._told_at[kind] >= NOTICE_SECONDS

    def _tell(self, kind: Notice.Kind.ValueType, detail: str) -> None:
        self._told_at[kind] = time.monotonic()
        self._notify(kind, detail)
