"""Stopping a container and letting it go on: for a pause, or for a capture, which may take several tries."""

import asyncio
import itertools
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import structlog

from aenv_core.errors import Uncapturable
from aenv_nodelet.children.process import Process
from aenv_nodelet.linux.threads import Threads
from aenv_nodelet.runtimes.container import state as capture
from aenv_nodelet.runtimes.container.changes import Changes
from aenv_nodelet.runtimes.container.criu import Criu, CriuDied, CriuFailed, tracing
from aenv_nodelet.runtimes.container.deps import ContainerDeps
from aenv_nodelet.runtimes.container.dump import Dump
from aenv_nodelet.runtimes.container.freezer import Freezer
from aenv_nodelet.runtimes.container.handles import Handles
from aenv_nodelet.runtimes.interface import Cell

log = structlog.get_logger()

RETRY_STEP_SECONDS = 0.003


class Saver:
    """Its `freeze`, `save` and `thaw` are those of `Machine`."""

    def __init__(
        self,
        deps: ContainerDeps,
        cell: Cell,
        handles: Handles,
        threads: Threads,
        on_criu_death: Callable[[Criu, CriuDied], None],
    ) -> None:
        self._deps = deps
        self._cell = cell
        self._handles = handles
        self._threads = threads
        self._on_criu_death = on_criu_death
        self._dump: Dump | None = None
        self.freezer = Freezer(cell, deps.hold)
        self.changes = Changes(cell.folder)
        self.signal_timer = math.inf

    @property
    def holds_guest(self) -> bool:
        return bool(self._dump or self.freezer.frozen)

    async def freeze(self) -> None:
        await self._end_dump()
        await self.freezer.freeze()

    async def thaw(self) -> None:
        await self._end_dump()
        await self.freezer.thaw()

    async def save(
        self,
        init: Process,
        state: Path | None,
        mounts: Mapping[str, str],
        describe: Callable[[], capture.Description],
    ) -> None:
        await self._end_dump()
        frozen, give_up = self.freezer.frozen, time.monotonic() + self._deps.retry_seconds
        if state and frozen and (cause := tracing(self._cell.cgroup)):
            raise Uncapturable(cause)
        for attempt in itertools.count(1):
            try:
                if state:
                    await self._dump_once(init, state, mounts, describe)
                else:
                    await self.freezer.freeze()
                    await self._threads.run(self._handles.sync)
                return
            except Exception as error:
                await (self.freeze() if frozen else self.thaw())
                if not state or not isinstance(error, CriuFailed) or error.is_the_hosts_fault or init.ended:
                    raise
                if not error.worth_retrying(attempt) or time.monotonic() > give_up:
                    raise Uncapturable(error.explain(self._cell.cgroup)) from None
                log.info("a capture is tried again", cell=self._cell.id, cause=str(error))
            await self._threads.run(capture.discard, state)
            # Only by running can it leave the state that CRIU has refused.
            await self.thaw()
            await asyncio.sleep(min(attempt, 10) * RETRY_STEP_SECONDS)
            if frozen:
                await self.freeze()

    async def close(self) -> None:
        """Kills any CRIU that holds the guest."""
        if dump := self._dump:
            await dump.criu.close()
        self._dump = None

    async def _dump_once(
        self,
        init: Process,
        state: Path,
        mounts: Mapping[str, str],
        describe: Callable[[], capture.Description],
    ) -> None:
        self.changes.expect_dump()
        self._dump = dump = Dump(self._deps, self._cell, init, self._handles, self._threads)
        try:
            await dump.write(state, mounts, describe, frozen=self.freezer.frozen)
        except CriuDied as error:
            self._on_criu_death(dump.criu, error)
            raise
        self.signal_timer = dump.signal_timer
        self.changes.note(state, dump.criu.process.pid)

    async def _end_dump(self) -> None:
        if dump := self._dump:
            try:
                await dump.end()
            except CriuDied as error:
                self._on_criu_death(dump.criu, error)
            self._dump = None
            self._deps.tasks.spawn(dump.criu.close())
