"""What a node may promise, and whether one more sandbox fits."""

import os
from pathlib import Path
from typing import NamedTuple

from aenv_core.errors import NoCapacity
from aenv_core.tables.node import NodeSettings
from aenv_core.v1.nodelet_pb2 import Capacity
from aenv_core.v1.sandbox_pb2 import Resources

# A node starts nothing while less than this is free: the smaller of the two.
FLOOR_MIB = 512
FLOOR_SHARE = 0.03


class Supply(NamedTuple):
    free_mib: int = 0
    total_mib: int = 0

    @property
    def used_percent(self) -> int:
        return (self.total_mib - self.free_mib) * 20 // max(self.total_mib, 1) * 5

    @property
    def exhausted(self) -> bool:
        return self.free_mib < min(FLOOR_MIB, self.total_mib * FLOOR_SHARE)


class Promises:
    def __init__(self, settings: NodeSettings) -> None:
        self._node = settings.id
        self._host_memory_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        self.capacity = Capacity(
            cpu_count=min(int(len(os.sched_getaffinity(0)) * settings.cpu_overcommit), (1 << 32) - 1),
            memory_mib=int(self._host_memory_mib * settings.memory_overcommit),
            sandboxes=settings.max_sandboxes,
        )
        self._held: dict[str, tuple[int, int]] = {}
        self._cpus = self._memory_mib = 0
        self.memory = self.disk = Supply()

    @property
    def promised(self) -> Capacity:
        return Capacity(cpu_count=self._cpus, memory_mib=self._memory_mib, sandboxes=len(self._held))

    def measure(self, memory: Supply, folder: Path) -> None:
        """Notes what is really free, of memory and of the folder's disk."""
        self.memory = memory
        disk = os.statvfs(folder)
        self.disk = Supply(disk.f_bavail * disk.f_frsize >> 20, disk.f_blocks * disk.f_frsize >> 20)

    def admit(self, sandbox_id: str, wanted: Resources) -> None:
        if len(self._held) >= self.capacity.sandboxes:
            limit = f"it runs {len(self._held)} sandboxes (node.max_sandboxes)"
        elif self._cpus + wanted.cpu_count > self.capacity.cpu_count:
            limit = f"{self._cpus} of its {self.capacity.cpu_count} CPUs are promised (node.cpu_overcommit)"
        elif self._memory_mib + wanted.memory_mib > self.capacity.memory_mib:
            limit = f"{self._memory_mib} of its {self.capacity.memory_mib} MiB are promised"
            limit += " (node.memory_overcommit)"
        elif wanted.memory_mib > self._host_memory_mib:
            limit = f"it has only {self._host_memory_mib} MiB of memory"
        elif self.memory.exhausted:
            limit = f"only {self.memory.free_mib} MiB of its memory are free"
        elif self.disk.exhausted:
            limit = f"only {self.disk.free_mib} MiB of its disk are free"
        else:
            self.hold(sandbox_id, wanted)
            return
        raise NoCapacity(f"node {self._node} has no room for sandbox {sandbox_id}: {limit}")

    def hold(self, sandbox_id: str, resources: Resources) -> None:
        self.release(sandbox_id)
        self._held[sandbox_id] = (resources.cpu_count, resources.memory_mib)
        self._cpus += resources.cpu_count
        self._memory_mib += resources.memory_mib

    def release(self, sandbox_id: str) -> None:
        cpus, memory_mib = self._held.pop(sandbox_id, (0, 0))
        self._cpus -= cpus
        self._memory_mib -= memory_mib
