"""Saving only the memory that a container's large processes have changed.

A full capture is a base. A later one holds the pages changed since, and links to the base's files in
its folder `parent`, so each capture is whole by itself. The kernel notes the changes for as long as we hold
the descriptors that CRIU has made. `changes.c`, among aenv's additions to CRIU, says how.
"""

import contextlib
import mmap
import os
import shutil
from pathlib import Path

from aenv_nodelet.layers import state_checksum
from aenv_nodelet.linux.processes import private_bytes, take_descriptor
from aenv_nodelet.runtimes.container.state import BASE
from overlaybd import CorruptLayer

# In the working folder, from CRIU: a process and CRIU's descriptor for it on each line.
TRACKED_FILE = "tracked"


class Changes:
    def __init__(self, work: Path) -> None:
        self._list = work / TRACKED_FILE
        self._trackers: list[int] = []
        # By process: how many page faults it had had when its tracking began.
        self._faults: dict[int, int] = {}
        # The last capture, if the next can build on it.
        self.last: Path | None = None
        self._base, self._base_bytes = work, 0
        # Whether the kernel has tracked this guest at all.
        self._works = False

    def link_base(self, state: Path, held_bytes: int) -> None:
        """Before a dump into that empty folder. The last capture may have been dropped or damaged."""
        # Much of a base that is far larger than the guest is dead weight.
        if self._base_bytes <= 2 * held_bytes:
            with contextlib.suppress(OSError, CorruptLayer):
                state_checksum.verify(self._base)
                shutil.copytree(self._base, state / BASE, copy_function=os.link)
                (state / BASE).chmod(0o755)
                return
            shutil.rmtree(state / BASE, ignore_errors=True)
        self.stop()

    def expect_dump(self) -> None:
        """Forgets what an earlier CRIU has listed."""
        self._list.unlink(missing_ok=True)

    def note(self, state: Path, criu: int) -> None:
        """After a dump or a restore of `state`, while that CRIU still holds the guest."""
        with contextlib.suppress(OSError):
            for line in self._list.read_text().splitlines():
                pid, descriptor = map(int, line.split())
                self._trackers.append(take_descriptor(criu, descriptor))
                self._faults[pid] = _faults_and_pages(pid)[0]
        if not self._trackers:
            return
        own, base = _page_bytes(state), _page_bytes(state / BASE)
        self.last, self._works = state, True
        self._base, self._base_bytes = (state / BASE, base) if base else (state, own)
        if base and 2 * own > base:
            self.stop()

    def estimate(self, processes: set[int]) -> int:
        """Roughly how many bytes a dump would copy. Each first write to a page is a fault.

        It is 0 for a guest that the kernel does not track, as no capture would make its next one shorter.
        """
        total = 0
        for pid in processes if self._works else ():
            faults, pages = _faults_and_pages(pid)
            total += min(faults - self._faults[pid], pages) if pid in self._faults else pages
        return total * mmap.PAGESIZE

    def stop(self) -> None:
        """The next capture is a full one."""
        self.last = None
        self._faults.clear()
        while self._trackers:
            os.close(self._trackers.pop())


def _page_bytes(state: Path) -> int:
    return sum(file.stat().st_size for file in state.glob("pages-*.img"))


def _faults_and_pages(pid: int) -> tuple[int, int]:
    """Of its private memory. Both are 0 if it is gone."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        faults = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[7])
        return faults, private_bytes(pid) // mmap.PAGESIZE
    return 0, 0
