"""A running sandbox that has no guest: it hibernates because it was idle, or is preempted though it was busy.

Both are the state HIBERNATING. A preempted sandbox keeps its connections, and gets in line to wake at once.
The wait for memory happens outside the sandbox's owner, so that a kill or a pause does not wait with it.
"""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import TYPE_CHECKING

from aenv_core import metrics
from aenv_core.errors import AenvError, InvalidArgument, NoCapacity, NotFound, Unavailable
from aenv_core.guest import HIBERNATE_KEY
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.guests import capturing
from aenv_nodelet.guests.guest import Guest, now_ms
from aenv_nodelet.guests.room import CLAIM_SECONDS, Claim, Purpose
from aenv_nodelet.runtimes.interface import GuestFailed
from aenv_nodelet.sandboxes import records
from aenv_nodelet.sandboxes.deps import SandboxDeps
from aenv_nodelet.sandboxes.owner import MAX_RETRY_SECONDS, Timer
from aenv_nodelet.sandboxes.states import HIBERNATING, RUNNING, Verb

if TYPE_CHECKING:
    from aenv_nodelet.sandboxes.sandbox import Sandbox

WAKE_ATTEMPTS = 3
# How long a request waits for its sandbox's turn. A gateway waits a little longer.
VISIT_SECONDS = 100


class Sleep:
    def __init__(self, sandbox: "Sandbox", deps: SandboxDeps) -> None:
        self._sandbox = sandbox
        self._deps = deps
        # What is left of its guest while it is preempted.
        self.preempted: Guest | None = None
        self._preemption = contextlib.ExitStack()
        self._waker: asyncio.Task[None] | None = None
        self._alarm = Timer(sandbox.owner)
        # Of the guest that it last hibernated from.
        self._last_traffic = time.monotonic()
        # Whether it was put to sleep because the node lacked room, for all that this nodelet knows.
        self._for_room = True

    @property
    def allowed(self) -> bool:
        """False if its user has opted out."""
        return self._sandbox.record.sandbox.spec.metadata.get(HIBERNATE_KEY) != "false"

    @property
    def capture(self) -> Manifest:
        """A preempted guest's clocks stand still, so that its own timeouts do not run out meanwhile."""
        record = self._sandbox.record
        return record.paused if self.preempted else records.hibernated_until_now(record)

    def carry_on(self) -> None:
        """Sets up what the sandbox's present state needs."""
        sandbox = self._sandbox
        if sandbox.state is not HIBERNATING:
            if self.preempted and self.preempted is not sandbox.guest:
                self._deps.operations.spawn(self._deps.guests.stop(self.preempted))
            self.preempted = None
            self._preemption.close()
        elif self.preempted:
            self._get_in_line(persist=True)
        elif sandbox.record.wake_at_ms:
            self._alarm.set((sandbox.record.wake_at_ms - now_ms()) / 1000, self._ring)

    def detach(self) -> None:
        self._alarm.cancel()
        if self._waker:
            self._waker.cancel()
        self._waker = None

    async def await_turn(self) -> None:
        """For a request, before it asks the owner for the guest. Returns once the state has moved."""
        if self._sandbox.state is HIBERNATING:
            waker, seconds = self._get_in_line(persist=False), VISIT_SECONDS * self._deps.deadline_scale
            if not (await asyncio.wait([waker], timeout=seconds))[0]:
                raise NoCapacity(f"cannot wake sandbox {self._sandbox.id} yet: others have its node's memory")
            if not waker.cancelled():
                waker.result()

    async def offload(self) -> None:
        """Gives the store a hibernating sandbox's capture, so that the node may drop its own copy."""
        sandbox, manifest = self._sandbox, Manifest()
        manifest.CopyFrom(sandbox.record.paused)
        await self._deps.repository.publish(manifest)

        async def note() -> None:
            if sandbox.state is HIBERNATING and sandbox.record.paused.machine.id == manifest.machine.id:
                with sandbox.moving(Verb.ADJUST) as record:
                    record.paused.CopyFrom(manifest)
                sandbox.carry_on(None)

        await sandbox.owner.run(note)

    # The rest is for the sandbox's owner to run.

    async def hibernate(self, held_mib: int, wake_at: Callable[[], float], *, for_room: bool) -> None:
        """For a guest that was found idle just now. Does nothing if a client has come since.

        `wake_at` gives a time of `time.monotonic` once the guest is captured, or raises to let it run on.
        """
        sandbox = self._sandbox

        def commit(manifest: Manifest) -> None:
            self._mark_asleep(manifest, held_mib, wake_at() - time.monotonic())

        if sandbox.guest:
            await sandbox.trajectory.catch_up(sandbox.guest)
        # envd cannot know of a request that is still on its way, as after a lost packet.
        in_use = sandbox.visitors or sandbox.requests.count
        if sandbox.guest and not in_use and all(tunnel.can_park for tunnel in sandbox.tunnels):
            for tunnel in sandbox.tunnels:
                tunnel.park()
            self._last_traffic, self._for_room = sandbox.guest.last_traffic, for_room
            with metrics.stage("hibernate"):
                await sandbox.capture_and_stop(sandbox.guest, commit, disk_only=False, patience=0, trim=False)
            sandbox.journal.note("hibernated")

    async def preempt(self, cell_id: str, wanted_mib: int, patience: float) -> None:
        """Captures and stops the guest in that cell, until the node can spare `wanted_mib` for it."""
        sandbox, guests = self._sandbox, self._deps.guests
        if not (guest := sandbox.guest) or guest.cell.id != cell_id or sandbox.state is not RUNNING:
            return

        def commit(manifest: Manifest) -> None:
            self._mark_asleep(manifest, wanted_mib, 0)

        with metrics.stage("preempt"), contextlib.ExitStack() as stack:
            # Some releases of Firecracker let a restored guest's clock catch up.
            stack.enter_context(sandbox.delay.waiting(clocks_run=not guests.applies_lag))
            guest.cell.network.keeps_connections = True
            try:
                _, lease = await capturing.capture(
                    guest, disk_only=False, commit=commit, patience=patience, trim=False
                )
            except BaseException:
                guest.cell.network.keeps_connections = False
                raise
            self.preempted, self._preemption, self._for_room = guest, stack.pop_all(), True
            with lease:
                sandbox.carry_on(None)
            await guests.suspend(guest)
        sandbox.journal.note("preempted")

    async def awake(self) -> Guest:
        """The caller has checked the state. A sandbox that cannot be woken, now or later, is ended."""
        if self._sandbox.guest:
            return self._sandbox.guest
        self.detach()
        try:
            async with self._claim(CLAIM_SECONDS):
                return await self._wake()
        except NoCapacity:
            self.carry_on()
            raise

    def _mark_asleep(self, manifest: Manifest, wanted_mib: int, seconds: float) -> None:
        with self._sandbox.moving(Verb.HIBERNATE, report=False) as record:
            record.paused.CopyFrom(manifest)
            record.cell_id, record.held_mib = "", wanted_mib
            record.wake_at_ms = now_ms() + int(seconds * 1000) if math.isfinite(seconds) else 0

    async def _ring(self) -> None:
        if self._sandbox.state is HIBERNATING:
            self.detach()
            self._get_in_line(persist=True)

    def _get_in_line(self, *, persist: bool) -> asyncio.Task[None]:
        if not self._waker or self._waker.done():
            self._waker = self._deps.watchers.start(self._wake_in_turn(persist))
        return self._waker

    async def _wake_in_turn(self, persist: bool) -> None:
        sandbox = self._sandbox

        async def wake() -> None:
            if sandbox.state is HIBERNATING:
                was_idle = not self.preempted
                guest = await self._wake()
                if was_idle and not sandbox.visitors:  # it was woken for a timer
                    guest.last_traffic = self._last_traffic

        for attempt in itertools.count():
            try:
                async with self._claim(None):
                    await sandbox.owner.run(wake)
                return
            except AenvError as error:
                if not persist:
                    raise
                sandbox.journal.note(str(error), "warn")
            await asyncio.sleep(min(2**attempt, MAX_RETRY_SECONDS))

    @contextlib.asynccontextmanager
    async def _claim(self, seconds: float | None) -> AsyncIterator[None]:
        record = self._sandbox.record
        offloaded = bool(record.paused.machine.state.digest)
        claim = Claim(Purpose.WAKE, record.held_mib, record.held_mib * offloaded)
        async with contextlib.AsyncExitStack() as stack:
            try:
                with self._sandbox.delay.waiting(clocks_run=bool(record.wake_at_ms) and not self.preempted):
                    await stack.enter_async_context(self._deps.room.claim(claim, seconds))
            except NoCapacity as error:
                raise NoCapacity(f"cannot wake sandbox {self._sandbox.id} yet: {error}") from None
            yield

    async def _wake(self) -> Guest:
        sandbox, action = self._sandbox, f"wake sandbox {self._sandbox.id}"
        with metrics.stage("wake"):
            for _ in range(WAKE_ATTEMPTS):
                try:
                    guest = await self._restore()
                except (NoCapacity, Unavailable, OSError) as error:
                    raise NoCapacity(f"cannot {action} yet: {error}") from None
                except AenvError as error:
                    problem = f"it did not wake from hibernation: {error}"
                    # A quiet machine would not have captured it.
                    own = isinstance(error, GuestFailed | InvalidArgument) and not self._for_room
                else:
                    sandbox.journal.note("woke")
                    return guest
        try:
            # Its disk may lie on layers that only the store has, and an outage will pass.
            await self._deps.repository.check_reach(sandbox.record.paused)
        except AenvError as error:
            raise NoCapacity(f"cannot {action} yet: {error}") from None
        await sandbox.end(pb.END_REASON_GUEST_CRASHED if own else pb.END_REASON_NODE_FAULT, problem)
        raise NotFound(f"sandbox {sandbox.id} has ended: {problem}")

    async def _restore(self) -> Guest:
        sandbox = self._sandbox
        if not (guest := self.preempted):
            guest = await sandbox.start_guest(self.capture, claimed=True)
            await sandbox.move_into(guest, Verb.WAKE)
            return guest
        await self._deps.guests.proceed(guest, self.capture, sandbox.record.sandbox.spec)
        try:
            await sandbox.move_into(guest, Verb.WAKE)
        except OSError as error:
            # It has run, and its clients may have seen that, so it cannot start again from its capture.
            await sandbox.end(pb.END_REASON_NODE_FAULT, f"its node could not record its wake: {error}")
            raise
        return guest
