"""Control groups, v2 or v1, behind one class."""

import asyncio
import contextlib
import errno
import os
import signal
from dataclasses import dataclass
from pathlib import Path

from aenv_core.errors import AenvError
from aenv_nodelet.linux import mounts

ROOT = Path("/sys/fs/cgroup")
CONTROLLERS = ("cpu", "memory", "pids")
CPU_PERIOD_US = 100_000


@dataclass(frozen=True)
class Cgroup:
    """One folder a controller; under v2 they are all the same folder."""

    cpu: Path
    memory: Path
    pids: Path

    @classmethod
    def subtree(cls, name: str) -> "Cgroup":
        """Where a node keeps its groups. Nothing is made."""
        if (ROOT / "cgroup.controllers").exists():
            # A v2 group that holds processes cannot have limited children, so our own will not do.
            return cls(ROOT / name, ROOT / name, ROOT / name)
        own: dict[str, str] = {}
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= dict.fromkeys(controllers.split(","), path)
        if missing := [controller for controller in CONTROLLERS if controller not in own]:
            raise AenvError(f"cannot limit sandboxes: this host has no {missing[0]} cgroup controller")
        # A container with no cgroup namespace is told its group's whole path, but shown only that group.
        shown = mounts.mounted_folders()

        def folder(controller: str) -> Path:
            top = shown.get((ROOT / controller).resolve(), "/")
            return ROOT / controller / Path(own[controller]).relative_to(top) / name

        return cls(*map(folder, CONTROLLERS))

    @property
    def unified(self) -> bool:
        return self.cpu == self.memory

    @property
    def folders(self) -> list[Path]:
        return [self.cpu] if self.unified else [self.cpu, self.memory, self.pids]

    def child(self, name: str) -> "Cgroup":
        return Cgroup(self.cpu / name, self.memory / name, self.pids / name)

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
        quota = int(cpus * CPU_PERIOD_US)
        if self.unified:
            (self.cpu / "cpu.max").write_text(f"{quota} {CPU_PERIOD_US}")
            (self.memory / "memory.max").write_text(str(memory_bytes))
            swap, allowed = self.memory / "memory.swap.max", 0
        else:
            (self.cpu / "cpu.cfs_quota_us").write_text(str(quota))
            (self.memory / "memory.limit_in_bytes").write_text(str(memory_bytes))
            swap, allowed = self.memory / "memory.memsw.limit_in_bytes", memory_bytes
        if swap.exists():
            swap.write_text(str(allowed))
        (self.pids / "pids.max").write_text(str(processes))

    def oom_kills(self) -> int:
        text = (self.memory / ("memory.events" if self.unified else "memory.oom_control")).read_text()
        return int(dict(line.split() for line in text.splitlines())["oom_kill"])

    def memory_held(self) -> int:
        """In bytes, less the page cache, which the kernel takes back by itself."""
        return self._held(self.memory)

    def ceilings(self, below: int) -> list[tuple[int, int]]:
        """For each group above this one that has such a limit on its memory: the limit, and what it holds."""
        found = []
        for folder in self.memory.parents:
            path = folder / ("memory.max" if self.unified else "memory.limit_in_bytes")
            text = path.read_text().strip() if path.exists() else ""
            if text.isdigit() and int(text) < below:
                found.append((int(text), self._held(folder)))
        return found

    def _held(self, folder: Path) -> int:
        charged = int((folder / ("memory.current" if self.unified else "memory.usage_in_bytes")).read_text())
        counters = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
        prefix = "" if self.unified else "total_"
        return max(charged - sum(int(counters[f"{prefix}{age}_file"]) for age in ("active", "inactive")), 0)

    def processes(self) -> set[int]:
        found: set[int] = set()
        for folder in self.folders:
            with contextlib.suppress(FileNotFoundError):
                found.update(map(int, (folder / "cgroup.procs").read_text().split()))
        return found

    async def remove(self) -> None:
        """Kills whatever is in the group and waits for it to go. Removing it twice is harmless."""
        for name in self.children():
            await self.child(name).remove()
        delay = 0.001
        while True:
            for pid in self.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            try:
                for folder in self.folders:
                    with contextlib.suppress(FileNotFoundError):
                        folder.rmdir()
                return
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
            await asyncio.sleep(delay)
            delay = min(delay * 2, 0.1)
