"""The warm pool: guests of the templates in demand, restored ahead and held before their first instruction.

A user's snapshot is never held. Its guest's monotonic clock would run on meanwhile, and the timers of what
the user left running would see a gap that differs from start to start.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import structlog

from aenv_core.errors import AenvError
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.guests.demand import Demand, largest_burst, shares
from aenv_nodelet.guests.guest import Guest

log = structlog.get_logger()

CHECK_SECONDS = 1


@dataclass
class _Template:
    source: Manifest
    demand: Demand = field(default_factory=Demand)
    ready: deque[Guest] = field(default_factory=deque)


class Standby:
    def __init__(
        self,
        size: int,
        restore: Callable[[Manifest], Awaitable[Guest]],
        stop: Callable[[Guest], Awaitable[None]],
    ) -> None:
        self._size = size
        self._restore = restore
        self._stop = stop
        # By the id of the saved state, least lately started first.
        self._templates: dict[str, _Template] = {}
        self._unfit: list[Guest] = []
        self._losses = 0
        self._changed = asyncio.Event()

    def __len__(self) -> int:
        return sum(len(template.ready) for template in self._templates.values())

    def expect(self, source: Manifest) -> None:
        """Counts a start from this warm snapshot."""
        if self._size:
            template = self._templates.pop(source.machine.id, None) or _Template(source)
            template.demand.note()
            self._templates[source.machine.id] = template
            self._changed.set()

    def take(self, source: Manifest) -> Guest | None:
        template = self._templates.get(source.machine.id)
        return template.ready.popleft() if template and template.ready else None

    def distrust(self) -> None:
        """Something has died that any of them may stand on."""
        self._losses += 1
        for template in self._templates.values():
            self._unfit += template.ready
            template.ready.clear()
        self._changed.set()

    async def fill_forever(self, quiet: Callable[[], Awaitable[None]], has_room: Callable[[], bool]) -> None:
        while True:
            self._changed.clear()
            await quiet()
            short = None
            with contextlib.suppress(OSError):  # as when it is out of descriptors
                short = self._plan(self._size if self._templates and has_room() else 0)
            await self._stop_unfit()
            if short:
                await self._add(short)
                continue
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CHECK_SECONDS if self._templates else None):
                    await self._changed.wait()

    async def close(self) -> None:
        self.distrust()
        await self._stop_unfit()

    def _plan(self, size: int) -> _Template | None:
        """Lets go of what is not wanted, and returns the template that most needs another guest."""
        templates = list(reversed(self._templates.values()))
        short = []
        targets = shares([largest_burst(template.demand.recent()) for template in templates], size)
        for template, target in zip(templates, targets, strict=True):
            while len(template.ready) > target:
                self._unfit.append(template.ready.popleft())
            if len(template.ready) < target:
                short.append(template)
            if not template.ready and not template.demand.recent():
                del self._templates[template.source.machine.id]
        return min(short, key=lambda template: len(template.ready), default=None)

    async def _add(self, template: _Template) -> None:
        losses = self._losses
        try:
            guest = await self._restore(template.source)
        except (AenvError, OSError) as error:
            log.warning("cannot restore a guest for the warm pool", error=str(error))
            template.demand = Demand()
        else:
            (template.ready if losses == self._losses else self._unfit).append(guest)

    async def _stop_unfit(self) -> None:
        while self._unfit:
            await self._stop(self._unfit.pop())
