"""Looking at running sandboxes, and hibernating those that are found idle."""

import asyncio
import contextlib
import heapq
import itertools
import time
from dataclasses import dataclass

from aenv_core.config import Settings
from aenv_core.errors import AenvError, NoCapacity
from aenv_nodelet.linux.processes import cores
from aenv_nodelet.pressure.admission import Admission
from aenv_nodelet.pressure.decide import Candidate
from aenv_nodelet.pressure.idleness import Idleness
from aenv_nodelet.sandboxes.index import Sandboxes
from aenv_nodelet.sandboxes.sandbox import Sandbox
from aenv_nodelet.sandboxes.states import RUNNING

# Under pressure this much idleness is enough. A woken sandbox holds its memory at least so long.
GLANCE_SECONDS = 0.25
LOOKS_PER_IDLE_TIME = 4
MAX_BACKOFF_SECONDS = 16
# A capture that fails has stalled the guest for nothing, and the next will most likely fail too.
AFTER_FAILURE_SECONDS = 300
# A timer that is due sooner keeps its sandbox awake. For a later one it is woken a moment ahead.
MIN_SLEEP_SECONDS = 5
WAKE_AHEAD_SECONDS = 1


class _CalledOff(Exception):
    """A timer is due, or the guest has taken a packet whose sender will not send it again."""


@dataclass(eq=False)
class _Watch:
    """On the present guest of a running sandbox."""

    sandbox: Sandbox
    idleness: Idleness
    # Between looks under pressure. It grows while the guest is found busy with no client.
    backoff: float = 0
    not_before: float = 0
    # For the next look that `node.hibernate_after_seconds` asks for.
    timer: asyncio.TimerHandle | None = None

    def ready_at(self, gap: float) -> float:
        """When it has gone `gap` seconds with neither a look nor a client."""
        return max(max(self.idleness.looked_at, self.idleness.guest.last_traffic) + gap, self.not_before)

    def ready_under_pressure(self, now: float) -> bool:
        if self.idleness.guest.last_traffic > self.idleness.looked_at:
            self.backoff = 0
        at_work = self.sandbox.visitors or self.sandbox.requests.count or self.idleness.guest.held_back
        return not at_work and self.ready_at(self.backoff) <= now


class Hibernation:
    def __init__(self, sandboxes: Sandboxes, admission: Admission, settings: Settings) -> None:
        self._sandboxes = sandboxes
        self._admission = admission
        self._scale = settings.deadline_scale
        self._idle_seconds = settings.node.hibernate_after_seconds
        self._gap = self._idle_seconds / LOOKS_PER_IDLE_TIME
        self._glance = GLANCE_SECONDS * settings.deadline_scale
        self._at_once = 4 * cores()
        self._watches: dict[str, _Watch] = {}
        # Those whose timers have fired, in that order.
        self._due: dict[str, _Watch] = {}
        # The MiB that each look under way would free.
        self._looks: dict[str, int] = {}
        # The same, for those that have found their sandbox idle.
        self._leaving: dict[str, int] = {}

    @property
    def freeing_mib(self) -> int:
        return sum(self._looks.values())

    @property
    def leaving_mib(self) -> int:
        return sum(self._leaving.values())

    @property
    def behind(self) -> bool:
        return bool(self._due)

    def candidates(self, now: float, *, pressed: bool) -> list[Candidate]:
        """As many as may be looked at now, longest idle first."""
        while self._sandboxes.moved:
            self._follow(self._sandboxes.moved.pop())
        room = 0 if self._sandboxes.stopping else self._at_once - len(self._looks)
        if room <= 0:
            return []
        ready = []
        for watch in list(itertools.islice(self._due.values(), 16 * room)):
            if watch.sandbox.visitors or watch.sandbox.id in self._looks or watch.ready_at(self._gap) > now:
                self._set_timer(watch)
            else:
                ready.append(watch)
        if pressed:
            ready += [
                watch
                for name, watch in self._watches.items()
                if name not in self._looks and watch.ready_under_pressure(now)
            ]
        chosen = []
        for watch in heapq.nsmallest(room, set(ready), key=lambda it: it.idleness.guest.last_traffic):
            with contextlib.suppress(OSError):  # its guest is going
                held_mib = watch.idleness.guest.cell.cgroup.memory_held() >> 20
                chosen.append(Candidate(watch.sandbox.id, held_mib, due=watch.sandbox.id in self._due))
        return chosen

    def look(self, candidate: Candidate, *, pressed: bool) -> None:
        self._looks[candidate.id] = candidate.held_mib
        self._due.pop(candidate.id, None)
        self._sandboxes.deps.watchers.spawn(self._look(self._watches[candidate.id], pressed))

    def _follow(self, sandbox: Sandbox) -> None:
        """Watches the guest that the sandbox has now, in place of any that it had."""
        watch = self._watches.get(sandbox.id)
        if watch and (watch.sandbox.guest is not watch.idleness.guest or watch.sandbox.state is not RUNNING):
            del self._watches[sandbox.id]
            self._due.pop(sandbox.id, None)
            if watch.timer:
                watch.timer.cancel()
        willing = sandbox.sleep.allowed
        if sandbox.guest and sandbox.state is RUNNING and willing and sandbox.id not in self._watches:
            self._watches[sandbox.id] = _Watch(sandbox, Idleness(sandbox.guest))
            self._set_timer(self._watches[sandbox.id])

    def _set_timer(self, watch: _Watch) -> None:
        name = watch.sandbox.id
        if self._idle_seconds and self._watches.get(name) is watch:
            self._due.pop(name, None)
            if watch.timer:
                watch.timer.cancel()
            seconds = max(watch.ready_at(self._gap) - time.monotonic(), min(self._gap, self._glance))
            watch.timer = asyncio.get_running_loop().call_later(seconds, self._fall_due, watch)

    def _fall_due(self, watch: _Watch) -> None:
        if not self._due:
            self._admission.changed.set()
        self._due[watch.sandbox.id] = watch

    async def _look(self, watch: _Watch, pressed: bool) -> None:
        """Hibernates the sandbox if it has been idle for long enough."""
        seconds = self._glance if pressed else self._idle_seconds
        sandbox, idleness, scale = watch.sandbox, watch.idleness, self._scale
        mib, applies_lag = self._looks[sandbox.id], self._sandboxes.deps.guests.applies_lag

        def wake_at() -> float:
            """Asked again after the capture, which finds timers that envd cannot see."""
            hidden = idleness.guest.machine.signal_timer
            due = min(hidden, idleness.next_timer(applies_lag=applies_lag, scale=scale))
            if due < time.monotonic() + MIN_SLEEP_SECONDS * scale or idleness.has_had_packets:
                raise _CalledOff
            return due - WAKE_AHEAD_SECONDS * scale

        async def hibernate_if_idle() -> None:
            if (
                sandbox.guest is idleness.guest
                and sandbox.state is RUNNING
                and await idleness.look() >= seconds
            ):
                due = idleness.next_timer(applies_lag=applies_lag, scale=scale)
                if due >= time.monotonic() + MIN_SLEEP_SECONDS * scale:
                    self._leaving[sandbox.id] = mib
                    await sandbox.sleep.hibernate(mib, wake_at, for_room=pressed)

        try:
            left = seconds - await idleness.look()
            if left <= self._glance and not idleness.was_busy:
                await asyncio.sleep(left + 0.002)  # a timer may fire a millisecond early
                await sandbox.owner.run(hibernate_if_idle)
            watch.backoff = min(2 * watch.backoff + self._glance, MAX_BACKOFF_SECONDS)
        except _CalledOff:
            watch.not_before = time.monotonic() + MAX_BACKOFF_SECONDS
        except NoCapacity:
            watch.not_before = time.monotonic() + self._glance
        except AenvError as error:
            sandbox.journal.note(f"cannot hibernate, and runs on: {error}", "warn")
            watch.not_before = time.monotonic() + AFTER_FAILURE_SECONDS
        finally:
            del self._looks[sandbox.id]
            self._leaving.pop(sandbox.id, None)
            self._set_timer(watch)
