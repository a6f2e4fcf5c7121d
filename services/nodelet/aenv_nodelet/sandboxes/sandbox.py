"""One sandbox on this node: its operations, its expiry and its ending.

Each public coroutine here must be run by the sandbox's owner. `visit` and `settle` see to that themselves.
"""

import asyncio
import contextlib
import contextvars
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Protocol

from aenv_core.errors import AenvError, NoCapacity, StaleEpoch, Uncapturable
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.envd.control import Identity
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.guests.room import CLAIM_SECONDS
from aenv_nodelet.guests.startup import run_command, start_up
from aenv_nodelet.layers.cache import Damaged, Lease
from aenv_nodelet.sandboxes import records
from aenv_nodelet.sandboxes.delays import DelayAccount
from aenv_nodelet.sandboxes.deps import SandboxDeps, Tunnel
from aenv_nodelet.sandboxes.journal import Journal
from aenv_nodelet.sandboxes.owner import Owner, Timer
from aenv_nodelet.sandboxes.requests import OpenRequests
from aenv_nodelet.sandboxes.sleep import Sleep
from aenv_nodelet.sandboxes.states import (
    CAPTURED,
    ENDED,
    FROZEN,
    HIBERNATING,
    RUNNING,
    STARTING,
    STORED,
    State,
    Verb,
    after,
    state_of,
)
from aenv_nodelet.sandboxes.strain import StrainLog
from aenv_nodelet.sandboxes.watch import watch

# A sandbox that is resumed within this time is spared the upload.
PUBLISH_AFTER_SECONDS = 1


class Index(Protocol):
    def note_move(self, sandbox: "Sandbox", before: State) -> None: ...

    def report(self, sandbox: "Sandbox") -> None:
        """The scheduler should hear of the sandbox's status."""


class Sandbox:
    def __init__(self, deps: SandboxDeps, index: Index, record: SandboxRecord) -> None:
        self._deps = deps
        self._index = index
        self.record = record
        self.state = state_of(record)
        self.id = record.sandbox.id
        self.owner = Owner(self.id, deps.operations)
        self.journal = Journal(StrainLog(self.notify, self.status.notices), deps.deadline_scale)
        self.guest: Guest | None = None
        self.visitors = 0
        self.tunnels: set[Tunnel] = set()
        self.requests = OpenRequests(self.notify, deps.request_marks, self.id)
        # On the captured state.
        self._lease: Lease | None = None
        # The background work that belongs to the present state.
        self._watchers: list[asyncio.Task[None]] = []
        # For its deadline, and for another try at its capture.
        self._expiry, self._alarm = Timer(self.owner), Timer(self.owner)
        self.sleep = Sleep(self, deps)
        self.delays = DelayAccount(self.notify, deps.deadline_scale)
        self.delay = self.delays.delay

    @property
    def status(self) -> pb.SandboxStatus:
        return self.record.sandbox.status

    @contextlib.asynccontextmanager
    async def visit(self) -> AsyncIterator[Guest]:
        """Its guest, woken if need be, and kept from hibernating meanwhile."""

        async def connect() -> Guest:
            self.check(Verb.CONNECT)
            return await self.sleep.awake()

        self.visitors += 1
        try:
            await self.sleep.await_turn()
            yield await self.owner.run(connect)
        finally:
            self.visitors -= 1
            if self.guest:
                self.guest.note_traffic()

    def check(self, verb: Verb, epoch: int | None = None) -> None:
        after(self.state, verb, self.id)
        if epoch is not None and epoch != self.status.epoch:
            raise StaleEpoch(
                f"cannot {verb.value} sandbox {self.id} in epoch {epoch}: it is in epoch {self.status.epoch}"
            )

    def carry_on(self, guest: Guest | None) -> None:
        """Sets up the timers, watchers and lease that the present state needs."""
        self.detach()
        self.guest = guest
        if self.state in (RUNNING, HIBERNATING):
            self._expiry.set(self._seconds_left(), self.expire)
        else:
            for tunnel in list(self.tunnels):
                tunnel.close_if_parked()
        if guest:
            guest.delay = self.delay
            self._watch(self._await_ending(guest))
        elif self.record.HasField("paused"):
            self._lease = self._deps.cache.lease(self.record.paused)

        if self.state is RUNNING and guest:
            self._watch(self._await_fault(guest))
        elif self.state is FROZEN and self.record.retry_capture:
            self._alarm.set(1, self._retry_capture)
        elif self.state is CAPTURED:
            self._watch(self._publish(self.record))
        elif self._lease and (self.state is STORED or self.record.paused.machine.state.digest):
            self._lease.spare()
        self.sleep.carry_on()

    def detach(self) -> None:
        """Undoes `carry_on`."""
        self._expiry.cancel()
        self._alarm.cancel()
        self.sleep.detach()
        for watcher in self._watchers:
            watcher.cancel()
        if self._lease:
            self._lease.release()
        self._watchers, self._lease = [], None

    def enter_epoch(self, sandbox: pb.Sandbox) -> None:
        """Takes the scheduler's newer description."""
        with self.moving(Verb.ENTER_EPOCH, report=False) as record:
            records.mark_epoch(record, sandbox)
        self.carry_on(self.guest)

    async def start(
        self, source: Manifest, timeout_seconds: int, *, reusable: bool, owes_command: bool
    ) -> None:
        identity, guests = self._identity(), self._deps.guests
        resumed = self.state is not STARTING
        for watcher in self._watchers:
            watcher.cancel()
        frozen, guest = self.guest, None
        try:
            if not frozen:
                guest = await self.start_guest(source, reusable=reusable, owes_command=owes_command)
                if not source.HasField("machine"):
                    await self._start_up(guest, identity.access_token)
            running = frozen or guest
            assert running
            with self.moving(Verb.START) as record:
                runtime = running.record.below.machine.runtime
                records.mark_started(record, running.cell.id, timeout_seconds, runtime)
        except BaseException as error:
            if guest:
                await guests.stop(guest)
            if resumed:
                self.carry_on(frozen)
                self._index.report(self)
            if self.state is CAPTURED and isinstance(error, AenvError) and not isinstance(error, NoCapacity):
                await self.end_if_damaged(await self._deps.repository.find_damage(source))
            raise
        self.delays.settle()
        self.journal.strain.restart()
        self.carry_on(running)
        if frozen:
            await frozen.run_on(identity)
        self.journal.note("resumed" if resumed else "started")

    async def pause(self, *, disk_only: bool, cause: str = "") -> None:
        """A `cause` says why the platform pauses it, when its user has not asked."""
        try:
            async with self._deps.repository.backlog.room(f"pause sandbox {self.id}"):
                await self._pause(disk_only=disk_only, cause=cause)
        except Uncapturable as error:
            self._own_up(cause)
            await self._freeze(error)

    async def vacate(self) -> None:
        """Pauses it for a node that is about to stop, where nothing can stay frozen."""
        pause = functools.partial(self._pause, cause="its node was stopped")
        save = self.capture_frozen if self.state is FROZEN else pause
        try:
            await save(disk_only=self.state is FROZEN and self.status.disk_only)
        except Uncapturable as error:
            await save(disk_only=True, loss=f"its node was stopped, and only its disk was kept: {error}")

    async def capture_frozen(self, *, disk_only: bool, loss: str = "") -> None:
        """The guest runs for a moment, as a capture needs. After a failure it is frozen again."""
        guest = self.guest
        assert guest
        await guest.run_on(self._identity())
        try:
            await self._pause(disk_only=disk_only, loss=loss, patience=0)
        except AenvError:
            await guest.freeze_in_place(lambda: None)
            raise

    async def capture(self, *, disk_only: bool) -> tuple[Manifest, Lease]:
        guest = await self.sleep.awake()
        with self._naming_failure(Verb.CAPTURE):
            return await guest.capture(disk_only=disk_only)

    async def roll_back(self, source: Manifest, *, owes_command: bool) -> None:
        """The record names one guest or the other, and a crash clears the guest that it does not name."""
        old = self.guest
        with self._naming_failure(Verb.ROLL_BACK):
            guest = await self.start_guest(source, reusable=True, owes_command=owes_command)
            await self.move_into(guest, Verb.ROLL_BACK)
        if old:
            await self._deps.guests.stop(old)
        self.journal.note("rolled back")

    async def end(self, reason: pb.EndReason.ValueType, detail: str) -> None:
        if self.guest and not self.guest.fault():
            await self.journal.catch_up(self.guest)
        if self.guest and (fault := self.guest.fault()):
            reason, detail = fault.reason, fault.detail
        try:
            with self.moving(Verb.END, report=False) as record:
                records.mark_ended(record, reason, detail)
        except OSError:
            # Ending sandboxes is how a full disk gets emptied.
            self._deps.records.delete(self.id)
            self._adopt(record)
        guest = self.guest
        self.carry_on(None)
        try:
            if guest:
                await self._deps.guests.stop(guest)
        finally:
            self._index.report(self)
        self.journal.note(f"ended: {detail}")

    async def end_if_damaged(self, damage: Damaged | None) -> None:
        """With the only copy of a part damaged, it can never be stored, and is not safe to run."""
        if damage and self.state is not ENDED:
            await self.end(pb.END_REASON_NODE_FAULT, str(damage))

    def discard(self) -> None:
        """Lets go of a copy that has no guest, telling nobody. Operations still in line find it ended."""
        self.record.ClearField("paused")
        self.status.state = ENDED.public
        self._adopt(self.record)
        self.carry_on(None)

    def lose(self, guest: Guest, reason: pb.EndReason.ValueType, detail: str) -> None:
        """Ends the sandbox, if it still has that guest when the owner gets to it."""

        async def end() -> None:
            if self.guest is guest:
                await self.end(reason, detail)

        self.owner.later(end)

    async def settle(self) -> None:
        """Returns once the status has every fault that the node knows of. It takes a turn only for one."""
        if (guest := self.guest) and not guest.fault():
            await self.journal.catch_up(guest)
        if (guest := self.guest) and (ending := guest.fault()):
            self.lose(guest, ending.reason, ending.detail)
            await self.owner.run(lambda: asyncio.sleep(0))

    def notify(self, kind: pb.Notice.Kind.ValueType, detail: str) -> None:
        """Adds to its events. This takes no turn, so the status has the notice when the call returns."""
        if self.state in (RUNNING, HIBERNATING):
            self.journal.note(detail, "warn")
            records.mark_notice(self.record, kind, detail)
            self.status.revision += 1
            with contextlib.suppress(OSError):  # the scheduler hears of it all the same
                self._deps.records.save(self.record)
            self._index.report(self)

    async def set_deadline(self, timeout_seconds: int, extend_only: bool) -> None:
        deadline = time.time_ns() + timeout_seconds * 10**9
        if not extend_only or deadline > self.status.deadline.ToNanoseconds():
            with self.moving(Verb.ADJUST) as record:
                record.sandbox.status.deadline.FromNanoseconds(deadline)
            self.delays.settle()
            self._expiry.set(timeout_seconds, self.expire)

    async def set_egress(self, egress: pb.EgressPolicy) -> None:
        if self.guest:
            await self.guest.cell.network.set_policy(egress)
        try:
            with self.moving(Verb.ADJUST) as record:
                record.sandbox.spec.egress.CopyFrom(egress)
        except OSError:
            if self.guest:
                await self.guest.cell.network.set_policy(self.record.sandbox.spec.egress)
            raise

    async def expire(self) -> None:
        if self.state not in (RUNNING, HIBERNATING):
            return
        # An extension may have come after the timer fired.
        if (left := self._seconds_left()) > 0:
            self._expiry.set(left, self.expire)
        elif owed := self.delays.owed():
            with self._naming_failure(Verb.ADJUST):
                await self.set_deadline(math.ceil(owed), extend_only=True)
        elif (expiry := self.record.sandbox.spec.on_expiry) == pb.EXPIRY_KILL:
            await self.end(pb.END_REASON_EXPIRED, "its timeout passed")
        else:
            disk_only = expiry == pb.EXPIRY_PAUSE_DISK_ONLY
            try:
                await self.pause(disk_only=disk_only)
            except AenvError as error:
                # Ending it, or dropping its memory, would lose what its user asked to keep.
                if not self.guest:
                    raise
                await self._freeze(error, disk_only=disk_only)

    def _own_up(self, cause: str) -> None:
        if cause and self.requests.count:
            self.requests.note_cut(cause)

    async def _pause(
        self, *, disk_only: bool, cause: str = "", loss: str = "", patience: float = CLAIM_SECONDS
    ) -> None:
        def commit(manifest: Manifest) -> None:
            self._own_up(cause)
            with self.moving(Verb.SAVE if self.state is FROZEN else Verb.PAUSE, report=False) as record:
                records.mark_captured(record, manifest, disk_only, loss)

        if self.state is HIBERNATING and not disk_only:
            with self._naming_failure(Verb.PAUSE):
                commit(self.sleep.capture)
            self.carry_on(None)
        else:
            guest = await self.sleep.awake()
            await self.journal.catch_up(guest)
            with self._naming_failure(Verb.PAUSE):
                await self.capture_and_stop(guest, commit, disk_only=disk_only, patience=patience)
        self._index.report(self)
        self.journal.note("paused")

    async def _freeze(self, cause: AenvError, *, disk_only: bool = False) -> None:
        def commit() -> None:
            with self.moving(Verb.FREEZE) as record:
                records.mark_frozen(record, cause, disk_only)

        assert self.guest
        with self._naming_failure(Verb.PAUSE):
            await self.guest.freeze_in_place(commit)
        self.carry_on(self.guest)
        self.journal.note(f"frozen in place: {cause}", "warn")

    async def _retry_capture(self) -> None:
        if self.state is FROZEN:
            with contextlib.suppress(Uncapturable):
                async with self._deps.repository.backlog.room(f"pause sandbox {self.id}"):
                    await self.capture_frozen(disk_only=self.status.disk_only)

    async def capture_and_stop(
        self,
        guest: Guest,
        commit: Callable[[Manifest], None],
        *,
        disk_only: bool,
        patience: float,
        trim: bool = True,
    ) -> None:
        _, lease = await guest.capture(disk_only=disk_only, commit=commit, patience=patience, trim=trim)
        with lease:
            self.carry_on(None)
        await self._deps.guests.stop(guest)

    async def start_guest(
        self, source: Manifest, *, reusable: bool = False, claimed: bool = False, owes_command: bool = False
    ) -> Guest:
        """`owes_command`: the source is a warm snapshot, in which a Dockerfile's command has yet to start."""
        spec, pool, identity = self.record.sandbox.spec, self._deps.warm_pool, self._identity()
        guest = await pool.start(
            source, spec.resources, identity, spec.egress, reusable=reusable, claimed=claimed
        )
        if owes_command and source.HasField("machine"):
            try:
                await run_command(guest, identity.access_token)
            except BaseException:
                await self._deps.guests.stop(guest)
                raise
        return guest

    async def move_into(self, guest: Guest, verb: Verb) -> None:
        try:
            with self.moving(verb, report=verb is not Verb.WAKE) as record:
                record.cell_id = guest.cell.id
                record.sandbox.status.runtime.CopyFrom(guest.record.below.machine.runtime)
                record.ClearField("paused")
        except OSError:
            await self._deps.guests.stop(guest)
            raise
        self.carry_on(guest)

    async def _start_up(self, guest: Guest, token: str) -> None:
        """After a reboot. To refuse the resume would lock the user out of the disk for good."""
        try:
            await start_up(guest, token)
            await run_command(guest, token)
        except AenvError as error:
            self.journal.note(str(error), "error")

    async def _await_ending(self, guest: Guest) -> None:
        ending = await guest.machine.wait()
        ending = guest.fault() or ending
        self.lose(guest, ending.reason, ending.detail)

    async def _await_fault(self, guest: Guest) -> None:
        ending = await watch(guest, self.journal, self._deps.deadline_scale)
        self.lose(guest, ending.reason, ending.detail)

    async def _publish(self, captured: SandboxRecord) -> None:
        repository, manifest = self._deps.repository, Manifest()
        manifest.CopyFrom(captured.paused)

        async def note(digest: str) -> None:
            if self.record is captured and self.state is CAPTURED:
                with self.moving(Verb.PUBLISH) as record:
                    record.paused.CopyFrom(manifest)
                    record.sandbox.status.durable_manifest = digest
                self.carry_on(None)

        async def give_up(damage: Damaged) -> None:
            if self.record is captured and self.state is CAPTURED:
                await self.end_if_damaged(damage)

        async with repository.backlog.counting(repository.unpublished(manifest)):
            await asyncio.sleep(PUBLISH_AFTER_SECONDS)
            ref = records.paused_ref(self.id, captured.sandbox.status.epoch)
            try:
                await repository.publish_as(
                    ref,
                    manifest,
                    lambda digest: self.owner.run(lambda: note(digest)),
                    sandbox=captured.sandbox,
                )
            except Damaged as damage:
                self.owner.later(functools.partial(give_up, damage))

    def _identity(self) -> Identity:
        sandbox = self.record.sandbox
        token = "" if sandbox.spec.open_envd else sandbox.access_token
        return Identity(self.id, sandbox.template_id, token, dict(sandbox.spec.env))

    def _seconds_left(self) -> float:
        return self.status.deadline.ToNanoseconds() / 1e9 - time.time()

    @contextlib.contextmanager
    def moving(self, verb: Verb, *, report: bool = True) -> Iterator[SandboxRecord]:
        """Saves the next record, which the block fills in. It is a copy, so a failed save changes nothing."""
        state, record = after(self.state, verb, self.id), SandboxRecord()
        record.CopyFrom(self.record)
        record.sandbox.status.state = state.public
        yield record
        assert state_of(record) is state
        if verb not in (Verb.HIBERNATE, Verb.WAKE):  # nobody outside the node learns of these
            record.sandbox.status.revision += 1
        self._deps.records.save(record)
        self._adopt(record)
        if report:
            self._index.report(self)

    def _adopt(self, record: SandboxRecord) -> None:
        before, self.record, self.state = self.state, record, state_of(record)
        self._index.note_move(self, before)

    def _watch(self, work: Coroutine[Any, Any, None]) -> None:
        # With no request's id: the request that began it is long over when it logs.
        self._watchers.append(contextvars.Context().run(self._deps.watchers.spawn, work))

    @contextlib.contextmanager
    def _naming_failure(self, verb: Verb) -> Iterator[None]:
        try:
            yield
        except (AenvError, OSError) as error:
            message = f"cannot {verb.value} sandbox {self.id}: {getattr(error, 'strerror', None) or error}"
            self.journal.note(message, "error")
            raise (type(error) if isinstance(error, Uncapturable | NoCapacity) else AenvError)(
                message
            ) from None
