"""Choosing the sandboxes to hibernate: those idle for the set time, and under pressure the longest idle."""

import asyncio
import contextlib
import os
import time
from dataclasses import dataclass

from aenv_core.config import Settings
from aenv_core.errors import AenvError
from aenv_core.guest import HIBERNATE_KEY
from aenv_nodelet.guests.stillness import Stillness
from aenv_nodelet.sandboxes.roster import Roster
from aenv_nodelet.sandboxes.sandbox import Sandbox

TICK_SECONDS = 0.5
SHORT_TICK_SECONDS = 0.05
# Under pressure this much stillness is enough. A woken sandbox holds its memory at least so long.
GLANCE_SECONDS = 0.25
LOOKS_PER_IDLE_TIME = 4
MAX_BACKOFF_SECONDS = 16
# A capture that fails has stalled the guest for nothing, and the next will most likely fail too.
AFTER_FAILURE_SECONDS = 300
# A timer that is due sooner keeps its sandbox awake. For a later one it is woken a moment ahead.
MIN_SLEEP_SECONDS = 5
WAKE_AHEAD_SECONDS = 1


class _TimerDue(Exception):
    """Calls a capture off."""


@dataclass
class _Candidate:
    sandbox: Sandbox
    stillness: Stillness
    # Since the last look, under pressure. It grows while the guest is found busy with no client.
    backoff: float = 0
    not_before: float = 0


class Hibernator:
    def __init__(self, roster: Roster, settings: Settings) -> None:
        self._roster = roster
        self._headroom = roster.services.headroom
        self._scale = settings.deadline_scale
        self._idle_seconds = settings.node.hibernate_after_seconds
        self._glance = GLANCE_SECONDS * settings.deadline_scale
        self._tick = TICK_SECONDS * settings.deadline_scale
        self._candidates: dict[str, _Candidate] = {}
        # The MiB that each attempt under way would free.
        self._attempts: dict[str, int] = {}
        self._at_once = 4 * len(os.sched_getaffinity(0))

    async def run_forever(self) -> None:
        while True:
            self._headroom.wanted.clear()
            lacking = 0
            with contextlib.suppress(OSError):  # as when it is out of descriptors
                lacking = self._headroom.lacking_mib()
                if lacking > 0 or self._idle_seconds:
                    self._choose(lacking - sum(self._attempts.values()))
                else:
                    self._candidates.clear()
            await asyncio.sleep(SHORT_TICK_SECONDS)
            if lacking <= 0 and not self._attempts:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self._tick):
                        await self._headroom.wanted.wait()

    def _choose(self, lacking_mib: int) -> None:
        known, self._candidates = self._candidates, {}
        for sandbox in self._roster.sandboxes.values():
            willing = sandbox.record.sandbox.spec.metadata.get(HIBERNATE_KEY) != "false"
            if sandbox.guest and not sandbox.frozen and willing:
                candidate = known.get(sandbox.id)
                if not candidate or candidate.stillness.guest is not sandbox.guest:
                    candidate = _Candidate(sandbox, Stillness(sandbox.guest))
                self._candidates[sandbox.id] = candidate

        now = time.monotonic()
        for candidate in sorted(self._candidates.values(), key=lambda it: it.stillness.guest.last_traffic):
            sandbox, stillness = candidate.sandbox, candidate.stillness
            if len(self._attempts) >= self._at_once or self._roster.stopping:
                return
            if sandbox.id in self._attempts or sandbox.visitors or now < candidate.not_before:
                continue
            if stillness.guest.last_traffic > stillness.looked_at:
                candidate.backoff = 0
            unseen = now - max(stillness.looked_at, stillness.guest.last_traffic)
            if lacking_mib > 0 and unseen >= candidate.backoff:
                seconds = self._glance
            elif 0 < self._idle_seconds / LOOKS_PER_IDLE_TIME <= unseen:
                seconds = self._idle_seconds
            else:
                continue
            self._attempts[sandbox.id] = stillness.guest.cell.cgroup.memory_held() >> 20
            lacking_mib -= self._attempts[sandbox.id]
            self._roster.services.watchers.spawn(self._attempt(candidate, seconds))

    async def _attempt(self, candidate: _Candidate, seconds: float) -> None:
        sandbox, stillness = candidate.sandbox, candidate.stillness
        mib, applies_lag = self._attempts[sandbox.id], self._roster.services.host.applies_lag

        def wake_at() -> float:
            """Asked again after the capture, which finds timers that envd cannot see."""
            hidden = stillness.guest.machine.signal_timer
            due = min(hidden, stillness.next_timer(applies_lag=applies_lag, scale=self._scale))
            if due < time.monotonic() + MIN_SLEEP_SECONDS * self._scale:
                raise _TimerDue
            return due - WAKE_AHEAD_SECONDS * self._scale

        async def turn() -> None:
            if sandbox.guest is stillness.guest and not sandbox.frozen and await stillness.look() >= seconds:
                due = stillness.next_timer(applies_lag=applies_lag, scale=self._scale)
                disk = self._roster.promises.disk
                has_room = not disk._replace(free_mib=disk.free_mib - sum(self._attempts.values())).exhausted
                if has_room and due >= time.monotonic() + MIN_SLEEP_SECONDS * self._scale:
                    await sandbox.hibernate(mib, wake_at)

        try:
            left = seconds - await stillness.look()
            if left <= self._glance and not stillness.was_busy:
                await asyncio.sleep(left + 0.002)  # a timer may fire a millisecond early
                await sandbox.turns.take(turn)
            candidate.backoff = min(2 * candidate.backoff + self._glance, MAX_BACKOFF_SECONDS)
        except _TimerDue:
            candidate.not_before = time.monotonic() + MAX_BACKOFF_SECONDS
        except AenvError as error:
            sandbox.journal.note(f"cannot hibernate, and runs on: {error}", "warn")
            candidate.not_before = time.monotonic() + AFTER_FAILURE_SECONDS
        finally:
            del self._attempts[sandbox.id]
