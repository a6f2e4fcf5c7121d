"""The nodelet's side of the throttler: which guests it watches, and which it has caught.

Only the helper throttles, and only the nodelet releases. A guest that is caught just as it is exempted is
released when the notice comes, so neither side waits for the other.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

from aenv_core.errors import AenvError
from aenv_nodelet.children.helpers import Helper, supervise
from aenv_nodelet.children.messages import Message
from aenv_nodelet.guests import throttler
from aenv_nodelet.guests.cells import Cells
from aenv_nodelet.guests.delays import Delay
from aenv_nodelet.runtimes.interface import Cell

GONE = AenvError("the throttler is gone")


class Watched(Protocol):
    cell: Cell
    delay: Delay


class Throttled(NamedTuple):
    resource: str
    since: float
    wait: contextlib.ExitStack


class Throttling:
    def __init__(self, cells: Cells, tops: Path, deadline_scale: float) -> None:
        self._cells = cells
        self._tops = tops
        self._scale = deadline_scale
        self._helper: Helper | None = None
        self._limits: Message = {}
        # Both by cell.
        self._watched: dict[str, Watched] = {}
        self.throttled: dict[str, Throttled] = {}
        self.on_throttle: Callable[[], None] = lambda: None

    async def run_forever(self) -> None:
        """Guests that are throttled at the end stay so, until the next nodelet watches them."""
        try:
            await supervise("the throttler", self._replace)
        finally:
            if self._helper:
                await self._helper.close()

    def set_limits(self, memory_limit: int, headroom: Mapping[str, int]) -> None:
        """In bytes: what guests may hold together, and how little of each resource counts as a shortage."""
        if (limits := {"limit": memory_limit, "headroom": headroom}) != self._limits:
            self._limits = limits
            self._send("limit", **limits)

    def watch(self, guest: Watched, allowance: Mapping[str, int] | None = None) -> None:
        """Lets it run at full speed until it grows again during a shortage, beyond any bytes allowed."""
        self._release(guest.cell.id)
        self._watched[guest.cell.id] = guest
        self._send("watch", cell=guest.cell.id, allowance=allowance or {})

    def exempt(self, guest: Watched) -> None:
        """Lets it run at full speed, as it must to be captured or killed."""
        if self._watched.pop(guest.cell.id, None):
            self._send("forget", cell=guest.cell.id)
            self._release(guest.cell.id)

    def written(self) -> dict[str, int]:
        return throttler.sizes_of_tops(self._tops)

    async def _replace(self) -> Helper:
        if self._helper:
            await self._helper.close()
        arguments = (self._scale, self._cells.folder, self._tops, *dataclasses.astuple(self._cells.cgroup))
        self._helper = Helper.spawn(
            throttler.__name__, *arguments, gone=GONE, deadline_scale=self._scale, on_notice=self._note
        )
        if self._limits:
            self._send("limit", **self._limits)
        for cell_id, guest in self._watched.items():
            if cell_id not in self.throttled:  # the last helper may have died before it could tell
                self.watch(guest)
        return self._helper

    def _note(self, notice: Message) -> None:
        cell_id = notice["throttled"]
        if not (guest := self._watched.get(cell_id)):
            self._unthrottle(cell_id)
        elif cell_id not in self.throttled:
            wait = contextlib.ExitStack()
            wait.enter_context(guest.delay.waiting(clocks_run=True))
            self.throttled[cell_id] = Throttled(notice["resource"], time.monotonic(), wait)
            self.on_throttle()

    def _release(self, cell_id: str) -> None:
        self._unthrottle(cell_id)
        if throttled := self.throttled.pop(cell_id, None):
            throttled.wait.close()

    def _unthrottle(self, cell_id: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            quota = int(os.readlink(self._cells.folder / cell_id / throttler.QUOTA_FILE))
            self._cells.cgroup.child(cell_id).set_cpu_quota(quota)

    def _send(self, verb: str, **arguments: object) -> None:
        if self._helper:
            self._helper.send(verb, **arguments)
