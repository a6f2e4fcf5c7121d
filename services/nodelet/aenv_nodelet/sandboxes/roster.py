"""The node's sandboxes: admitting new ones, finding them, and letting them go."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aenv_core.errors import AenvError, InvalidArgument, NoCapacity, NotFound, StaleEpoch, Unsupported
from aenv_core.tasks import Tasks
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_core.v1.nodelet_pb2 import StartRequest, Target
from aenv_core.v1.record_pb2 import SandboxRecord
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.guests.host import Host
from aenv_nodelet.guests.templates import Templates
from aenv_nodelet.sandboxes.capacity import Promises
from aenv_nodelet.sandboxes.headroom import Headroom
from aenv_nodelet.sandboxes.records import Records
from aenv_nodelet.sandboxes.sandbox import Sandbox
from aenv_nodelet.sandboxes.services import Services
from aenv_nodelet.sandboxes.states import ENDED, PAUSED, RUNNING, STARTING, Verb
from aenv_nodelet.storage.cache import Cache
from aenv_nodelet.storage.repository import Repository

T = TypeVar("T")
_ID = re.compile(r"[a-z0-9]{1,64}")


class Roster:
    def __init__(
        self,
        host: Host,
        cache: Cache,
        repository: Repository,
        templates: Templates,
        records: Records,
        promises: Promises,
        headroom: Headroom,
    ) -> None:
        self.services = Services(host, cache, repository, records, headroom, Tasks(), Tasks(), self._changed)
        self._templates = templates
        self.promises = promises
        self.sandboxes: dict[str, Sandbox] = {}
        # Those whose status the scheduler has not acknowledged.
        self.unreported: set[str] = set()
        self.news = asyncio.Event()
        self.stopping = False

    def find(self, sandbox_id: str) -> Sandbox:
        if sandbox_id not in self.sandboxes:
            raise NotFound(f"sandbox {sandbox_id[:64]} is not on this node")
        return self.sandboxes[sandbox_id]

    async def act(self, target: Target, verb: Verb, action: Callable[[Sandbox], Awaitable[T]]) -> T:
        """Runs the action in the sandbox's turn, if its state and epoch allow the verb then."""
        sandbox = self.find(target.sandbox_id)

        async def turn() -> T:
            # A kill under a later epoch is for every copy.
            sandbox.check(verb, min(target.epoch, sandbox.status.epoch) if verb is Verb.END else target.epoch)
            return await action(sandbox)

        return await sandbox.turns.take(turn)

    async def start(self, request: StartRequest, source: Manifest | None = None) -> pb.SandboxStatus:
        """Creates or resumes a sandbox. A fork's child starts from `source`, which the caller has leased."""
        if not _ID.fullmatch(request.sandbox.id):
            raise InvalidArgument(f"{request.sandbox.id[:80]!r} is not a sandbox id")
        while True:
            if request.sandbox.id not in self.sandboxes:
                record = SandboxRecord(sandbox=request.sandbox)
                record.sandbox.status.CopyFrom(
                    pb.SandboxStatus(
                        sandbox_id=request.sandbox.id, epoch=request.sandbox.status.epoch, state=STARTING
                    )
                )
                self.sandboxes[request.sandbox.id] = Sandbox(self.services, record)
            sandbox = self.sandboxes[request.sandbox.id]
            if status := await sandbox.turns.take(functools.partial(self._start, sandbox, request, source)):
                return status

    def drop(self, target: Target) -> None:
        """Gives up a copy that the scheduler has no use for, unless it has been resumed here since."""
        sandbox = self.sandboxes.get(target.sandbox_id)

        async def turn() -> None:
            if sandbox and sandbox.status.epoch == target.epoch:
                await self._forget(sandbox)

        if sandbox:
            sandbox.turns.later(turn)

    async def recover(self, *, files_are_whole: bool) -> None:
        """Carries on from the records that an earlier nodelet left."""
        host, cache = self.services.host, self.services.cache
        records = self.services.records.load()
        frozen = {record.cell_id for record in records if record.sandbox.status.frozen_because}
        guests = await host.recover({record.cell_id for record in records}, frozen)
        if not files_are_whole:
            await cache.clear()
        for record in records:
            sandbox = self.sandboxes[record.sandbox.id] = Sandbox(self.services, record)
            state, guest = sandbox.status.state, guests.get(record.cell_id)
            if not guest and (sandbox.frozen or (state == RUNNING and not sandbox.asleep)):
                await sandbox.end(pb.END_REASON_NODE_LOST, "its guest was gone when the nodelet came back")
            elif record.HasField("paused") and not files_are_whole and not sandbox.status.durable_manifest:
                await sandbox.end(pb.END_REASON_NODE_LOST, "its host crashed before the store had its state")
            else:
                if state == RUNNING or sandbox.frozen:
                    self.promises.hold(sandbox.id, record.sandbox.spec.resources)
                if guest:
                    await guest.cell.network.set_policy(record.sandbox.spec.egress)
                sandbox.carry_on(guest)

    async def detach(self) -> None:
        """Finishes the operations under way, and leaves the guests to the next nodelet."""
        self.stopping = True
        await self.services.turns.drain()
        for sandbox in self.sandboxes.values():
            sandbox.detach()
        await self.services.watchers.cancel()

    async def _start(
        self, sandbox: Sandbox, request: StartRequest, source: Manifest | None
    ) -> pb.SandboxStatus | None:
        """None means that this copy is gone, and the start should be tried on a new one."""
        if self.sandboxes.get(sandbox.id) is not sandbox:
            return None
        epoch, held = request.sandbox.status.epoch, sandbox.status.epoch
        if epoch < held:
            raise StaleEpoch(f"cannot start sandbox {sandbox.id} in epoch {epoch}: it is in epoch {held}")
        if sandbox.status.state != STARTING and held < request.paused_epoch:
            await self._forget(sandbox)  # it has run elsewhere since
            return None
        sandbox.check(Verb.START)
        if sandbox.status.state == RUNNING and epoch > held:
            # The scheduler gave up on a resume that went on to succeed.
            sandbox.enter_epoch(request.sandbox)
            await sandbox.set_deadline(request.timeout_seconds, extend_only=False)
        elif sandbox.status.state == STARTING or epoch > held:
            try:
                await self._admit_and_start(sandbox, request, source)
            except BaseException:
                if not sandbox.frozen:
                    self.promises.release(sandbox.id)
                if sandbox.status.state == STARTING:
                    await self._forget(sandbox)
                raise
        return sandbox.status

    async def _admit_and_start(
        self, sandbox: Sandbox, request: StartRequest, source: Manifest | None
    ) -> None:
        if self.stopping:
            raise NoCapacity(f"cannot start sandbox {sandbox.id}: its node is stopping")
        if sandbox.frozen and request.reboot:
            await sandbox.capture_frozen(disk_only=True)
        if not sandbox.frozen:  # one that is has kept its room
            self.promises.admit(sandbox.id, request.sandbox.spec.resources)
        reusable = source is None and not request.paused_epoch and sandbox.status.state == STARTING
        try:
            if sandbox.status.state == PAUSED:
                sandbox.enter_epoch(request.sandbox)
                source = sandbox.record.paused
            elif source is None:
                source = await self._source(request)
            if request.reboot:
                source = Manifest(
                    format_version=source.format_version,
                    resources=source.resources,
                    recipe=source.recipe,
                    disk=source.disk,
                    drives=source.drives,
                )
            await sandbox.start(source, request.timeout_seconds, reusable=reusable)
        except (AenvError, OSError) as error:
            # Only these kinds tell the caller something about its request.
            kind = type(error) if isinstance(error, Unsupported | InvalidArgument) else AenvError
            verb = "resume" if request.paused_epoch else "start"
            raise kind(f"cannot {verb} sandbox {sandbox.id}: {error}") from None

    async def _source(self, request: StartRequest) -> Manifest:
        if not request.manifest:
            raise AenvError("this node does not hold its paused state, and the store never had it")
        if request.paused_epoch:
            return await self.services.repository.manifest(request.manifest)
        return await self._templates.startable(request.manifest, request.sandbox.spec.resources)

    async def _forget(self, sandbox: Sandbox) -> None:
        if self.sandboxes.get(sandbox.id) is not sandbox:
            return
        if sandbox.status.state in (RUNNING, PAUSED):
            await sandbox.end(pb.END_REASON_KILLED, "it has ended or moved on")
        sandbox.status.state = ENDED  # for the turns that are still in line
        self.unreported.discard(sandbox.id)
        del self.sandboxes[sandbox.id]
        self.services.records.delete(sandbox.id)

    def _changed(self, sandbox_id: str) -> None:
        if (sandbox := self.sandboxes[sandbox_id]).status.state != RUNNING and not sandbox.frozen:
            self.promises.release(sandbox_id)
        self.unreported.add(sandbox_id)
        self.news.set()
