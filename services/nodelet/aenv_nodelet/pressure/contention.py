"""Carrying out what `turns` decides about busy guests: releasing, preempting and evicting them."""

import contextlib
import functools
import time

from aenv_core.config import Settings
from aenv_core.errors import AenvError, NoCapacity
from aenv_core.v1.sandbox_pb2 import END_REASON_NODE_FAULT
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.guests import capturing
from aenv_nodelet.guests.throttler import DISK, MEMORY
from aenv_nodelet.layers.cache import size_of
from aenv_nodelet.pressure.decide import Load, shortfall
from aenv_nodelet.pressure.forecast import SURVEY_SECONDS, DiskForecast
from aenv_nodelet.pressure.measurement import Measurement
from aenv_nodelet.pressure.turns import PATIENCE, TURN, Favour, Reservation, Runner, Turns, take_turns
from aenv_nodelet.sandboxes.index import Sandboxes
from aenv_nodelet.sandboxes.sandbox import Sandbox
from aenv_nodelet.sandboxes.states import RUNNING, STARTING

# A guest that could not be captured is left alone for this long.
AFTER_FAILURE_SECONDS = 15
# Guests grow into the headroom before they are throttled, so a capture is left more than it needs now.
CAPTURE_MARGIN = 1.3


class Contention:
    def __init__(self, sandboxes: Sandboxes, settings: Settings) -> None:
        self._sandboxes = sandboxes
        self._guests = sandboxes.deps.guests
        self._scale = settings.deadline_scale
        self._may_preempt = settings.node.hibernate_below_percent > 0
        # By cell: the MiB that each preemption under way will free, and when a capture may be tried again.
        self._preempting: dict[str, int] = {}
        self._not_before: dict[str, float] = {}
        self._reservations: dict[str, Reservation] = {}
        # By resource: the last guest that was favoured or evicted, and when.
        self._favours: dict[str, tuple[str, float]] = {}
        self._largest_mib, self._largest_until = 0, 0.0

    @property
    def freeing_mib(self) -> int:
        return sum(self._preempting.values())

    def largest_capture_mib(self, node: Measurement) -> int:
        """The memory to keep for capturing any one guest. Guests are measured only once that matters."""
        size, now = self._guests.largest_microvm_mib, time.monotonic()
        if not size or node._replace(capture_mib=size).memory_budget.spare_mib > size:
            return size
        if now > self._largest_until:
            claims = (capturing.claim_of(guest).memory_mib for guest in self._guests.running.values())
            self._largest_mib = int(max(claims) * CAPTURE_MARGIN)
            self._largest_until = now + SURVEY_SECONDS * self._scale
        return min(self._largest_mib, size)

    def settle(self, node: Measurement, load: Load) -> Load:
        """Returns the load with what busy guests want. It visits them only while some wait."""
        now, throttling = time.monotonic(), self._guests.throttling
        load = load._replace(granted_mib=load.granted_mib + self._reserved_mib(now))
        if not throttling.throttled and not any(it.age > TURN * self._scale for it in load.line):
            return load
        self._not_before = {cell_id: when for cell_id, when in self._not_before.items() if when > now}
        owners = {it.guest.cell.id: it for it in self._sandboxes.by_id.values() if it.guest}
        runners = self._runners(node, owners, now)
        favours = {resource: Favour(name, now - when) for resource, (name, when) in self._favours.items()}

        turns = take_turns(node, load, list(runners.values()), favours, self._scale)

        self._act(turns, runners, owners, now)
        granted_mib = load.granted_mib + sum(turns.reserve.values())
        return load._replace(wanted_mib=turns.wanted_mib, granted_mib=granted_mib)

    def survey(self, forecast: DiskForecast) -> None:
        by_id, tops = self._sandboxes.by_id, functools.cache(self._guests.throttling.written)

        def footprint_mib(holder: str) -> int:
            if not (sandbox := by_id.get(holder)):
                return 0  # a build
            if guest := sandbox.guest:
                return self._footprint_mib(guest.record.below, tops().get(guest.cell.id, 0))
            return self._footprint_mib(sandbox.record.paused, 0)

        forecast.survey(lambda name: name not in by_id or by_id[name].state is not STARTING, footprint_mib)

    def _reserved_mib(self, now: float) -> int:
        """A guest that is throttled again loses its reservation, and waits for a new one."""
        earlier, self._reservations = self._reservations, {}
        for cell_id, reservation in earlier.items():
            guest = self._guests.running.get(cell_id)
            if guest and cell_id not in self._guests.throttling.throttled:
                with contextlib.suppress(OSError):  # it is going
                    if kept := reservation.follow(guest.cell.cgroup.memory_held() >> 20, now, self._scale):
                        self._reservations[cell_id] = kept
        return sum(it.left_mib for it in self._reservations.values())

    def _runners(self, node: Measurement, owners: dict[str, Sandbox], now: float) -> dict[str, Runner]:
        throttling, runners = self._guests.throttling, {}
        writers = any(it.resource == DISK for it in throttling.throttled.values())
        tops = throttling.written() if writers else None
        for cell_id, guest in self._guests.running.items():
            if cell_id in self._preempting:
                continue
            with contextlib.suppress(OSError):  # it is going
                held_mib = guest.cell.cgroup.memory_held() >> 20
                sandbox, throttled = owners.get(cell_id), throttling.throttled.get(cell_id)
                runners[cell_id] = Runner(
                    cell_id,
                    guest.record.below.resources.memory_mib,
                    held_mib,
                    0 if tops is None else self._footprint_mib(guest.record.below, tops.get(cell_id, 0)),
                    now - guest.started_at,
                    self._is_preemptible(sandbox, cell_id)
                    and not shortfall(node, Load(), capturing.claim_of(guest)),
                    throttled.resource if throttled else "",
                    now - throttled.since if throttled else 0,
                )
        return runners

    def _footprint_mib(self, below: Manifest, top: int) -> int:
        return top + sum(map(size_of, self._sandboxes.deps.repository.unpublished(below))) >> 20

    def _is_preemptible(self, sandbox: Sandbox | None, cell_id: str) -> bool:
        return (
            self._may_preempt
            and not self._sandboxes.stopping
            and cell_id not in self._not_before
            and sandbox is not None
            and sandbox.state is RUNNING
            and sandbox.sleep.allowed
        )

    def _act(self, turns: Turns, runners: dict[str, Runner], owners: dict[str, Sandbox], now: float) -> None:
        running = self._guests.running
        for cell_id, mib in turns.release.items():
            self._guests.throttling.watch(running[cell_id], {runners[cell_id].throttled: mib << 20})
        for cell_id, mib in turns.reserve.items():
            held_mib = runners[cell_id].held_mib
            self._reservations[cell_id] = Reservation(held_mib, held_mib + mib, now, now)
        for cell_id in turns.preempt:
            self._preempting[cell_id] = runners[cell_id].held_mib
            self._sandboxes.deps.watchers.spawn(self._preempt(owners[cell_id], runners[cell_id]))
        for resource, cell_id in turns.evict.items():
            used = (
                f"{'held' if resource == MEMORY else 'had written'} {runners[cell_id].use_mib(resource)} MiB"
            )
            cause = f"its node ran out of {resource}, and it {used}"
            if sandbox := owners.get(cell_id):
                sandbox.lose(running[cell_id], END_REASON_NODE_FAULT, cause)
            else:
                self._sandboxes.deps.watchers.spawn(running[cell_id].evict(cause))
        for resource, cell_id in (turns.favoured | turns.evict).items():
            self._favours[resource] = cell_id, now

    async def _preempt(self, sandbox: Sandbox, runner: Runner) -> None:
        mib = runner.held_mib + (runner.want_mib if runner.throttled == MEMORY else 0)
        try:
            await sandbox.owner.run(lambda: sandbox.sleep.preempt(runner.id, mib, PATIENCE))
        except AenvError as error:
            sandbox.journal.note(f"cannot be preempted, and runs on: {error}", "warn")
            seconds = PATIENCE if isinstance(error, NoCapacity) else AFTER_FAILURE_SECONDS
            self._not_before[runner.id] = time.monotonic() + seconds * self._scale
        finally:
            del self._preempting[runner.id]
        if sandbox.sleep.preempted and mib > runner.held_mib:
            # Its claim ends with its wake, before it has grown into the memory that it waited for.
            await sandbox.delay.over.wait()
            now = time.monotonic()
            self._reservations[runner.id] = Reservation(runner.held_mib, mib, now, now)
