"""One try at saving a container with CRIU, which holds the guest still until the dump is ended."""

import contextlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path

from aenv_nodelet.children.process import Process
from aenv_nodelet.linux.threads import Threads
from aenv_nodelet.runtimes.container import guest_network
from aenv_nodelet.runtimes.container import state as capture
from aenv_nodelet.runtimes.container.criu import CriuFailed, signal_timer
from aenv_nodelet.runtimes.container.deps import ContainerDeps
from aenv_nodelet.runtimes.container.handles import Handles
from aenv_nodelet.runtimes.container.sessions import stray_process
from aenv_nodelet.runtimes.interface import Cell


def let_packets_through(cell: Cell, init: Process) -> None:
    cell.network.let_through()
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if not init.ended:
            guest_network.hold_loopback(init.pid, False)


class Dump:
    """Its calls raise CriuDied if the guest's tasks may have been left in the middle of CRIU's own code."""

    def __init__(
        self, deps: ContainerDeps, cell: Cell, init: Process, handles: Handles, threads: Threads
    ) -> None:
        self._deps = deps
        self._cell = cell
        self._init = init
        self._handles = handles
        self._threads = threads
        self.criu = deps.dumper()
        self.signal_timer = math.inf

    async def write(
        self,
        state: Path,
        mounts: Mapping[str, str],
        describe: Callable[[], capture.Description],
        *,
        frozen: bool,
    ) -> None:
        deps, cell, criu, pid = self._deps, self._cell, self.criu, self._init.pid
        criu.dump(
            pid,
            state,
            cell.folder,
            mounts,
            deps.frozen_seize_seconds if frozen else deps.seize_seconds,
            keeps_connections=cell.network.keeps_connections,
            freezer=cell.cgroup.freezer if frozen else None,
        )
        # Every task is stopped here, and nothing has been saved yet.
        await criu.run_until("network-lock")
        # A dump that fails lets the guest run on before it tells us.
        criu.on_unlock = lambda: let_packets_through(cell, self._init)
        # A socket that CRIU has saved must not go on to take packets.
        cell.network.hold()
        guest_network.hold_loopback(pid, True)
        # The disk drains while memory is saved.
        draining = deps.tasks.start(self._threads.run(self._handles.sync))
        await criu.run_until("post-dump")
        await draining
        self.signal_timer = signal_timer(cell.folder)

        def finish() -> None:
            if stray := stray_process(cell.cgroup.processes(), pid):
                failure = CriuFailed("a subreaper has adopted it from another session")
                failure.culprit = stray
                raise failure
            capture.save(state, describe(), self._handles.dev, self._handles.shm)
            self._handles.sync()

        await self._threads.run(finish)

    async def end(self) -> None:
        """Leaves the guest as the dump found it: running, or frozen."""
        # Before the guest runs, as nothing sends a lost datagram again.
        let_packets_through(self._cell, self._init)
        await self.criu.abandon()
