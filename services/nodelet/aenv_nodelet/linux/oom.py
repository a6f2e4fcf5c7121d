"""Whose limit the kernel's OOM killer acted for, and what a cgroup that is short of memory has read back.

A group's `oom_kill` counts its victims, whichever limit they were killed for. But the kernel announces that a
group has run out before it picks a victim. So a kill is the group's own if the group has just run out itself,
and none above it has since. cgroup v2 counts those announcements. v1 sends them to an eventfd, in the group
that ran out and in all below it, so a group's own are those that its parent did not get.
Nobody gets those that v1 sends while no nodelet runs, so a kill in that time counts as the node's.
"""

import contextlib
import math
import mmap
import os
import time
from pathlib import Path

from aenv_core.files import write_atomically
from aenv_nodelet.linux.cgroups import Cgroup

# The longest that the kernel takes from the announcement to the kill.
KILL_SECONDS = 5


class OomKills:
    def __init__(self, cgroup: Cgroup, record: Path) -> None:
        """`record` keeps the count for the next nodelet."""
        self._folder, self._unified, self._record = cgroup.memory, cgroup.unified, record
        # Held open, so that it can be read on a node that is out of descriptors.
        self._events = -1
        self._alarms: list[_Alarm] = []
        # The kills at the group's own limit, and when the last was noticed.
        self.own, self.own_at = 0, -math.inf
        self._shortages, self._short_at, self._above = 0, -math.inf, 0

    def open(self) -> None:
        name = "memory.events" if self._unified else "memory.oom_control"
        self._events = os.open(self._folder / name, os.O_RDONLY)
        if self._record.exists():
            self.own, self._shortages = map(int, self._record.read_text().split())
        if self._unified:
            return
        self._shortages = 0
        for folder in (self._folder, self._folder.parent):
            self._alarms.append(_Alarm(folder))

    def any_from_above(self) -> bool:
        """Whether a process was killed for a limit above the group, or for the host. Updates `own`."""
        kills, now = self._counter("oom_kill"), time.monotonic()
        if (shortages := self._count_own()) > self._shortages:
            self._shortages, self._short_at, self._above = shortages, now, self._count_above()
        if kills > self.own and now - self._short_at < KILL_SECONDS and self._above == self._count_above():
            self.own, self.own_at = kills, now
            with contextlib.suppress(OSError):
                write_atomically(self._record, b"%d %d" % (kills, shortages))
        return kills > self.own

    def close(self) -> None:
        while self._alarms:
            os.close(self._alarms.pop().fd)
        if self._events >= 0:
            os.close(self._events)
            self._events = -1

    def _counter(self, name: str) -> int:
        return _field(os.pread(self._events, 4096, 0), name)

    def _count_own(self) -> int:
        if self._unified:
            return self._counter("oom")
        # The parent is told first, so in this order a race can only count too few for a moment.
        return self._alarms[0].count() - self._alarms[1].count()

    def _count_above(self) -> int:
        if not self._unified:
            return self._alarms[1].count()
        files = (folder / "memory.events.local" for folder in self._folder.parents)
        return sum(_field(file.read_bytes(), "oom") for file in files if file.exists())


class _Alarm:
    """Counts how often a v1 group, or one above it, runs out of memory."""

    def __init__(self, folder: Path) -> None:
        self._count = 0
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        try:
            with (folder / "memory.oom_control").open("rb") as control:
                (folder / "cgroup.event_control").write_text(f"{self.fd} {control.fileno()}")
        except OSError:
            os.close(self.fd)
            raise

    def count(self) -> int:
        with contextlib.suppress(BlockingIOError):
            self._count += os.eventfd_read(self.fd)
        return self._count


def refaulted_bytes(cgroup: Cgroup) -> int:
    """How much of its files the group has read again after it had to drop them."""
    return _field((cgroup.memory / "memory.stat").read_bytes(), "workingset_refault_file") * mmap.PAGESIZE


def _field(text: bytes, name: str) -> int:
    words = text.split()
    return int(words[words.index(name.encode()) + 1])
