"""The warm pool: guests of the templates in demand, restored ahead and held before their first instruction.

A held guest's monotonic clock runs on, so the timers of what a user left running would see a gap that differs
from start to start. A user's snapshot is therefore held only if it is timeless, and only for rollbacks.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import structlog

from aenv_core import metrics
from aenv_core.errors import AenvError
from aenv_core.tasks import set_or_timeout
from aenv_core.v1.sandbox_pb2 import EgressPolicy, Resources
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.envd.control import Identity
from aenv_nodelet.guests.cells import Demand, largest_burst
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.guests.lifecycle import Guests

log = structlog.get_logger()

CHECK_SECONDS = 1


def shares(demands: Sequence[int], size: int) -> list[int]:
    """Deals out `size` places one at a time, the first first, to those that want more."""
    given = [0] * len(demands)
    for level in range(min(max(demands, default=0), size)):
        for index, wanted in enumerate(demands):
            if wanted > level and size:
                given[index] += 1
                size -= 1
    return given


@dataclass
class _Template:
    source: Manifest
    demand: Demand = field(default_factory=Demand)
    ready: deque[Guest] = field(default_factory=deque)
    restoring: int = 0

    @property
    def supply(self) -> int:
        return len(self.ready) + self.restoring


class WarmPool:
    def __init__(self, guests: Guests, size: int) -> None:
        self._guests = guests
        self._size = size
        # By the id of the saved state, least lately started first.
        self._templates: dict[str, _Template] = {}
        self._unfit: list[Guest] = []
        self._losses = 0
        self._changed = asyncio.Event()
        # The control loop says whether the node has memory to spare.
        self.has_room = False

    def __len__(self) -> int:
        return sum(len(template.ready) for template in self._templates.values())

    def expect(self, source: Manifest) -> None:
        """Counts a start from this warm or timeless snapshot."""
        if self._size:
            template = self._templates.pop(source.machine.id, _Template(source))
            template.demand.note()
            self._templates[source.machine.id] = template
            self._changed.set()

    async def start(
        self,
        source: Manifest,
        size: Resources,
        identity: Identity,
        egress: EgressPolicy,
        *,
        reusable: bool,
        claimed: bool,
    ) -> Guest:
        """As `Guests.start`, but with a guest from the pool if there is one."""
        template = self._templates.get(source.machine.id)
        if template and template.ready:
            guest = template.ready.popleft()
            try:
                with metrics.stage("warm"):
                    await self._guests.start_held(guest, identity, egress)
                return guest
            except AenvError as error:
                log.warning("a guest from the warm pool did not start", error=str(error))
        return await self._guests.start(source, size, identity, egress, reusable=reusable, claimed=claimed)

    def forget(self, source: Manifest) -> None:
        """For a snapshot that has been deleted."""
        if template := self._templates.get(source.machine.id):
            template.demand = Demand()
            self._changed.set()

    def distrust(self) -> None:
        """Drops every held guest, because a device that they may use has died."""
        self._losses += 1
        for template in self._templates.values():
            self._unfit += template.ready
            template.ready.clear()
        self._changed.set()

    async def fill_forever(self) -> None:
        cells = self._guests.pool
        async with asyncio.TaskGroup() as refills:
            while True:
                self._changed.clear()
                await cells.quiet()
                short = self._plan(self._size if self.has_room else 0)
                await self._stop_unfit()
                if short and sum(it.restoring for it in self._templates.values()) < cells.width:
                    short.restoring += 1
                    refills.create_task(self._add(short))
                    continue
                await set_or_timeout(self._changed, CHECK_SECONDS if self._templates else None)

    async def close(self) -> None:
        self.distrust()
        await self._stop_unfit()

    def _plan(self, size: int) -> _Template | None:
        """Lets go of the guests that are not wanted, and returns the template that most needs another."""
        templates = list(reversed(self._templates.values()))
        short = []
        targets = shares([largest_burst(template.demand.recent()) for template in templates], size)
        for template, target in zip(templates, targets, strict=True):
            while len(template.ready) > target:
                self._unfit.append(template.ready.popleft())
            if template.supply < target:
                short.append(template)
            if not template.supply and not template.demand.recent():
                del self._templates[template.source.machine.id]
        return min(short, key=lambda template: template.supply, default=None)

    async def _add(self, template: _Template) -> None:
        losses = self._losses
        try:
            guest = await self._guests.restore_ahead(template.source)
        except (AenvError, OSError) as error:
            log.warning("cannot restore a guest for the warm pool", error=str(error))
            template.demand = Demand()
        else:
            (template.ready if losses == self._losses else self._unfit).append(guest)
        finally:
            template.restoring -= 1
            self._changed.set()

    async def _stop_unfit(self) -> None:
        while self._unfit:
            await self._guests.stop(self._unfit.pop())
