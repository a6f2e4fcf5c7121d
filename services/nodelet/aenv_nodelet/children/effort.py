"""Telling a process that hangs from one that a busy host starves, by what its threads are doing."""

import contextlib
import os
import re
from pathlib import Path
from typing import NamedTuple

# How long a process may go without answering while it sleeps, while it runs, and in one wait in the kernel.
ASLEEP_SECONDS = 10
RUNNING_SECONDS = 30
BLOCKED_SECONDS = 60
_THREAD = re.compile(rb"\nState:\t(.).*\nvoluntary_ctxt_switches:\t(\d+)", re.DOTALL)


class Effort(NamedTuple):
    # With that of the children that it has reaped.
    cpu_seconds: float = 0
    # Whether a thread has a CPU or waits for one.
    runnable: bool = False
    # The threads that wait for a disk or for memory. Each has a number that changes with its next wait.
    blocked: frozenset[tuple[str, int]] = frozenset()

    @classmethod
    def of(cls, pid: int) -> "Effort":
        """A process that is gone makes none."""
        ticks, threads = 0, []
        with contextlib.suppress(OSError):
            ticks = sum(map(int, Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[11:15]))
            for tid in os.listdir(f"/proc/{pid}/task"):
                with contextlib.suppress(OSError):
                    if found := _THREAD.search(Path(f"/proc/{pid}/task/{tid}/status").read_bytes()):
                        threads.append((tid, found[1], int(found[2])))
        return cls(
            ticks / os.sysconf("SC_CLK_TCK"),
            any(state == b"R" for _, state, _ in threads),
            frozenset((tid, waits) for tid, state, waits in threads if state == b"D"),
        )


class Patience:
    """For one answer from one process. Waiting for a CPU, or for a disk that still moves, uses none of it."""

    def __init__(self, pid: int, scale: float) -> None:
        self._pid = pid
        self._scale = scale
        self._first = self._last = Effort.of(pid)
        self._asleep = self._blocked = 0.0

    def has_run_out(self, seconds: float) -> bool:
        """To be called after each wait. Counting waits charges nothing for a caller that was held up."""
        before, self._last = self._last, (now := Effort.of(self._pid))
        asleep = not (now.runnable or now.blocked) and now.cpu_seconds == before.cpu_seconds
        self._asleep += seconds * asleep
        self._blocked = self._blocked + seconds if now.blocked & before.blocked else 0
        return self._scale <= max(
            self._asleep / ASLEEP_SECONDS,
            self._blocked / BLOCKED_SECONDS,
            (now.cpu_seconds - self._first.cpu_seconds) / RUNNING_SECONDS,
        )
