"""A guest's share of CPU, memory and processes."""

import collections
import contextlib
import errno
import os
import random

from aenv_nodelet.linux.cgroups import Cgroup

# What CRIU itself needs while it restores, beyond the guest's own.
CRIU_BYTES = 64 << 20
CRIU_PROCESSES = 64


class Cpus:
    """Gives each guest as many of the node's CPUs as it has vCPUs, the least shared first.

    The quota is the limit. But programs size their thread pools by the CPUs they may run on, and on a
    large host a small guest would start far more workers than its memory holds.
    """

    def __init__(self) -> None:
        self._guests = collections.Counter(dict.fromkeys(os.sched_getaffinity(0), 0))

    def __len__(self) -> int:
        return len(self._guests)

    def choose(self, count: int) -> list[int]:
        # Ties are broken at random because the host's other nodes choose too.
        return sorted(self._guests, key=lambda cpu: (self._guests[cpu], random.random()))[:count]

    def take(self, cpus: list[int]) -> None:
        self._guests.update(cpu for cpu in cpus if cpu in self._guests)

    def give_back(self, cpus: list[int]) -> None:
        self._guests.subtract(cpu for cpu in cpus if cpu in self._guests)


def pin(cgroup: Cgroup, cpus: list[int], *, but: int | None = None) -> None:
    for thread in (cgroup.pids / ("cgroup.threads" if cgroup.unified else "tasks")).read_text().split():
        if int(thread) != but:
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)


def tighten(cgroup: Cgroup, cpu_count: int, memory_bytes: int, processes: int) -> None:
    """Lowers the limits of a restored guest, without killing any of it.

    A restore can need more than the original did, as some pages that processes shared come back as
    copies. Such a guest keeps what it holds, and gets no more.
    """
    usage = cgroup.memory / ("memory.current" if cgroup.unified else "memory.usage_in_bytes")
    if cgroup.unified and int(usage.read_text()) > memory_bytes:
        # Unlike memory.max, this reclaims without killing.
        (cgroup.memory / "memory.high").write_text(str(memory_bytes))
        (cgroup.memory / "memory.high").write_text("max")
        memory_bytes = max(memory_bytes, int(usage.read_text()))
    try:
        cgroup.limit(cpu_count, memory_bytes, processes)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        cgroup.limit(cpu_count, int(usage.read_text()) + (1 << 20), processes)
