"""The node's sandboxes: admitting new ones, finding them, and letting them go."""

import asyncio
import functools
import itertools
import re
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aenv_core.errors import AenvError, InvalidArgument, NoCapacity, NotFound, StaleEpoch, Unsupported
from aenv_core.manifests import CHECKPOINT_PREFIX
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_core.v1.nodelet_pb2 import Capacity, StartRequest, Target
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.runtimes.interface import GuestFailed
from aenv_nodelet.sandboxes import changes, records, settings
from aenv_nodelet.sandboxes.deps import SandboxDeps
from aenv_nodelet.sandboxes.sandbox import Sandbox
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
)

T = TypeVar("T")
_ID = re.compile(r"[a-z0-9]{1,64}")


class Sandboxes:
    """It keeps count as sandboxes move, so that no loop has to visit them all."""

    def __init__(self, deps: SandboxDeps) -> None:
        self.deps = deps
        self.by_id: dict[str, Sandbox] = {}
        self.counts: Counter[State] = Counter()
        # Those that have moved since the control loop last emptied this set.
        self.moved: set[Sandbox] = set()
        # The ids of those whose status the scheduler has not acknowledged.
        self.unreported: set[str] = set()
        self.news = asyncio.Event()
        # Those that the scheduler knows to be stored, and so can resume without this node. Oldest first.
        self.evictable: dict[str, Sandbox] = {}
        # The paused ones whose frozen guest the node may take away, oldest first, and their sizes together.
        self.frozen: dict[str, Sandbox] = {}
        self.frozen_size = Capacity()
        self.stopping = False

    def find(self, sandbox_id: str) -> Sandbox:
        if sandbox_id not in self.by_id:
            raise NotFound(f"sandbox {sandbox_id[:64]} is not on this node")
        return self.by_id[sandbox_id]

    async def act(self, target: Target, verb: Verb, action: Callable[[Sandbox], Awaitable[T]]) -> T:
        """Has the sandbox's owner run the action, if the state and the epoch allow the verb by then."""
        sandbox = self.find(target.sandbox_id)

        async def checked() -> T:
            # A kill under a later epoch is for every copy.
            sandbox.check(verb, min(target.epoch, sandbox.status.epoch) if verb is Verb.END else target.epoch)
            return await action(sandbox)

        return await sandbox.owner.run(checked)

    async def start(self, request: StartRequest, source: Manifest | None = None) -> pb.SandboxStatus:
        """Creates or resumes a sandbox. A fork's child starts from `source`, which the caller has leased."""
        if not _ID.fullmatch(request.sandbox.id):
            raise InvalidArgument(f"{request.sandbox.id[:80]!r} is not a sandbox id")
        while True:
            sandbox = self.by_id.get(request.sandbox.id) or self._add(records.first(request.sandbox))
            if status := await sandbox.owner.run(functools.partial(self._start, sandbox, request, source)):
                return status

    async def startable(self, digest: str, size: pb.Resources) -> Manifest:
        """What to restore for a template, a snapshot or a checkpoint. The result is shared."""
        if digest.startswith(CHECKPOINT_PREFIX):
            return await self.manifest(digest)
        return await self.deps.warm_snapshots.startable(digest, size)

    async def manifest(self, digest: str) -> Manifest:
        """As `startable`, but a template is not warmed."""
        if digest.startswith(CHECKPOINT_PREFIX):
            return await self.deps.checkpoints.find(digest.removeprefix(CHECKPOINT_PREFIX))
        return await self.deps.repository.manifest(digest)

    async def owes_command(self, digest: str) -> bool:
        return not digest.startswith(CHECKPOINT_PREFIX) and await self.deps.warm_snapshots.owes_command(
            digest
        )

    def note_move(self, sandbox: Sandbox, before: State) -> None:
        self.counts[before] -= 1
        self.counts[sandbox.state] += 1
        self.evictable.pop(sandbox.id, None)
        self.moved.add(sandbox)
        self.deps.networks.note(sandbox)

    def note_guest(self, sandbox: Sandbox) -> None:
        self.deps.networks.note(sandbox)
        gives_way = sandbox.guest is not None and not sandbox.holds_room
        if change := gives_way - (self.frozen.get(sandbox.id) is sandbox):
            size = sandbox.record.sandbox.spec.resources
            self.frozen_size.sandboxes += change
            self.frozen_size.cpu_count += change * size.cpu_count
            self.frozen_size.memory_mib += change * size.memory_mib
            if gives_way:
                self.frozen[sandbox.id] = sandbox
            else:
                del self.frozen[sandbox.id]

    def report(self, sandbox: Sandbox) -> None:
        if not sandbox.holds_room:
            self.deps.room.release(sandbox.id)
        elif sandbox.state is FROZEN:
            self.deps.room.reserve(sandbox.id, sandbox.record.sandbox.spec.resources)
            self.note_guest(sandbox)
        self.unreported.add(sandbox.id)
        self.news.set()

    def acknowledge(self, status: pb.SandboxStatus) -> None:
        """The scheduler has taken this status."""
        if (sandbox := self.by_id.get(status.sandbox_id)) and sandbox.status == status:
            self.unreported.discard(sandbox.id)
            if sandbox.state is ENDED:
                self.drop(Target(sandbox_id=sandbox.id, epoch=status.epoch))
            elif sandbox.state is STORED:
                self.evictable[sandbox.id] = sandbox

    def drop(self, target: Target) -> None:
        """Gives up a copy that the scheduler has no use for, unless it has been resumed here since."""
        sandbox = self.by_id.get(target.sandbox_id)

        async def forget() -> None:
            if sandbox and sandbox.status.epoch == target.epoch:
                await self._forget(sandbox)

        if sandbox:
            sandbox.owner.later(forget)

    def evict(self, count: int) -> None:
        """Forgets the sandboxes that have been stored for longest. They stay paused, in the store alone."""
        unneeded = itertools.filterfalse(self.deps.networks.is_needed, self.evictable.values())
        for sandbox in list(itertools.islice(unneeded, count)):
            del self.evictable[sandbox.id]
            self.drop(Target(sandbox_id=sandbox.id, epoch=sandbox.status.epoch))

    async def recover(self, *, files_are_whole: bool) -> None:
        """Carries on from the records that an earlier nodelet left."""
        found = [self._add(record) for record in self.deps.records.load()]
        frozen = {sandbox.record.cell_id for sandbox in found if sandbox.state is FROZEN}
        guests = await self.deps.guests.recover({sandbox.record.cell_id for sandbox in found}, frozen)
        if not files_are_whole:
            await self.deps.cache.clear()
        for sandbox in found:
            spec, guest = sandbox.record.sandbox.spec, guests.get(sandbox.record.cell_id)
            if sandbox.state in (RUNNING, FROZEN) and not guest:
                await sandbox.end(pb.END_REASON_NODE_LOST, "its guest was gone when the nodelet came back")
            elif sandbox.state in (HIBERNATING, CAPTURED) and not files_are_whole:
                await sandbox.end(pb.END_REASON_NODE_LOST, "its host crashed before the store had its state")
            else:
                if sandbox.holds_room:
                    self.deps.room.reserve(sandbox.id, spec.resources)
                if guest:
                    await guest.cell.network.set_policy(spec.egress)
                sandbox.carry_on(guest)
                if guest and spec.private_network.interfaces:
                    await settings.rejoin(sandbox, guest, self.deps.networks)
        self.deps.networks.hubs.sweep()
        self.deps.request_marks.mkdir(exist_ok=True)
        for mark in self.deps.request_marks.iterdir():
            if mark.name in self.by_id:
                self.by_id[mark.name].requests.note_cut("its nodelet was restarted")
            mark.unlink()

    async def detach(self) -> None:
        """Finishes the operations under way, and leaves the guests to the next nodelet."""
        self.stopping = True
        await self.deps.networks.close()
        await self.deps.operations.drain()
        for sandbox in self.by_id.values():
            sandbox.detach()
        await self.deps.watchers.cancel()

    def _add(self, record: SandboxRecord) -> Sandbox:
        sandbox = self.by_id[record.sandbox.id] = Sandbox(self.deps, self, record)
        self.counts[sandbox.state] += 1
        self.moved.add(sandbox)
        self.deps.networks.note(sandbox)
        return sandbox

    async def _start(
        self, sandbox: Sandbox, request: StartRequest, source: Manifest | None
    ) -> pb.SandboxStatus | None:
        """None means that this copy is gone, and the start should be tried on a new one."""
        if self.by_id.get(sandbox.id) is not sandbox:
            return None
        epoch, held = request.sandbox.status.epoch, sandbox.status.epoch
        if epoch < held:
            raise StaleEpoch(f"cannot start sandbox {sandbox.id} in epoch {epoch}: it is in epoch {held}")
        if sandbox.state is not STARTING and held < request.paused_epoch:
            await self._forget(sandbox)  # it has run elsewhere since
            return None
        sandbox.check(Verb.START)
        if sandbox.state in (RUNNING, HIBERNATING) and epoch > held:
            # The scheduler gave up on a resume that went on to succeed.
            sandbox.enter_epoch(request.sandbox)
            await sandbox.set_deadline(request.timeout_seconds, extend_only=False)
        elif sandbox.state is STARTING or epoch > held:
            try:
                await self._admit_and_start(sandbox, request, source)
            except BaseException:
                if not sandbox.holds_room:
                    self.deps.room.release(sandbox.id)
                if sandbox.state is STARTING:
                    await self._forget(sandbox)
                raise
        return sandbox.status

    async def _admit_and_start(
        self, sandbox: Sandbox, request: StartRequest, source: Manifest | None
    ) -> None:
        if self.stopping:
            raise NoCapacity(f"cannot start sandbox {sandbox.id}: its node is stopping")
        if network := request.sandbox.spec.private_network.network:
            self.deps.networks.expect(network, list(request.peers))
        await sandbox.pausing.prepare_resume(reboot=request.reboot)
        if not sandbox.holds_room:
            self.deps.room.admit(sandbox.id, request.sandbox.spec.resources, is_new=not request.paused_epoch)
        reusable = source is None and not request.paused_epoch and sandbox.state is STARTING
        try:
            if sandbox.state is not STARTING:
                sandbox.enter_epoch(request.sandbox)
                source = sandbox.record.paused
            elif source is None:
                source = await self._source(request)
            if sandbox.state is FROZEN:
                origin = sandbox.record.origin
            else:
                is_new = sandbox.state is STARTING and not request.paused_epoch
                origin = changes.only_disks(source) if is_new else source.origin
            if request.reboot:
                source = Manifest(
                    format_version=source.format_version,
                    resources=source.resources,
                    recipe=source.recipe,
                    disk=source.disk,
                    drives=source.drives,
                )
            owes_command = reusable and await self.owes_command(request.manifest)
            await sandbox.start(
                source, origin, request.timeout_seconds, reusable=reusable, owes_command=owes_command
            )
        except (AenvError, OSError) as error:
            # Only these kinds tell the caller something about its request.
            kind = type(error) if isinstance(error, Unsupported | InvalidArgument | NoCapacity) else AenvError
            if isinstance(error, GuestFailed) and not request.paused_epoch:
                kind = GuestFailed
            verb = "resume" if request.paused_epoch else "start"
            raise kind(f"cannot {verb} sandbox {sandbox.id}: {error}") from None

    async def _source(self, request: StartRequest) -> Manifest:
        repository = self.deps.repository
        if not request.manifest:
            # It may have been stored and evicted while this request was on its way.
            if stored := await repository.resolve(
                records.paused_ref(request.sandbox.id, request.paused_epoch)
            ):
                return stored
            raise AenvError("this node does not hold its paused state, and the store never had it")
        if request.paused_epoch:
            return await repository.manifest(request.manifest)
        return await self.startable(request.manifest, request.sandbox.spec.resources)

    async def _forget(self, sandbox: Sandbox) -> None:
        if self.by_id.get(sandbox.id) is not sandbox:
            return
        await sandbox.pausing.drop_guest()
        if sandbox.guest:
            await sandbox.end(pb.END_REASON_KILLED, "it has ended or moved on")
        sandbox.discard()
        self.counts[ENDED] -= 1
        self.unreported.discard(sandbox.id)
        del self.by_id[sandbox.id]
        self.deps.room.release(sandbox.id)
        self.deps.records.delete(sandbox.id)
