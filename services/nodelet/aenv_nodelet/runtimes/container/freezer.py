"""Stopping a container where it is, with no dump. That works for any guest, and outlasts the nodelet.

The kernel's freezer alone would make waiting calls fail, and their timeouts stand still. The program `hold`,
which is built with CRIU, sees to both.
"""

import asyncio
import contextlib
import socket
from collections.abc import Sequence

from aenv_core.errors import AenvError
from aenv_nodelet.children.process import Process
from aenv_nodelet.runtimes.interface import Cell

# Where `hold` notes the deadlines of a frozen guest's waits, if any has one. A dump reads it too.
WAITS_FILE = "frozen-waits"


class Freezer:
    def __init__(self, cell: Cell, hold: Sequence[str]) -> None:
        self._cell = cell
        self._hold = hold
        self.frozen = False

    def adopt(self) -> None:
        self.frozen = self._cell.cgroup.frozen
        if not self.frozen:
            self._forget_waits()

    async def freeze(self) -> None:
        """After an error the guest may be either, until `thaw`."""
        if not self.frozen:
            self.frozen = True
            await self._set_while_held(True, str(self._cell.cgroup.thread_list))

    async def thaw(self) -> None:
        if not self.frozen:
            return
        if (self._cell.folder / WAITS_FILE).exists():
            await self._set_while_held(False)
            self._forget_waits()
        else:
            self._cell.cgroup.set_frozen(False)
        self.frozen = False

    def _forget_waits(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            (self._cell.folder / WAITS_FILE).unlink()

    async def _set_while_held(self, frozen: bool, *arguments: str) -> None:
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                command = [*self._hold, str(self._cell.folder), *arguments]
                holder = Process.spawn(command, output=theirs.fileno(), stdin=theirs.fileno())
            with holder.kept_running():
                try:
                    ours.setblocking(False)
                    if (answer := await asyncio.get_running_loop().sock_recv(ours, 500)) != b"held\n":
                        raise AenvError(answer.decode(errors="replace").strip() or "cannot hold its threads")
                    self._cell.cgroup.set_frozen(frozen)
                finally:
                    # Not killed: it may be halfway through a thread's registers.
                    ours.close()
                    await holder.wait()
