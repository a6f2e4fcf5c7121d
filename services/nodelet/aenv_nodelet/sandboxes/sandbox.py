"""One sandbox on this node: its operations, its expiry and its ending.

Each public coroutine here must be run by the sandbox's owner. `visit` and `settle` see to that themselves.
"""

import asyncio
import contextlib
import contextvars
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Protocol

from aenv_core import metrics
from aenv_core.errors import AenvError, NoCapacity, StaleEpoch, Uncapturable
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.envd.control import Identity
from aenv_nodelet.guests import capturing
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.guests.startup import run_command, start_up
from aenv_nodelet.layers.cache import Damaged, Lease
from aenv_nodelet.sandboxes import ahead, changes, records
from aenv_nodelet.sandboxes.delays import DelayAccount
from aenv_nodelet.sandboxes.deps import SandboxDeps, Tunnel
from aenv_nodelet.sandboxes.journal import Journal
from aenv_nodelet.sandboxes.owner import Owner, Timer
from aenv_nodelet.sandboxes.pausing import Pausing
from aenv_nodelet.sandboxes.requests import OpenRequests
from aenv_nodelet.sandboxes.sleep import Sleep
from aenv_nodelet.sandboxes.states import (
    CAPTURED,
    ENDED,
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
from aenv_nodelet.sandboxes.trajectory import Trajectory
from aenv_nodelet.sandboxes.watch import report_exits, watch

# A snapshot waits this long for envd to say whether anything in the guest waits for a time.
TIMELESS_SECONDS = 0.1


class Index(Protocol):
    def note_move(self, sandbox: "Sandbox", before: State) -> None: ...

    def note_guest(self, sandbox: "Sandbox") -> None:
        """The sandbox has, or no longer has, a guest that suits its state."""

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
        self.trajectory = Trajectory(deps.outbox, self.id, record.sandbox.spec.env)
        self.journal = Journal(
            StrainLog(self.notify, self.status.notices), self.trajectory, deps.deadline_scale
        )
        self.guest: Guest | None = None
        self.visitors = 0
        self.tunnels: set[Tunnel] = set()
        self.requests = OpenRequests(self.notify, deps.request_marks, self.id)
        # On the captured state, and on the origin.
        self._lease: Lease | None = None
        self._origin_lease = deps.cache.lease()
        # The background work that belongs to the present state.
        self._watchers: list[asyncio.Task[None]] = []
        # When it was last forked or snapshotted, by `time.monotonic`.
        self.copied_at = -math.inf
        self._ahead: asyncio.Task[None] | None = None
        self._expiry = Timer(self.owner)
        self.pausing = Pausing(self, deps)
        self.sleep = Sleep(self, deps)
        self.delays = DelayAccount(
            self.notify, deps.deadline_scale, lambda: [peer.delays for peer in deps.networks.peers(self)]
        )
        self.delay = self.delays.delay

    @property
    def status(self) -> pb.SandboxStatus:
        return self.record.sandbox.status

    @property
    def membership(self) -> pb.Membership:
        return self.record.sandbox.spec.private_network

    @property
    def running_guest(self) -> Guest | None:
        return self.guest if self.state is RUNNING else None

    @property
    def holds_room(self) -> bool:
        """Whether it counts against the node's capacity. A frozen guest that can be captured gives way."""
        return self.state in (RUNNING, HIBERNATING) or bool(self.status.frozen_because)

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
        self._origin_lease.replace(changes.unpublished(self.record.origin, self._deps.cache))
        if self.state in (RUNNING, HIBERNATING):
            self._expiry.set(self._seconds_left(), self.expire)
        else:
            for tunnel in list(self.tunnels):
                tunnel.close_if_parked()
        if guest:
            guest.delay = self.delay
            self.watch(self._await_ending(guest))
            if self.state is RUNNING:
                self.watch(self._await_fault(guest))
                self._keep_ahead(guest)
                if self.record.sandbox.spec.report_exit:
                    self.watch(report_exits(guest, self.status.notices, self.notify))
        if self.record.HasField("paused"):
            self._lease = self._deps.cache.lease(self.record.paused)
            if self.state is STORED or (
                self.state is HIBERNATING and self.record.paused.machine.state.digest
            ):
                self._lease.spare()
        self.sleep.carry_on()
        self.pausing.carry_on()
        self._index.note_guest(self)

    def detach(self) -> None:
        """Undoes `carry_on`."""
        self._expiry.cancel()
        self.pausing.detach()
        self.sleep.detach()
        for watcher in self._watchers:
            watcher.cancel()
        if self._lease:
            self._lease.release()
        self._watchers, self._lease, self._ahead = [], None, None

    def enter_epoch(self, sandbox: pb.Sandbox) -> None:
        """Takes the scheduler's newer description."""
        with self.moving(Verb.ENTER_EPOCH, report=False) as record:
            records.mark_epoch(record, sandbox)
        self.carry_on(self.guest)

    async def start(
        self, source: Manifest, origin: Manifest, timeout_seconds: int, *, reusable: bool, owes_command: bool
    ) -> None:
        """Thaws its guest if it has one, and otherwise starts one from `source`."""
        identity, guests = self.identity(), self._deps.guests
        resumed = self.state is not STARTING
        for watcher in self._watchers:
            watcher.cancel()
        frozen, guest = self.guest, None
        try:
            if not frozen:
                guest = await self.start_guest(source, reusable=reusable, owes_command=owes_command)
                if not source.HasField("machine"):
                    self.trajectory.close("its sandbox was rebooted")
                    await self._start_up(guest, identity.access_token)
            running = frozen or guest
            assert running
            with self.moving(Verb.START) as record:
                runtime = running.record.below.machine.runtime
                records.mark_started(record, running.cell.id, timeout_seconds, runtime)
                record.origin.CopyFrom(origin)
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
            await frozen.run_on()
            self.owner.go_on_with(frozen.greet_again(identity))
        self.journal.note("thawed" if frozen else "resumed" if resumed else "started")

    async def capture(self, *, disk_only: bool) -> tuple[Manifest, Lease]:
        guest = await self.sleep.awake()
        with self.naming_failure(Verb.CAPTURE):
            captured = await capturing.capture(guest, disk_only=disk_only)
        if not disk_only:
            self.copied_at = time.monotonic()
            self._keep_ahead(guest)
        return captured

    async def snapshot(self, *, disk_only: bool) -> tuple[Manifest, Lease]:
        """A capture that tells whether it may be restored ahead."""
        guest = await self.sleep.awake()
        last_traffic, timeless = guest.last_traffic, False
        if not disk_only and not self.requests.count:
            with metrics.stage("look"), contextlib.suppress(AenvError, TimeoutError):
                async with (
                    asyncio.timeout(TIMELESS_SECONDS * self._deps.deadline_scale),
                    guest.asking() as envd,
                ):
                    timeless = await envd.is_timeless()
        manifest, lease = await self.capture(disk_only=disk_only)
        if timeless and guest.last_traffic == last_traffic and guest.machine.signal_timer == math.inf:
            manifest.machine.timeless = True
        return manifest, lease

    async def roll_back(self, source: Manifest, *, owes_command: bool) -> None:
        """The record names one guest or the other, and a crash clears the guest that it does not name."""
        if old := self.guest:
            await self.trajectory.catch_up(old)
        with self.naming_failure(Verb.ROLL_BACK):
            guest = await self.start_guest(source, reusable=True, owes_command=owes_command)
            await self.move_into(guest, Verb.ROLL_BACK)
        self.trajectory.close("its sandbox was rolled back")
        if old:
            await old.disconnect()
            # The kernel takes long to free a large guest's memory.
            self._deps.operations.spawn(self._deps.guests.stop(old))
        self.journal.note("rolled back")

    async def end(self, reason: pb.EndReason.ValueType, detail: str) -> None:
        await self.pausing.drop_guest()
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
        self.trajectory.close(f"its sandbox ended: {detail}")
        self.journal.note(f"ended: {detail}")
        self.carry_on(None)
        try:
            if guest:
                await self._deps.guests.stop(guest)
        finally:
            self._index.report(self)

    async def end_if_damaged(self, damage: Damaged | None) -> None:
        """With the only copy of a part damaged, it can never be stored, and is not safe to run."""
        if damage and self.state is not ENDED:
            await self.end(pb.END_REASON_NODE_FAULT, str(damage))

    def discard(self) -> None:
        """Lets go of a copy that has no guest, telling nobody. Operations still in line find it ended."""
        self.record.ClearField("paused")
        self.record.ClearField("origin")
        self.status.state = ENDED.public
        self._adopt(self.record)
        self.carry_on(None)

    def lose(self, guest: Guest, reason: pb.EndReason.ValueType, detail: str) -> None:
        """Ends the sandbox, if it still has that guest when the owner gets to it, and has no capture."""

        async def end() -> None:
            if self.guest is guest:
                await (
                    self.pausing.drop_guest() if self.record.HasField("paused") else self.end(reason, detail)
                )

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
            self.journal.note(detail, "info" if kind == pb.Notice.KIND_EXITED else "warn")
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

    async def expire(self) -> None:
        if self.state not in (RUNNING, HIBERNATING):
            return
        # An extension may have come after the timer fired.
        if (left := self._seconds_left()) > 0:
            self._expiry.set(left, self.expire)
        elif owed := self.delays.owed():
            with self.naming_failure(Verb.ADJUST):
                await self.set_deadline(math.ceil(owed), extend_only=True)
        elif (expiry := self.record.sandbox.spec.on_expiry) == pb.EXPIRY_KILL:
            await self.end(pb.END_REASON_EXPIRED, "its timeout passed")
        else:
            await self.pausing.pause(disk_only=expiry == pb.EXPIRY_PAUSE_DISK_ONLY, expired=True)

    async def capture_and_stop(
        self,
        guest: Guest,
        commit: Callable[[Manifest], None],
        *,
        disk_only: bool,
        patience: float | None,
        trim: bool = True,
    ) -> None:
        _, lease = await capturing.capture(
            guest, disk_only=disk_only, commit=commit, patience=patience, trim=trim
        )
        with lease:
            self.carry_on(None)
        await self._deps.guests.stop(guest)

    async def start_guest(
        self, source: Manifest, *, reusable: bool = False, claimed: bool = False, owes_command: bool = False
    ) -> Guest:
        """`owes_command`: the source is a warm snapshot, in which a Dockerfile's command has yet to start."""
        spec, pool, identity = self.record.sandbox.spec, self._deps.warm_pool, self.identity()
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

    def _keep_ahead(self, guest: Guest) -> None:
        deps, lately = self._deps, time.monotonic() < self.copied_at + ahead.LATELY_SECONDS
        if lately and (not self._ahead or self._ahead.done()):
            self.watch(ahead.keep_ahead(self, guest, lambda: deps.warm_pool.has_room, deps.deadline_scale))
            self._ahead = self._watchers[-1]

    async def _await_ending(self, guest: Guest) -> None:
        ending = await guest.machine.wait()
        ending = guest.fault() or ending
        self.lose(guest, ending.reason, ending.detail)

    async def _await_fault(self, guest: Guest) -> None:
        ending = await watch(guest, self.journal, self._deps.deadline_scale)
        self.lose(guest, ending.reason, ending.detail)

    def identity(self) -> Identity:
        sandbox = self.record.sandbox
        token = "" if sandbox.spec.open_envd else sandbox.access_token
        return Identity(
            self.id, sandbox.template_id, token, dict(sandbox.spec.env), membership=self.membership
        )

    def report(self) -> None:
        self._index.report(self)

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

    def watch(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs background work until the next `carry_on`."""
        # With no request's id: the request that began it is long over when it logs.
        self._watchers.append(contextvars.Context().run(self._deps.watchers.spawn, work))

    @contextlib.contextmanager
    def naming_failure(self, verb: Verb) -> Iterator[None]:
        try:
            yield
        except (AenvError, OSError) as error:
            message = f"cannot {verb.value} sandbox {self.id}: {getattr(error, 'strerror', None) or error}"
            self.journal.note(message, "error")
            raise (type(error) if isinstance(error, Uncapturable | NoCapacity) else AenvError)(
                message
            ) from None
