"""A paused sandbox's way down: frozen in place, then captured on the node, then in the store.

A pause only freezes the guest. The capture and the upload follow by themselves, and the frozen guest is kept
beyond them for a resume to thaw. The record of a captured sandbox names no guest, so the next nodelet clears
one that was kept.

The waits for memory and for the store happen outside the sandbox's owner, so they hold no resume up.
"""

import asyncio
import contextlib
import functools
import itertools
import time
from typing import TYPE_CHECKING

from aenv_core.errors import AenvError, NoCapacity, Uncapturable
from aenv_core.tasks import set_or_timeout
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.guests import capturing
from aenv_nodelet.guests.guest import Guest, now_ms
from aenv_nodelet.guests.room import CLAIM_SECONDS
from aenv_nodelet.layers.cache import Damaged
from aenv_nodelet.sandboxes import records
from aenv_nodelet.sandboxes.deps import SandboxDeps
from aenv_nodelet.sandboxes.owner import MAX_RETRY_SECONDS, Timer
from aenv_nodelet.sandboxes.states import CAPTURED, FROZEN, HIBERNATING, RUNNING, STORED, Verb

if TYPE_CHECKING:
    from aenv_nodelet.sandboxes.sandbox import Sandbox

# A sandbox that is resumed within these times is spared the capture, and then the upload.
CAPTURE_AFTER_SECONDS = 8
PUBLISH_AFTER_SECONDS = 1


class Pausing:
    def __init__(self, sandbox: "Sandbox", deps: SandboxDeps) -> None:
        self._sandbox = sandbox
        self._deps = deps
        self._keeping = Timer(sandbox.owner)
        # Set, until the next resume, once its frozen guest is to go as soon as it can.
        self._unwanted = asyncio.Event()
        # When that was, by `time.monotonic`.
        self.unwanted_at = 0.0
        # Set, likewise, once somebody waits for the store to have it.
        self._awaited = asyncio.Event()

    @property
    def _seconds(self) -> float:
        """Since the pause."""
        return time.time() - self._sandbox.status.stopped_at.ToNanoseconds() / 1e9

    def carry_on(self) -> None:
        """Sets up what the sandbox's present state needs."""
        sandbox, record = self._sandbox, self._sandbox.record
        if sandbox.state in (RUNNING, HIBERNATING):
            self._unwanted.clear()
            self._awaited.clear()
        elif sandbox.state is FROZEN and sandbox.guest:
            if record.retry_capture or not sandbox.status.frozen_because:
                sandbox.watch(self._capture_in_time(sandbox.guest))
        elif sandbox.guest:
            # The host's kernel would go on probing a frozen container's peers, and give their connections up.
            decays = sandbox.membership.interfaces and not sandbox.guest.machine.memory_diff
            left = self._deps.keep_frozen_seconds - self._seconds
            self._keeping.set(0 if decays or self._unwanted.is_set() else left, self.drop_guest)
        if sandbox.state is CAPTURED:
            sandbox.watch(self._publish(record))

    def detach(self) -> None:
        self._keeping.cancel()

    def give_up_guest(self) -> None:
        """The node needs what its frozen guest holds."""
        if not self._unwanted.is_set():
            self._unwanted.set()
            self.unwanted_at = time.monotonic()
            self._sandbox.owner.later(self.drop_guest)

    # The rest is for the sandbox's owner to run.

    async def pause(self, *, disk_only: bool = False, cause: str = "", expired: bool = False) -> None:
        """A `cause` says why the platform pauses it, when its user has not asked."""
        if self._sandbox.guest and self._deps.keep_frozen_seconds and not (disk_only or cause):
            await self._freeze()
            return
        try:
            await self._capture_in_turn(disk_only=disk_only, cause=cause)
        except AenvError as error:
            # At a deadline, to end it or to drop its memory would lose what its user asked to keep.
            if not self._sandbox.guest or not (expired or isinstance(error, Uncapturable)):
                raise
            self._own_up(cause)
            await self._freeze(error, disk_only=disk_only)

    async def store(self, *, disk_only: bool) -> None:
        """Pauses it if need be, and takes it all the way down with no delay. An error changes nothing."""
        sandbox = self._sandbox
        self._awaited.set()
        if sandbox.state not in (CAPTURED, STORED):
            frozen = sandbox.state is FROZEN
            await self._capture_in_turn(disk_only=sandbox.status.disk_only if frozen else disk_only)
        await self.drop_guest()

    async def capture_now(self) -> None:
        """Of a frozen sandbox, which keeps its guest."""
        await self._capture_in_turn(disk_only=self._sandbox.status.disk_only)

    async def vacate(self) -> None:
        """For a node that is about to stop, where nothing can stay frozen."""
        sandbox, cause = self._sandbox, "its node was stopped"
        self._awaited.set()
        if sandbox.state in (RUNNING, HIBERNATING, FROZEN):
            try:
                await self._capture(disk_only=sandbox.status.disk_only, cause=cause)
            except Uncapturable as error:
                loss = f"{cause}, and only its disk was kept: {error}"
                await self._capture(disk_only=True, cause=cause, loss=loss)
        await self.drop_guest()

    async def prepare_resume(self, *, reboot: bool) -> None:
        """Leaves it with a guest only if that is the one to thaw."""
        sandbox = self._sandbox
        if reboot and sandbox.state is FROZEN:
            await self._capture(disk_only=True, patience=0)
        if sandbox.guest and (reboot or sandbox.guest.fault()):
            await self.drop_guest()
        if sandbox.guest:
            await sandbox.guest.cut_off()

    async def drop_guest(self) -> None:
        """Stops a frozen guest that has been captured."""
        sandbox = self._sandbox
        if (guest := sandbox.guest) and sandbox.state in (CAPTURED, STORED):
            sandbox.carry_on(None)
            await self._deps.guests.stop(guest)

    def _own_up(self, cause: str) -> None:
        if cause and self._sandbox.requests.count:
            self._sandbox.requests.note_cut(cause)

    async def _freeze(self, problem: AenvError | None = None, *, disk_only: bool = False) -> None:
        """`problem` has kept it from being captured."""
        sandbox, guest = self._sandbox, self._sandbox.guest

        def commit() -> None:
            with sandbox.moving(Verb.FREEZE) as record:
                records.mark_paused(record, disk_only)
                if problem:
                    records.mark_uncaptured(record, problem)

        assert guest
        await sandbox.journal.catch_up(guest)
        with sandbox.naming_failure(Verb.PAUSE):
            guest.check()
            await guest.freeze(commit)
        sandbox.carry_on(guest)
        sandbox.journal.note(*(f"frozen in place: {problem}", "warn") if problem else ("paused",))

    async def _capture_in_turn(self, *, disk_only: bool, cause: str = "") -> None:
        sandbox, backlog = self._sandbox, self._deps.repository.backlog
        is_captured = sandbox.state is HIBERNATING and not disk_only
        async with contextlib.nullcontext() if is_captured else backlog.room(f"pause sandbox {sandbox.id}"):
            await self._capture(disk_only=disk_only, cause=cause)

    async def _capture(
        self, *, disk_only: bool, cause: str = "", loss: str = "", patience: float | None = CLAIM_SECONDS
    ) -> None:
        """Leaves it captured, and with no guest unless that was frozen and its memory is kept."""
        sandbox, frozen = self._sandbox, self._sandbox.state is FROZEN

        def commit(manifest: Manifest) -> None:
            self._own_up(cause)
            with sandbox.moving(Verb.SAVE, report=False) as record:
                if not frozen:
                    records.mark_paused(record, disk_only)
                records.mark_captured(record, manifest, disk_only, loss)
                # They have run while it was frozen. A sandbox that the platform moves is spared the gap.
                if not disk_only and (frozen or not cause):
                    record.paused.machine.clocks_run_from_ms = now_ms()

        if sandbox.state is HIBERNATING and not disk_only:
            with sandbox.naming_failure(Verb.PAUSE):
                commit(sandbox.sleep.capture)
            sandbox.carry_on(None)
        elif frozen and not disk_only:
            assert sandbox.guest
            with sandbox.naming_failure(Verb.PAUSE):
                _, lease = await capturing.capture(
                    sandbox.guest, disk_only=False, commit=commit, patience=patience
                )
            with lease:
                sandbox.carry_on(sandbox.guest)
        else:
            guest = await sandbox.sleep.awake()
            async with contextlib.AsyncExitStack() as undo:
                if frozen:  # it has to run for a moment, to flush its disk
                    await guest.cut_off()
                    await guest.run_on()
                    await guest.greet_again(sandbox.identity())
                    undo.push_async_callback(guest.freeze, lambda: None)
                await sandbox.journal.catch_up(guest)
                with sandbox.naming_failure(Verb.PAUSE):
                    await sandbox.capture_and_stop(guest, commit, disk_only=disk_only, patience=patience)
                undo.pop_all()
        sandbox.report()
        if disk_only:
            sandbox.trajectory.close("its sandbox was paused without its memory")
        sandbox.journal.note("captured" if frozen else "paused")
        self._deps.outbox.hurry()  # it may soon run on another node

    async def _capture_in_time(self, guest: Guest) -> None:
        """Is cancelled once the sandbox is no longer frozen."""
        sandbox, deps = self._sandbox, self._deps
        paused_at = sandbox.status.stopped_at

        async def capture() -> None:
            if sandbox.state is FROZEN and sandbox.status.stopped_at == paused_at:
                try:
                    await self._capture(disk_only=sandbox.status.disk_only, patience=None)
                except AenvError as error:
                    self._note_failure(error)
                    raise

        first = 1 if sandbox.status.frozen_because else min(CAPTURE_AFTER_SECONDS, deps.keep_frozen_seconds)
        await set_or_timeout(self._unwanted, first - self._seconds)
        for attempt in itertools.count():
            try:
                async with (
                    deps.repository.backlog.room(f"capture sandbox {sandbox.id}"),
                    deps.room.claim(capturing.claim_of(guest)),
                ):
                    await sandbox.owner.run(capture)
                return
            except Uncapturable:
                return
            except AenvError as error:
                waited = isinstance(error, NoCapacity)
                await asyncio.sleep(1 if waited else min(2**attempt, MAX_RETRY_SECONDS))

    def _note_failure(self, error: AenvError) -> None:
        sandbox = self._sandbox
        if sandbox.state is FROZEN and sandbox.status.frozen_because != str(error):
            with contextlib.suppress(OSError), sandbox.moving(Verb.FREEZE) as record:
                records.mark_uncaptured(record, error)

    async def _publish(self, captured: SandboxRecord) -> None:
        sandbox, repository, manifest = self._sandbox, self._deps.repository, Manifest()
        manifest.CopyFrom(captured.paused)

        async def note(digest: str) -> None:
            if sandbox.record is captured and sandbox.state is CAPTURED:
                with sandbox.moving(Verb.PUBLISH) as record:
                    record.paused.CopyFrom(manifest)
                    record.sandbox.status.durable_manifest = digest
                sandbox.carry_on(sandbox.guest)

        async def give_up(damage: Damaged) -> None:
            if sandbox.record is captured and sandbox.state is CAPTURED:
                await sandbox.end_if_damaged(damage)

        async with repository.backlog.counting(repository.unpublished(manifest)):
            await set_or_timeout(self._awaited, PUBLISH_AFTER_SECONDS)
            try:
                await repository.publish_as(
                    records.paused_ref(sandbox.id, captured.sandbox.status.epoch),
                    manifest,
                    lambda digest: sandbox.owner.run(lambda: note(digest)),
                    sandbox=captured.sandbox,
                )
            except Damaged as damage:
                sandbox.owner.later(functools.partial(give_up, damage))
