"""Which of the node's CPUs each guest runs on.

The quota is the limit. But programs size their thread pools by the CPUs that they may run on, and on a large
host a small guest would start far more workers than its memory holds. So a guest is pinned to one CPU for
each vCPU. The kernel then cannot move it, and the node has to: away from other busy guests.
"""

import asyncio
import collections
import contextlib
import itertools
import os
import random
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TypeVar

from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.processes import inner_id

BALANCE_SECONDS = 0.25
# A CPU that was idle for less than this share of the time may have guests waiting for it.
SATURATED = 0.1
# While every CPU is idle for at least this share, rounds are this far apart.
QUIET, QUIET_SECONDS = 0.7, 1.0
# Threads start while others are being moved, and inherit the old CPUs.
MAX_PASSES = 5
# Of the guests that were not busy when last seen, this many are looked at in each round, in turn.
LOOKS_PER_ROUND = 64
Key = TypeVar("Key")


def translate(chosen: Collection[int], old: list[int], new: list[int]) -> set[int]:
    """A thread keeps its choice among its guest's CPUs when those change. Any other choice stays as it is."""
    if not set(chosen) <= set(old):
        return set(chosen)
    if len(chosen) == len(old):
        return set(new)
    return {new[old.index(cpu) % len(new)] for cpu in chosen}


def spread(busy: Mapping[Key, list[int]], idle: Mapping[int, float]) -> dict[Key, list[int]]:
    """New CPUs for some of the busy guests, so that no saturated CPU has two more of them than another."""
    sharing = collections.Counter(cpu for cpus in busy.values() for cpu in cpus)
    moves = {}
    for key, cpus in busy.items():
        now = list(cpus)
        for index, cpu in enumerate(cpus):
            others = (other for other in idle if other not in now)
            target = min(others, key=lambda other: (sharing[other], -idle[other]), default=cpu)
            if idle.get(cpu, 1) < SATURATED and sharing[cpu] - sharing[target] >= 2:
                sharing.update({cpu: -1, target: 1})
                now[index] = target
        if now != cpus:
            moves[key] = now
    return moves


class Pinning:
    """One guest's CPUs."""

    def __init__(self, cgroup: Cgroup, cpus: list[int]) -> None:
        self._cgroup = cgroup
        self.cpus = cpus
        # Set while the guest runs, and so may be moved. It is called after each move.
        self.on_move: Callable[[], None] | None = None
        self._busy_periods = 0

    def choices(self) -> dict[int, list[int]]:
        """The CPUs of the threads that have set their own, by their ids in the guest."""
        masks = self._masks().items()
        return {inner_id(tid): sorted(mask) for tid, mask in masks if mask != set(self.cpus)}

    def restore(self, choices: Mapping[int, list[int]], old: list[int], *, but: int) -> None:
        for tid in set(self._cgroup.threads()) - {but}:
            _pin(tid, self.cpus)
            if choices and (chosen := choices.get(inner_id(tid))):
                _pin(tid, translate(chosen, old, self.cpus))

    def move(self, new: list[int]) -> None:
        old, self.cpus, moved = self.cpus, new, set[int]()
        for _ in range(MAX_PASSES):
            if not (left := {tid: mask for tid, mask in self._masks().items() if tid not in moved}):
                break
            for tid, mask in left.items():
                _pin(tid, translate(mask, old, new))
            moved |= left.keys()

    def is_busy(self) -> bool:
        """Whether a thread wants a CPU right now. That costs one read if the guest has been idle."""
        before, self._busy_periods = self._busy_periods, self._cgroup.busy_periods()
        return before != self._busy_periods and any(map(_is_runnable, self._cgroup.threads()))

    def _masks(self) -> dict[int, set[int]]:
        masks = {}
        for tid in self._cgroup.threads():
            with contextlib.suppress(ProcessLookupError):
                masks[tid] = os.sched_getaffinity(tid)
        return masks


class Cpus:
    def __init__(self) -> None:
        self._sharing = collections.Counter(dict.fromkeys(os.sched_getaffinity(0), 0))
        # The next to be looked at comes first.
        self._guests: collections.OrderedDict[Pinning, None] = collections.OrderedDict()
        self._busy: set[Pinning] = set()

    def __len__(self) -> int:
        return len(self._sharing)

    def choose(self, count: int) -> list[int]:
        """The least shared. Ties are broken at random because the host's other nodes choose too."""
        return sorted(self._sharing, key=lambda cpu: (self._sharing[cpu], random.random()))[:count]

    def take(self, guest: Pinning) -> None:
        self._guests[guest] = None
        self._guests.move_to_end(guest, last=False)
        self._sharing.update(cpu for cpu in guest.cpus if cpu in self._sharing)

    def give_back(self, guest: Pinning) -> None:
        if guest in self._guests:
            del self._guests[guest]
            self._sharing.subtract(cpu for cpu in guest.cpus if cpu in self._sharing)

    async def balance_forever(self) -> None:
        before: dict[int, float] = {}
        seconds = BALANCE_SECONDS
        while True:
            await asyncio.sleep(seconds)
            with contextlib.suppress(OSError):  # as when it is out of descriptors
                now = _idle_seconds() if len(self._guests) > 1 else {}
                known = self._sharing.keys() & before.keys() & now.keys()
                idle, before = {cpu: (now[cpu] - before[cpu]) / seconds for cpu in known}, now
                least = min(idle.values(), default=1)
                seconds = BALANCE_SECONDS if least < QUIET else QUIET_SECONDS
                if least < SATURATED:
                    self._balance(idle)

    def _balance(self, idle: Mapping[int, float]) -> None:
        in_turn = list(itertools.islice(self._guests, LOOKS_PER_ROUND))
        for guest in in_turn:
            self._guests.move_to_end(guest)
        suspects = (guest for guest in self._busy.union(in_turn) if guest in self._guests)
        self._busy = {guest for guest in suspects if guest.on_move and guest.is_busy()}
        for guest, cpus in spread({guest: guest.cpus for guest in self._busy}, idle).items():
            assert guest.on_move
            self.give_back(guest)
            try:
                guest.move(cpus)
                guest.on_move()
            finally:
                self.take(guest)


def _pin(tid: int, cpus: Collection[int]) -> None:
    # The thread may have ended, or have chosen CPUs that only another host has.
    with contextlib.suppress(OSError):
        os.sched_setaffinity(tid, cpus)


def _is_runnable(tid: int) -> bool:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{tid}/task/{tid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    return False


def _idle_seconds() -> dict[int, float]:
    rows = (
        line.split() for line in Path("/proc/stat").read_text().splitlines()[1:] if line.startswith("cpu")
    )
    return {int(row[0][3:]): (int(row[4]) + int(row[5])) / os.sysconf("SC_CLK_TCK") for row in rows}
