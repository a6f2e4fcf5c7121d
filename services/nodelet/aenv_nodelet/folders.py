"""Where a node keeps things: `data` outlives the host's restart, and `run` only the nodelet's."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from aenv_core.config import Settings
from aenv_core.errors import WrongState
from aenv_core.files import write_atomically
from aenv_core.folders import RUN_ROOT, node_folders
from aenv_nodelet.linux import mounts


@dataclass(frozen=True)
class Folders:
    # Tells this node's mounts and cgroups from those of others on the host.
    tag: str
    data: Path
    run: Path

    @classmethod
    def of(cls, settings: Settings) -> "Folders":
        data, run = node_folders(settings.home, settings.node.id)
        return cls(run.name, data, run)

    @contextlib.contextmanager
    def claim(self) -> Iterator[bool]:
        """Holds the folders for one nodelet, and yields whether the files in `data` can be trusted.

        Captures are not synced to the disk, as a pause would wait for that. So they are whole after the
        crash of a process, but not after one of the host.
        """
        self.data.mkdir(parents=True, exist_ok=True, mode=0o700)
        with (self.data / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise WrongState(f"another nodelet is using {self.data}") from None
            if not os.path.ismount(self.run):
                self.run.mkdir(parents=True, exist_ok=True)
                RUN_ROOT.chmod(0o711)
                # In a huge page, a memory diff's unwritten neighbours would pass for pages of zeros.
                small = ",huge=never" if Path("/sys/kernel/mm/transparent_hugepage").exists() else ""
                mounts.mount("aenv", self.run, "tmpfs", options=f"mode=0711{small}")
                mounts.mount("", self.run, flags=mounts.MS_PRIVATE)
            yield not self._unsynced.exists() or self._unsynced.read_bytes() == _boot_id()

    def mark_unsynced(self) -> None:
        """To be called once what cannot be trusted is gone, and before anything is captured."""
        write_atomically(self._unsynced, _boot_id())
        for path in (self._unsynced, self.data):
            fd = os.open(path, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)

    def sync(self) -> None:
        mounts.syncfs(self.data)
        self._unsynced.unlink(missing_ok=True)

    def remove_run(self) -> None:
        mounts.unmount(self.run)
        with contextlib.suppress(OSError):
            self.run.rmdir()

    @property
    def _unsynced(self) -> Path:
        return self.data / "unsynced"


def _boot_id() -> bytes:
    return Path("/proc/sys/kernel/random/boot_id").read_bytes()
