"""One sandbox on this node: its operations, its expiry and its ending.

Each public coroutine here must run in one of the sandbox's turns. `visit` takes its own.

A sandbox that hibernates is running as far as anyone outside can tell: its record holds a capture where a
cell would be, and whatever needs its guest restores that first. One that is paused and could not be
captured is frozen: its record holds a cell where the capture would be.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Protocol

from aenv_core import metrics
from aenv_core.errors import AenvError, NoCapacity, NotFound, StaleEpoch, Unavailable, Uncapturable
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.guests.envd import Identity
from aenv_nodelet.guests.guest import Guest, now_ms
from aenv_nodelet.guests.startup import start_up
from aenv_nodelet.sandboxes import records
from aenv_nodelet.sandboxes.journal import Journal
from aenv_nodelet.sandboxes.publishing import publish_paused
from aenv_nodelet.sandboxes.services import Services
from aenv_nodelet.sandboxes.states import PAUSED, RUNNING, Verb, after
from aenv_nodelet.sandboxes.turns import Timer, Turns
from aenv_nodelet.storage.cache import Lease

WAKE_ATTEMPTS = 3


class Tunnel(Protocol):
    """A gateway's connection to the sandbox."""

    @property
    def can_park(self) -> bool: ...

    def park(self) -> None:
        """Lets go of the guest, unknown to the gateway, until that sends its next request."""

    def close_if_parked(self) -> None: ...


class Sandbox:
    def __init__(self, services: Services, record: SandboxRecord) -> None:
        self._services = services
        self.record = record
        self.id = record.sandbox.id
        self.turns = Turns(self.id, services.turns)
        self.journal = Journal()
        self.guest: Guest | None = None
        self.visitors = 0
        self.tunnels: set[Tunnel] = set()
        # On the paused state.
        self._lease: Lease | None = None
        # While it runs: the wait for its guest's end. While it is paused: its publishing.
        self._watcher: asyncio.Task[None] | None = None
        # For its deadline, and for a wake from hibernation or another try at its capture.
        self._expiry, self._alarm = Timer(self.turns), Timer(self.turns)
        # Of the guest that it last hibernated from.
        self._last_traffic = time.monotonic()

    @property
    def status(self) -> pb.SandboxStatus:
        return self.record.sandbox.status

    @property
    def asleep(self) -> bool:
        return self.status.state == RUNNING and self.record.HasField("paused")

    @property
    def frozen(self) -> bool:
        return bool(self.status.frozen_because)

    @contextlib.asynccontextmanager
    async def visit(self) -> AsyncIterator[Guest]:
        """Its guest, woken if need be, and kept from hibernating meanwhile."""

        async def turn() -> Guest:
            self.check(Verb.CONNECT)
            return await self._awake()

        self.visitors += 1
        try:
            yield await self.turns.take(turn)
        finally:
            self.visitors -= 1
            if self.guest:
                self.guest.last_traffic = time.monotonic()

    def check(self, verb: Verb, epoch: int | None = None) -> None:
        after(self.status.state, verb, self.id)
        if epoch is not None and epoch != self.status.epoch:
            raise StaleEpoch(
                f"cannot {verb.value} sandbox {self.id} in epoch {epoch}: it is in epoch {self.status.epoch}"
            )

    def carry_on(self, guest: Guest | None) -> None:
        """Sets up what the recorded state needs: the timer and watcher of a guest, or the publisher."""
        self._leave_state()
        self.guest = guest
        if self.status.state == RUNNING:
            self._expiry.insist(self.status.deadline.ToNanoseconds() / 1e9 - time.time(), self.expire)
        else:
            for tunnel in list(self.tunnels):
                tunnel.close_if_parked()
        if self.asleep and self.record.wake_at_ms:
            self._alarm.insist((self.record.wake_at_ms - now_ms()) / 1000, self._wake_for_timer)
        elif self.frozen and self.record.retry_capture:
            self._alarm.insist(1, self._retry_capture)
        if guest:
            self._watch(self._await_ending(guest))
        elif self.record.HasField("paused"):
            self._lease = self._services.cache.lease(self.record.paused)
            if self.status.durable_manifest:
                self._lease.spare()
            elif self.status.state == PAUSED:
                self._watch(self._publish(self.record))

    def enter_epoch(self, sandbox: pb.Sandbox) -> None:
        """Takes the scheduler's newer description. The state stays, but nothing published counts any more."""
        record = self._draft()
        record.sandbox.CopyFrom(sandbox)
        record.sandbox.status.CopyFrom(self.status)
        record.sandbox.status.epoch = sandbox.status.epoch
        record.sandbox.status.revision = 0
        record.sandbox.status.durable_manifest = ""
        self._commit(record, report=False)
        self.carry_on(self.guest)

    async def start(self, source: Manifest, timeout_seconds: int, *, reusable: bool) -> None:
        sandbox = self.record.sandbox
        identity = self._identity()
        host, resumed = self._services.host, self.status.state == PAUSED
        if self._watcher:
            self._watcher.cancel()
        frozen, guest = self.guest, None
        try:
            if not frozen:
                spec = sandbox.spec
                guest = await host.start(source, spec.resources, identity, spec.egress, reusable=reusable)
                if not source.HasField("machine"):
                    await self._start_up(guest, identity.access_token)
            running = frozen or guest
            assert running
            record = self._draft(Verb.START)
            records.mark_started(record, running.cell.id, timeout_seconds, host.runtime)
            self._commit(record)
        except BaseException:
            if guest:
                await host.stop(guest)
            if resumed:
                self.carry_on(frozen)
                self._services.changed(self.id)
            raise
        self.carry_on(running)
        if frozen:
            await frozen.run_on(identity)
        self.journal.note("resumed" if resumed else "started")

    async def pause(self, *, disk_only: bool) -> None:
        try:
            async with self._services.repository.backlog.room(f"pause sandbox {self.id}"):
                await self._pause(disk_only=disk_only)
        except Uncapturable as error:
            await self._freeze(error)

    async def vacate(self) -> None:
        """Pauses it for a node that is about to stop, where nothing can stay frozen."""
        save = self.capture_frozen if self.frozen else self._pause
        try:
            await save(disk_only=self.frozen and self.status.disk_only)
        except Uncapturable as error:
            await save(disk_only=True, loss=f"its node was stopped, and only its disk was kept: {error}")

    async def capture_frozen(self, *, disk_only: bool, loss: str = "") -> None:
        """It runs for a moment, as a capture needs. After a failure it is frozen again."""
        guest = self.guest
        assert guest
        await guest.run_on(self._identity())
        try:
            await self._pause(disk_only=disk_only, loss=loss)
        except AenvError:
            await guest.freeze_in_place(lambda: None)
            raise

    async def hibernate(self, held_mib: int, wake_at: Callable[[], float]) -> None:
        """For a guest that was found idle just now. Does nothing if a client has come since.

        `wake_at` gives a time of `time.monotonic` once the guest is captured, or raises to let it run on.
        """

        def commit(manifest: Manifest) -> None:
            record, seconds = self._draft(), wake_at() - time.monotonic()
            record.paused.CopyFrom(manifest)
            record.cell_id, record.held_mib = "", held_mib
            record.wake_at_ms = now_ms() + int(seconds * 1000) if math.isfinite(seconds) else 0
            self._save(record)

        if self.guest and not self.visitors and all(tunnel.can_park for tunnel in self.tunnels):
            for tunnel in self.tunnels:
                tunnel.park()
            self._last_traffic = self.guest.last_traffic
            with metrics.stage("hibernate"):
                await self._capture_and_stop(self.guest, commit, disk_only=False)
            self.journal.note("hibernated")

    async def capture(self, *, disk_only: bool) -> tuple[Manifest, Lease]:
        guest = await self._awake()
        with self._naming_failure(Verb.CAPTURE):
            return await guest.capture(disk_only=disk_only)

    async def roll_back(self, source: Manifest) -> None:
        """The record names one guest or the other, and a crash clears the one that it does not name."""
        host, spec, old = self._services.host, self.record.sandbox.spec, self.guest
        with self._naming_failure(Verb.ROLL_BACK):
            guest = await host.start(source, spec.resources, self._identity(), spec.egress, reusable=True)
            try:
                record = self._draft(Verb.ROLL_BACK)
                record.cell_id = guest.cell.id
                record.ClearField("paused")
                self._commit(record)
            except OSError:
                await host.stop(guest)
                raise
        self.carry_on(guest)
        if old:
            await host.stop(old)
        self.journal.note("rolled back")

    async def end(self, reason: pb.EndReason.ValueType, detail: str) -> None:
        record = self._draft(Verb.END)
        record.ClearField("paused")
        record.sandbox.status.end_reason = reason
        record.sandbox.status.end_detail = detail
        records.mark_stopped(record)
        try:
            self._commit(record, report=False)
        except OSError:
            # Ending sandboxes is how a full disk gets emptied.
            self._services.records.delete(self.id)
            self.record = record
        guest = self.guest
        self.carry_on(None)
        try:
            if guest:
                await self._services.host.stop(guest)
        finally:
            self._services.changed(self.id)
        self.journal.note(f"ended: {detail}")

    async def set_deadline(self, timeout_seconds: int, *, extend_only: bool) -> None:
        deadline = time.time_ns() + timeout_seconds * 10**9
        if not extend_only or deadline > self.status.deadline.ToNanoseconds():
            record = self._draft(Verb.ADJUST)
            record.sandbox.status.deadline.FromNanoseconds(deadline)
            self._commit(record)
            self._expiry.insist(timeout_seconds, self.expire)

    async def set_egress(self, egress: pb.EgressPolicy) -> None:
        record = self._draft(Verb.ADJUST)
        record.sandbox.spec.egress.CopyFrom(egress)
        if self.guest is None:
            self._commit(record)
            return
        slot = self.guest.cell.network
        await slot.set_policy(egress)
        try:
            self._commit(record)
        except OSError:
            await slot.set_policy(self.record.sandbox.spec.egress)
            raise

    async def make_durable(self, record: SandboxRecord, manifest: Manifest, digest: str) -> None:
        if self.record is record:
            record = self._draft()
            record.paused.CopyFrom(manifest)
            record.sandbox.status.durable_manifest = digest
            self._commit(record)
            self.carry_on(None)

    async def expire(self) -> None:
        if self.status.state != RUNNING:
            return
        # An extension may have had its turn after the timer fired.
        if (left := self.status.deadline.ToNanoseconds() / 1e9 - time.time()) > 0:
            self._expiry.insist(left, self.expire)
        elif (expiry := self.record.sandbox.spec.on_expiry) == pb.EXPIRY_KILL:
            await self.end(pb.END_REASON_EXPIRED, "its timeout passed")
        else:
            disk_only = expiry == pb.EXPIRY_PAUSE_DISK_ONLY
            try:
                await self.pause(disk_only=disk_only)
            except AenvError as error:
                # Ending it, or dropping its memory, would lose what its owner asked to keep.
                if not self.guest:
                    raise
                await self._freeze(error, disk_only=disk_only)

    def detach(self) -> None:
        """The nodelet is exiting, and the next one carries on."""
        self._leave_state()

    async def _pause(self, *, disk_only: bool, loss: str = "") -> None:
        def commit(manifest: Manifest) -> None:
            record = self._draft(None if self.frozen else Verb.PAUSE)
            record.paused.CopyFrom(manifest)
            record.sandbox.status.disk_only, record.sandbox.status.memory_lost_because = disk_only, loss
            records.mark_stopped(record)
            self._commit(record, report=False)

        if self.asleep and not disk_only:
            with self._naming_failure(Verb.PAUSE):
                commit(records.hibernated_until_now(self.record))
            self.carry_on(None)
        else:
            guest = await self._awake()
            with self._naming_failure(Verb.PAUSE):
                await self._capture_and_stop(guest, commit, disk_only=disk_only)
        self._services.changed(self.id)
        self.journal.note("paused")

    async def _freeze(self, cause: AenvError, *, disk_only: bool = False) -> None:
        def commit() -> None:
            record = self._draft(Verb.PAUSE)
            status = record.sandbox.status
            status.stopped_at.GetCurrentTime()
            status.frozen_because, status.disk_only = str(cause), disk_only
            record.retry_capture = not isinstance(cause, Uncapturable)
            self._commit(record)

        assert self.guest
        with self._naming_failure(Verb.PAUSE):
            await self.guest.freeze_in_place(commit)
        self.carry_on(self.guest)
        self.journal.note(f"frozen in place: {cause}", "warn")

    async def _retry_capture(self) -> None:
        if self.frozen:
            with contextlib.suppress(Uncapturable):
                async with self._services.repository.backlog.room(f"pause sandbox {self.id}"):
                    await self.capture_frozen(disk_only=self.status.disk_only)

    async def _wake_for_timer(self) -> None:
        if self.asleep:
            (await self._awake()).last_traffic = self._last_traffic

    async def _capture_and_stop(
        self, guest: Guest, commit: Callable[[Manifest], None], *, disk_only: bool
    ) -> None:
        _, lease = await guest.capture(disk_only=disk_only, commit=commit)
        with lease:
            self.carry_on(None)
        await self._services.host.stop(guest)

    async def _awake(self) -> Guest:
        """The caller has checked the state. One that cannot be woken, now or later, is ended."""
        if self.guest:
            return self.guest
        what = f"wake sandbox {self.id}"
        with metrics.stage("wake"):
            async with self._services.headroom.claim(self.record.held_mib, what):
                for _ in range(WAKE_ATTEMPTS):
                    try:
                        return await self._restore()
                    except (Unavailable, OSError) as error:
                        raise NoCapacity(f"cannot {what} yet: {error}") from None
                    except AenvError as error:
                        problem = f"it did not wake from hibernation: {error}"
        try:
            # Its disk may lie on layers that only the store has, and an outage will pass.
            await self._services.repository.check_reach(self.record.paused)
        except AenvError as error:
            raise NoCapacity(f"cannot {what} yet: {error}") from None
        await self.end(pb.END_REASON_NODE_FAULT, problem)
        raise NotFound(f"sandbox {self.id} has ended: {problem}")

    async def _restore(self) -> Guest:
        host, spec = self._services.host, self.record.sandbox.spec
        guest = await host.start(
            records.hibernated_until_now(self.record), spec.resources, self._identity(), spec.egress
        )
        record = self._draft()
        record.cell_id = guest.cell.id
        record.ClearField("paused")
        try:
            self._save(record)
        except OSError:
            await host.stop(guest)
            raise
        self.carry_on(guest)
        self.journal.note("woke")
        return guest

    def _identity(self) -> Identity:
        sandbox = self.record.sandbox
        token = "" if sandbox.spec.open_envd else sandbox.access_token
        return Identity(self.id, sandbox.template_id, token, dict(sandbox.spec.env))

    async def _start_up(self, guest: Guest, token: str) -> None:
        """After a reboot. To refuse the resume would lock its owner out of the disk for good."""
        try:
            await start_up(guest, token)
        except AenvError as error:
            self.journal.note(str(error), "error")

    def _draft(self, verb: Verb | None = None) -> SandboxRecord:
        """The next record. `self.record` is replaced, never changed, so a failed save changes nothing."""
        record = SandboxRecord()
        record.CopyFrom(self.record)
        if verb:
            record.sandbox.status.state = after(self.status.state, verb, self.id)
        return record

    def _commit(self, record: SandboxRecord, *, report: bool = True) -> None:
        record.sandbox.status.revision += 1
        self._save(record)
        if report:
            self._services.changed(self.id)

    def _save(self, record: SandboxRecord) -> None:
        self._services.records.save(record)
        self.record = record

    def _leave_state(self) -> None:
        for waiting in (self._expiry, self._alarm, self._watcher):
            if waiting:
                waiting.cancel()
        if self._lease:
            self._lease.release()
        self._watcher = self._lease = None

    def _watch(self, work: Coroutine[Any, Any, None]) -> None:
        # With no request's id: the request that began it is long over when it logs.
        self._watcher = contextvars.Context().run(self._services.watchers.spawn, work)

    async def _await_ending(self, guest: Guest) -> None:
        ending = await guest.machine.wait()
        self.lose(guest, ending.reason, ending.detail)

    def lose(self, guest: Guest, reason: pb.EndReason.ValueType, detail: str) -> None:
        """Ends the sandbox, if it still runs as that guest when its turn comes."""

        async def end() -> None:
            if self.guest is guest and (self.status.state == RUNNING or self.frozen):
                await self.end(reason, detail)

        self.turns.later(end)

    async def _publish(self, record: SandboxRecord) -> None:
        async def note(manifest: Manifest, digest: str) -> None:
            await self.turns.take(functools.partial(self.make_durable, record, manifest, digest))

        await publish_paused(self._services.repository, record, note)

    @contextlib.contextmanager
    def _naming_failure(self, verb: Verb) -> Iterator[None]:
        try:
            yield
        except (AenvError, OSError) as error:
            message = f"cannot {verb.value} sandbox {self.id}: {getattr(error, 'strerror', None) or error}"
            self.journal.note(message, "error")
            raise (Uncapturable if isinstance(error, Uncapturable) else AenvError)(message) from None
