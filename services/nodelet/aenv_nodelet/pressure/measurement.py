"""What a node has free, and the margins that it keeps. Sizes are in MiB."""

from collections.abc import Sequence
from typing import NamedTuple

from aenv_nodelet.layers.disk_space import DiskMargins

# Shares of what guests could have, and their bounds. The first is left to the services and the host. The
# second is kept free below the guests' limit, for the page cache and for the time that it takes to act.
SERVICES_SHARE, SERVICES_MIB = 0.1, (160, 2048)
HEADROOM_SHARE, HEADROOM_MIB = 0.15, (128, 16384)
# Limits move in such steps, so that they seldom do.
STEP_MIB = 16
# Of the time, in which some task waits for memory. Beyond that the page cache is in use, and not free.
STALLING_PERCENT = 10


class Supply(NamedTuple):
    free_mib: int = 0
    total_mib: int = 0

    @property
    def used_percent(self) -> int:
        return (self.total_mib - self.free_mib) * 20 // max(self.total_mib, 1) * 5


class Budget(NamedTuple):
    """One resource, as guests may use it."""

    free_mib: int
    # With less than this free, it is short.
    headroom_mib: int
    # Nothing that can wait takes from this much.
    floor_mib: int

    @property
    def spare_mib(self) -> int:
        return self.free_mib - self.headroom_mib

    @property
    def last_mib(self) -> int:
        return self.free_mib - self.floor_mib


class Granted(NamedTuple):
    """Memory that claims under way have been given, and that the measurement does not show yet."""

    # Wakes count as starts.
    start_mib: int = 0
    capture_mib: int = 0

    @property
    def total_mib(self) -> int:
        return self.start_mib + self.capture_mib


class Measurement(NamedTuple):
    # The limits on memory that others have set: the host's first, then those of enclosing cgroups.
    enforced: Sequence[Supply]
    # Of `node.memory_limit`, if that is set.
    configured: Sequence[Supply]
    disk: Supply
    # By all guests.
    held_mib: int = 0
    # The most that the capture of one guest could take.
    capture_mib: int = 0
    # By the services, if they have a cgroup of their own.
    services_mib: int | None = None
    # Of `node.max_memory`, if that is set.
    max_mib: int = 0
    # The kernel's pressure stall information on memory.
    stalled_percent: float = 0

    @property
    def memory(self) -> Supply:
        """The limit with the least left."""
        capped = [Supply(max(self.max_mib - self.held_mib, 0), self.max_mib)] if self.max_mib else []
        return min([*self.enforced, *self.configured, *capped])

    @property
    def limit_mib(self) -> int:
        """What all guests together may hold."""
        pool = self.held_mib + min(self.enforced).free_mib
        limit = max(pool - _share(pool, SERVICES_SHARE, SERVICES_MIB), 0) // STEP_MIB * STEP_MIB
        return min(limit, self.max_mib or limit)

    @property
    def memory_budget(self) -> Budget:
        limit = self.limit_mib
        headroom = _share(limit, HEADROOM_SHARE, HEADROOM_MIB)
        floor = headroom // 4
        return Budget(
            limit - self.held_mib, max(headroom, headroom - floor + self.kept_for_capture_mib), floor
        )

    @property
    def kept_for_capture_mib(self) -> int:
        """The part of the headroom that growing guests leave alone, so that one of them can be preempted."""
        return min(self.capture_mib, self.limit_mib * 2 // 5)

    @property
    def disk_budget(self) -> Budget:
        margins = DiskMargins.of(self.disk.total_mib << 20)
        return Budget(self.disk.free_mib, margins.headroom >> 20, margins.floor >> 20)

    @property
    def disk_is_filling(self) -> bool:
        return self.disk.free_mib < DiskMargins.of(self.disk.total_mib << 20).evict >> 20


def _share(mib: int, share: float, bounds: tuple[int, int]) -> int:
    return min(max(int(mib * share), bounds[0]), bounds[1])
