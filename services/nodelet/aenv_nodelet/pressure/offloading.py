"""Making room on the node's disk: dropping what the store has, and giving it what only the node has."""

import asyncio
import contextlib
import time

from aenv_core.config import Settings
from aenv_core.errors import AenvError
from aenv_nodelet.sandboxes.index import Sandboxes
from aenv_nodelet.sandboxes.states import HIBERNATING

REST_SECONDS = 1


class Offloading:
    def __init__(self, sandboxes: Sandboxes, settings: Settings) -> None:
        self._sandboxes = sandboxes
        self._round: asyncio.Task[None] | None = None
        self._not_before = 0.0
        # Then publishing would only copy a state from one folder to another.
        self._shares_disk = False
        with contextlib.suppress(OSError):
            repository = settings.store.path or settings.home / "repository"
            same = repository.stat().st_dev == sandboxes.deps.records.folder.stat().st_dev
            self._shares_disk = same and settings.store.backend == "posix_fs"

    def make_room(self) -> None:
        """To be called while the disk is filling. Each round moves out one hibernating sandbox."""
        if (not self._round or self._round.done()) and time.monotonic() >= self._not_before:
            self._round = self._sandboxes.deps.watchers.spawn(self._run())

    async def _run(self) -> None:
        deps = self._sandboxes.deps
        deps.cache.make_room()
        asleep = [
            it
            for it in self._sandboxes.by_id.values()
            if it.state is HIBERNATING
            and not it.sleep.preempted
            and not it.record.paused.machine.state.digest
        ]
        if asleep and not self._shares_disk:
            with contextlib.suppress(AenvError):  # the store is down or full
                await min(asleep, key=lambda it: it.record.paused.machine.captured_at_ms).sleep.offload()
                return
        self._not_before = time.monotonic() + REST_SECONDS
