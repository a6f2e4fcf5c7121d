"""Who is in each of the node's private networks, and waking a member that has been sent a packet.

The node knows its own sandboxes. Each start tells it of the members that do not run, since it may not have
those: they are paused in the store, or about to start.
"""

import asyncio
import contextlib
import contextvars
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

from aenv_core.errors import AenvError, NotFound
from aenv_core.files import write_atomically
from aenv_core.sandboxes import as_peer
from aenv_core.tasks import Tasks
from aenv_core.v1.nodelet_pb2 import Peer, StartRequest
from aenv_core.v1.sandbox_pb2 import SANDBOX_STATE_PAUSED, Interface
from aenv_core.v1.scheduler_pb2 import ResumeSandboxRequest
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_nodelet.network.hubs import Hubs
from aenv_nodelet.sandboxes.states import ENDED, HIBERNATING, RUNNING

if TYPE_CHECKING:
    from aenv_nodelet.sandboxes.sandbox import Sandbox

RESUME_SECONDS = 120
RETRY_SECONDS = 1


class Networks:
    def __init__(self, hubs: Hubs, folder: Path, scheduler: SchedulerStub, deadline_scale: float) -> None:
        """`folder` keeps for the next nodelet what the scheduler has told this one."""
        self.hubs, hubs.members = hubs, self
        self._folder = folder
        self._scheduler = scheduler
        self._scale = deadline_scale
        self._members: defaultdict[str, set[Sandbox]] = defaultdict(set)
        self._network_of: dict[Sandbox, str] = {}
        folder.mkdir(exist_ok=True, mode=0o700)
        self._absent = {
            path.name: list(StartRequest.FromString(path.read_bytes()).peers) for path in folder.glob("[!.]*")
        }
        self._waking: set[str] = set()
        self._tasks = Tasks()

    def peers(self, sandbox: "Sandbox") -> "set[Sandbox]":
        """The other members that are on this node."""
        return self._members[self._network_of[sandbox]] - {sandbox} if sandbox in self._network_of else set()

    def is_needed(self, sandbox: "Sandbox") -> bool:
        """Whether a member that runs may ask for this paused one."""
        return any(peer.state.public != SANDBOX_STATE_PAUSED for peer in self.peers(sandbox))

    def expect(self, network: str, absent: list[Peer]) -> None:
        if absent:
            self._absent[network] = absent
            write_atomically(self._folder / network, StartRequest(peers=absent).SerializeToString())
        elif self._absent.pop(network, None):
            (self._folder / network).unlink()

    def note(self, sandbox: "Sandbox") -> None:
        """To be called when its state, its guest or its membership may have changed."""
        before = self._network_of.get(sandbox, "")
        now = "" if sandbox.state is ENDED else sandbox.membership.network
        if before and before != now:
            del self._network_of[sandbox]
            self._members[before].remove(sandbox)
            self._forget(before, sandbox.id)
        if now:
            self._network_of[sandbox] = now
            self._members[now].add(sandbox)
        if (before or now) and sandbox.guest and (port := sandbox.guest.cell.network.port):
            port.set_open(sandbox.state is RUNNING)
        elif hub := self.hubs.find(before or now):
            hub.review()

    def interfaces(self, network: str) -> list[Interface]:
        local = [interface for it in self._members.get(network, ()) for interface in it.membership.interfaces]
        return local + [interface for peer in self._elsewhere(network) for interface in peer.interfaces]

    def wake(self, network: str, address: str, *, with_news: bool) -> None:
        """It takes news to resume one, or the acknowledgement of its last reply would undo its pause."""
        local = {it.id: it for it in self._members.get(network, ())}
        for peer in [*(as_peer(it.record.sandbox) for it in local.values()), *self._elsewhere(network)]:
            if peer.sandbox_id not in self._waking and any(it.address == address for it in peer.interfaces):
                sandbox = local.get(peer.sandbox_id)
                is_paused = not sandbox or sandbox.state.public == SANDBOX_STATE_PAUSED
                if (is_paused and with_news and peer.woken_seconds) or (
                    sandbox and sandbox.state is HIBERNATING
                ):
                    self._waking.add(peer.sandbox_id)
                    work = self._wake(network, peer, None if is_paused else sandbox)
                    contextvars.Context().run(self._tasks.spawn, work)

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _wake(self, network: str, peer: Peer, hibernating: "Sandbox | None") -> None:
        try:
            if hibernating:
                async with hibernating.visit():
                    pass
            else:
                request = ResumeSandboxRequest(sandbox_id=peer.sandbox_id, timeout_seconds=peer.woken_seconds)
                await self._scheduler.ResumeSandbox(request, timeout=RESUME_SECONDS * self._scale)
        except NotFound:
            self._forget(network, peer.sandbox_id)
            await asyncio.sleep(RETRY_SECONDS)
        except AenvError:
            await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._waking.remove(peer.sandbox_id)
        if hub := self.hubs.find(network):
            hub.review()

    def _elsewhere(self, network: str) -> list[Peer]:
        here = {it.id for it in self._members.get(network, ())}
        return [peer for peer in self._absent.get(network, ()) if peer.sandbox_id not in here]

    def _forget(self, network: str, sandbox_id: str) -> None:
        absent = [peer for peer in self._absent.get(network, ()) if peer.sandbox_id != sandbox_id]
        if not self._members[network]:
            del self._members[network]
            absent = []
        with contextlib.suppress(OSError):  # the next start tells again
            self.expect(network, absent)
