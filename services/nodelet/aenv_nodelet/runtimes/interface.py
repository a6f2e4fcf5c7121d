"""What a runtime does: boot, freeze, save, restore, stop and re-adopt a guest. All else is shared.

One task calls a machine's methods, one at a time; only `wait` and those that are not async run beside
them. The caller sets the deadlines, so any call may be cancelled, and `stop` must work after that as after
any error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from aenv_core.errors import Uncapturable
from aenv_core.v1.sandbox_pb2 import END_REASON_NODE_FAULT, EndReason, Resources, RuntimeInfo
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.network.node import Slot


@dataclass(frozen=True)
class Cell:
    """The share of the host that one guest lives in. It is made ahead of need, and used once."""

    id: str
    # Empty, on a tmpfs that allows devices and programs, and reachable by any uid. The cell's owner
    # removes it, and everything in the cgroup, after `Machine.stop`.
    folder: Path
    cgroup: Cgroup
    network: Slot


@dataclass(frozen=True)
class Drive:
    """A further ext4 disk, of which the guest sees the folder `sub_path` at `mount_path`."""

    disk: Path
    mount_path: str
    sub_path: str
    writable: bool


@dataclass(frozen=True)
class Hardware:
    resources: Resources
    # The root disk: a block device, or a file that stands for one.
    disk: Path
    # The guest-tools drive: an image file, to be used read-only.
    tools: Path
    # A restore has those of the boot, in the same order.
    drives: Sequence[Drive] = ()
    # The release of the runtime to use, which is one that the node has. Empty: its current one.
    version: str = ""
    # Those that a saved guest had in a private network, each with its prefix length.
    addresses: Sequence[str] = ()


@dataclass(frozen=True)
class Ending:
    reason: EndReason.ValueType
    detail: str


# What `wait` says after `stop`. It is reported only if the guest's sandbox was meant to run on.
STOPPED = Ending(END_REASON_NODE_FAULT, "its node had to stop its guest")


class GuestFailed(Uncapturable):
    """A guest does not start, by its own doing and on a node that works."""


class Strain(NamedTuple):
    """How a guest has fared at its own memory limit, since it was booted or restored."""

    oom_kills: int
    refaulted_bytes: int
    # Whether its processes now leave little of its memory for their files.
    full: bool


class Machine(Protocol):
    # Where `save` leaves memory that is kept as layers, or None if memory is among the state files.
    # The file is sparse and as large as the guest's memory. It holds each page that has changed since it
    # was last deleted, which the caller does once the pages are safe in a layer; so a capture that
    # fails at any step loses no page.
    @property
    def memory_diff(self) -> Path | None: ...

    @property
    def builds_on(self) -> Path | None:
        """The folder of its last `save` or `restore`, if the next `save` is quicker while that is there."""

    @property
    def signal_timer(self) -> float:
        """When, by `time.monotonic`, the last `save` found a timer due that envd cannot see, if any."""

    @property
    def drive_devices(self) -> Sequence[str]:
        """Where the guest finds each drive, if envd is to mount them. Empty if `boot` does."""

    @property
    def pid(self) -> int:
        """Of the host's process that has to run for envd to answer."""

    @property
    def frozen(self) -> bool:
        """From the start of `freeze` or `save` until `thaw`."""

    @property
    def stopped(self) -> bool:
        """From the start of `kill` or `stop`."""

    def fault(self) -> Ending | None:
        """Why the guest has ended or must end, if so. It is cheap, and knows before the guest can react."""

    def strain(self) -> Strain | None:
        """None if only the guest's own kernel can tell."""

    def unsaved_mib(self) -> int:
        """Roughly how much memory the next `save` would not have to copy, after one that is made ahead."""

    def continue_if_stopped(self) -> None:
        """Undoes a SIGSTOP from the host."""

    async def boot(self, hardware: Hardware) -> None:
        """Starts `guest.INIT` with the file systems and the network up. envd may not answer yet."""

    async def restore(self, hardware: Hardware, state: Path, memory: Path | None, lag_ms: int = 0) -> None:
        """Loads the folder that `save` wrote. Others share it and `memory`: neither may change.

        The guest is held, for any length of time, until `release` or `stop`. If the runtime `applies_lag`,
        the guest's clocks and timers move on by that much. Raises GuestFailed if the guest stands in the way.
        """

    async def read_ahead(self) -> None:
        """Spends time, while a restored guest is held, to make its first command quicker."""

    async def release(self) -> None:
        """Lets a restored guest run."""

    async def set_addresses(self, old: Sequence[str], new: Sequence[str]) -> None:
        """Replaces a running guest's addresses in a private network."""

    async def flush(self) -> None:
        """Writes what the host has cached to the disk, while the guest runs, so that `save` is short."""

    async def free_space(self, disk: int, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Ascending extents that a disk's file system held free at some moment of this call, after a `flush`.

        Disk 0 is the root, and the drives follow. Only `spans` need be looked at.
        """

    async def freeze(self) -> None:
        """Stops any guest where it is, at a cost that its size does not change. Its clocks run on.

        It stays so for any length of time, and outlasts the nodelet. This also ends a frozen guest's `save`.
        """

    async def plan_save(self, state: Path, *, ahead: bool) -> None:
        """Does what it can of a `save` while the guest runs. `ahead`: it is only to shorten the next."""

    async def save(self, state: Path | None) -> None:
        """Stops the guest with all its writes on the disk, and saves it into the new folder `state`.

        With None, nothing is saved and any guest will do. Otherwise this raises Uncapturable if the guest
        itself stands in the way. After an error it is running or frozen, as it was before.
        """

    async def thaw(self) -> None:
        """Lets the guest run again. Harmless if it runs, and right after a cancelled `freeze` or `save`."""

    async def kill(self) -> None:
        """Returns once the guest's processes are gone. A frozen guest does not run meanwhile."""

    async def stop(self) -> None:
        """Kills the guest if need be, and returns once its disk is let go."""

    async def wait(self) -> Ending:
        """Returns once a guest that was started has ended, for whatever reason."""

    def diagnosis(self) -> str:
        """The last lines that the guest and the runtime logged, to quote when a start fails."""


@runtime_checkable
class LazyMachine(Protocol):
    """A machine that is restored without its memory, and reads each page when the guest first touches it."""

    async def record_working_set(self, state: Path) -> None:
        """Notes the pages touched since the restore in `state`, which it came from and nobody else uses yet.

        Later restores of that state, and of all that descend from it, load them ahead.
        """


class Runtime(Protocol):
    @property
    def info(self) -> RuntimeInfo: ...

    @property
    def applies_lag(self) -> bool:
        """If not, a restored guest's clocks have either stood still or run on, and only it can tell which."""

    def needs_of(self, saved: RuntimeInfo | None) -> RuntimeInfo:
        """What the captures of a guest will need, once it is restored here from `saved`, or booted."""

    def check_origin(self, origin: str) -> None:
        """Raises unless a guest may have a file system that was made elsewhere, and is in that repository."""

    async def prepare(self, cell: Cell) -> Machine:
        """Does all that can be done before the guest is known."""

    async def adopt(self, cell: Cell, *, frozen: bool = False) -> Machine | None:
        """The guest that an earlier nodelet left in the cell, running unless `frozen`; None if it is gone."""

    async def close(self) -> None:
        """Gives back what the runtime holds of the host, once every machine has stopped."""
