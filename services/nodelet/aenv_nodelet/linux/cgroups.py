"""Control groups, v2 or v1, behind one class."""

import asyncio
import contextlib
import errno
import os
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from aenv_core import services_cgroup
from aenv_core.errors import AenvError
from aenv_nodelet.linux import mounts

ROOT = Path("/sys/fs/cgroup")
CONTROLLERS = ("cpu", "memory", "pids")
CPU_PERIOD_US = 100_000
# The least quota, in the longest period, that the kernel takes: a thousandth of a core.
THROTTLED_US = 1000, 1_000_000


class MemoryUse(NamedTuple):
    """In bytes."""

    charged: int
    active_file: int
    inactive_file: int
    active_anon: int
    inactive_anon: int
    shared: int
    dirty: int

    @property
    def held(self) -> int:
        return max(self.charged - self.active_file - self.inactive_file, 0)


@dataclass(frozen=True)
class Cgroup:
    """One folder a controller; under v2 they are all the same folder."""

    cpu: Path
    memory: Path
    pids: Path
    freezer: Path

    @classmethod
    def subtree(cls, name: str) -> "Cgroup":
        """Where a node keeps its groups. Nothing is made."""
        if (ROOT / "cgroup.controllers").exists():
            # A v2 group that holds processes cannot have limited children, so our own will not do.
            return cls(ROOT / name, ROOT / name, ROOT / name, ROOT / name)
        own: dict[str, str] = {}
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= dict.fromkeys(controllers.split(","), path)
        if missing := [controller for controller in (*CONTROLLERS, "freezer") if controller not in own]:
            raise AenvError(f"cannot limit sandboxes: this host has no {missing[0]} cgroup controller")
        # A container with no cgroup namespace is told its group's whole path, but shown only that group.
        shown = mounts.mounted_folders()

        def folder(controller: str) -> Path:
            top = shown.get((ROOT / controller).resolve(), "/")
            parent = ROOT / controller / Path(own[controller]).relative_to(top)
            return (parent.parent if parent.name.startswith(services_cgroup.PREFIX) else parent) / name

        return cls(*map(folder, (*CONTROLLERS, "freezer")))

    @classmethod
    def of_memory(cls, folder: Path) -> "Cgroup":
        """A v1 group that is only in the memory hierarchy."""
        return cls(Path(), folder, Path(), Path())

    @property
    def unified(self) -> bool:
        return self.cpu == self.memory

    @property
    def folders(self) -> list[Path]:
        return [self.cpu] if self.unified else [self.cpu, self.memory, self.pids, self.freezer]

    def child(self, name: str) -> "Cgroup":
        return Cgroup(self.cpu / name, self.memory / name, self.pids / name, self.freezer / name)

    def children(self) -> list[str]:
        return sorted({path.parent.name for folder in self.folders for path in folder.glob("*/cgroup.procs")})

    def create(self) -> None:
        if self.unified:
            control = self.cpu.parent / "cgroup.subtree_control"
            if missing := set(CONTROLLERS) - set(control.read_text().split()):
                control.write_text(" ".join(f"+{controller}" for controller in missing))
        for folder in self.folders:
            folder.mkdir(exist_ok=True)

    def wrap(self, command: list[str]) -> list[str]:
        """A command line that joins the group and then becomes `command`, so it never runs outside."""
        # Under v1 a thread that moves itself through `tasks` skips a lock that takes milliseconds.
        files = [str(folder / ("cgroup.procs" if self.unified else "tasks")) for folder in self.folders]
        script = 'while [ "$1" != -- ]; do echo 0 >"$1" || exit 125; shift; done; shift; exec "$@"'
        return ["/bin/sh", "-c", script, "sh", *files, "--", *command]

    def limit(self, cpus: float, memory_bytes: int, processes: int) -> None:
        self.set_cpu_quota(int(cpus * CPU_PERIOD_US))
        self.limit_memory(memory_bytes)
        if self.unified:
            swap, allowed = self.memory / "memory.swap.max", 0
        else:
            swap, allowed = self.memory / "memory.memsw.limit_in_bytes", memory_bytes
        if swap.exists():
            swap.write_text(str(allowed))
        (self.pids / "pids.max").write_text(str(processes))

    def limit_memory(self, size: int) -> None:
        (self.memory / ("memory.max" if self.unified else "memory.limit_in_bytes")).write_text(str(size))

    def cpu_quota(self) -> int:
        """In microseconds for each period."""
        return int((self.cpu / ("cpu.max" if self.unified else "cpu.cfs_quota_us")).read_text().split()[0])

    def set_cpu_quota(self, quota: int, period: int = CPU_PERIOD_US) -> None:
        if self.unified:
            (self.cpu / "cpu.max").write_text(f"{quota} {period}")
            return
        # Writing either takes a lock of the whole machine's, so a period that is right is left alone.
        if int((self.cpu / "cpu.cfs_period_us").read_text()) != period:
            (self.cpu / "cpu.cfs_period_us").write_text(str(period))
        (self.cpu / "cpu.cfs_quota_us").write_text(str(quota))

    def throttle(self) -> None:
        """Until the next `set_cpu_quota`."""
        self.set_cpu_quota(*THROTTLED_US)

    def tighten(self, cpu_count: int, memory_bytes: int, processes: int) -> None:
        """Lowers the limits without killing anything. A group that holds more keeps just that."""
        usage = self.memory / ("memory.current" if self.unified else "memory.usage_in_bytes")
        if self.unified and int(usage.read_text()) > memory_bytes:
            # Unlike memory.max, this reclaims without killing.
            (self.memory / "memory.high").write_text(str(memory_bytes))
            (self.memory / "memory.high").write_text("max")
            memory_bytes = max(memory_bytes, int(usage.read_text()))
        try:
            self.limit(cpu_count, memory_bytes, processes)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            self.limit(cpu_count, int(usage.read_text()) + (1 << 20), processes)

    def oom_kills(self) -> int:
        return _counters(self.memory / ("memory.events" if self.unified else "memory.oom_control"))[
            "oom_kill"
        ]

    def busy_periods(self) -> int:
        """A count that rises while the group uses the CPU."""
        return _counters(self.cpu / "cpu.stat")["nr_periods"]

    def memory_use(self) -> MemoryUse:
        return self._memory_use(self.memory)

    def memory_held(self) -> int:
        """In bytes, less the page cache, which the kernel takes back by itself."""
        return self.memory_use().held

    def memory_peak(self) -> int:
        """The most that it has been charged at once, in bytes."""
        return int(
            (self.memory / ("memory.peak" if self.unified else "memory.max_usage_in_bytes")).read_text()
        )

    def ceilings(self, below: int) -> list[tuple[int, int]]:
        """For each group above this one that has such a limit on its memory: the limit, and what it holds."""
        found = []
        for folder in self.memory.parents:
            path = folder / ("memory.max" if self.unified else "memory.limit_in_bytes")
            text = path.read_text().strip() if path.exists() else ""
            if text.isdigit() and int(text) < below:
                found.append((int(text), self._memory_use(folder).held))
        return found

    def _memory_use(self, folder: Path) -> MemoryUse:
        charged = int((folder / ("memory.current" if self.unified else "memory.usage_in_bytes")).read_text())
        counters = _counters(folder / "memory.stat")
        prefix, of_files = ("", "file_") if self.unified else ("total_", "total_")
        counters[f"{prefix}unwritten"] = counters[f"{of_files}dirty"] + counters[f"{of_files}writeback"]
        names = ("active_file", "inactive_file", "active_anon", "inactive_anon", "shmem", "unwritten")
        return MemoryUse(charged, *(counters[prefix + name] for name in names))

    @property
    def thread_list(self) -> Path:
        return self.pids / ("cgroup.threads" if self.unified else "tasks")

    def threads(self) -> list[int]:
        return list(map(int, self.thread_list.read_text().split()))

    @property
    def frozen(self) -> bool:
        file, thawed, _ = self._freezer_file
        return file.read_text().strip() != thawed

    def set_frozen(self, frozen: bool) -> None:
        """A frozen group stays so even if the caller dies. A task in the kernel stops as it leaves that."""
        file, *states = self._freezer_file
        file.write_text(states[frozen])

    @property
    def _freezer_file(self) -> tuple[Path, str, str]:
        if self.unified:
            return self.freezer / "cgroup.freeze", "0", "1"
        return self.freezer / "freezer.state", "THAWED", "FROZEN"

    def processes(self) -> set[int]:
        """Each joins the first of the folders first."""
        with contextlib.suppress(FileNotFoundError):
            return set(map(int, (self.cpu / "cgroup.procs").read_text().split()))
        return set()

    def kill(self) -> None:
        for pid in (processes := self.processes()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        # Under v1, not even SIGKILL acts on a frozen process.
        if processes and not self.unified:
            with contextlib.suppress(FileNotFoundError):
                self.set_frozen(False)

    async def remove(self) -> None:
        """Kills whatever is in the group and waits for it to go. Removing it twice is harmless."""
        for name in self.children():
            await self.child(name).remove()
        delay = 0.001
        while True:
            self.kill()
            try:
                for folder in reversed(self.folders):
                    with contextlib.suppress(FileNotFoundError):
                        folder.rmdir()
                return
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
            await asyncio.sleep(delay)
            delay = min(delay * 2, 0.1)


def _counters(file: Path) -> dict[str, int]:
    return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}
