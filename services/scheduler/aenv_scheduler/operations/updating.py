"""Changing a running sandbox's egress policy, metadata or private network.

Each change holds a claim, so that the node, the directory and the next resume all end up with the same.
"""

from collections.abc import Awaitable, Callable

from aenv_core import egress, networks
from aenv_core.errors import AenvError, AlreadyExists, InvalidArgument, TimedOut, Unavailable, WrongState
from aenv_core.guest import HIBERNATE_KEY
from aenv_core.v1 import nodelet_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import SandboxSpec
from aenv_scheduler import limits, membership
from aenv_scheduler.db.transaction import Transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import RUNNING, Entry, existing
from aenv_scheduler.operations.running import unclaimed, while_running


async def set_egress(deps: Dependencies, request: pb.SetEgressRequest) -> Entry:
    egress.validate(request.egress)

    async def apply(entry: Entry, change: SandboxSpec) -> None:
        order = nodelet_pb2.NodeSetEgressRequest(target=entry.target, egress=request.egress)
        async with deps.fleet.calling(entry.node_id) as nodelet:
            await nodelet.SetEgress(order, timeout=deps.timeouts.call)
        change.egress.CopyFrom(request.egress)

    return await _under_claim(deps, request.sandbox_id, "set the network policy of", apply)


async def update(deps: Dependencies, request: pb.UpdateSandboxRequest) -> Entry:
    wanted, moves = request.private_network, request.HasField("private_network")
    if wanted.ByteSize():
        networks.validate(wanted)

    async def apply(entry: Entry, change: SandboxSpec) -> None:
        def reserve(transaction: Transaction) -> None:
            """Before the node is asked, so that nobody else gets its addresses or moves the network."""
            others = membership.but(entry.id, transaction.lock_network(network))
            if not membership.may_go_to(entry.node_id, others):
                raise AlreadyExists(
                    f"cannot join the private network {network}: it is on node {membership.home_of(others)}, "
                    f"and sandbox {entry.id} on node {entry.node_id}; name the network when you create it"
                )
            order.private_network.CopyFrom(membership.assign(asked, others, entry.membership))
            order.ClearField("peers")
            order.peers.extend(membership.absent(others))
            existing(transaction.lock([entry.id]).get(entry.id), entry.id).membership.CopyFrom(
                order.private_network
            )

        metadata = entry.sandbox.spec.metadata
        for key in (HIBERNATE_KEY, deps.images.metadata_key):
            if request.metadata.get(key) not in (None, metadata.get(key)):
                raise InvalidArgument(
                    f"cannot change the metadata {key}: it is set when a sandbox is created"
                )
        limits.check_metadata({**metadata, **request.metadata})
        order = nodelet_pb2.NodeUpdateRequest(target=entry.target, metadata=request.metadata)
        asked = wanted if moves else entry.membership
        if network := asked.network:
            await deps.directory.write(reserve)
        try:
            async with deps.fleet.calling(entry.node_id) as nodelet:
                await nodelet.Update(order, timeout=deps.timeouts.transfer)
        except AenvError as error:
            if not isinstance(error, Unavailable | TimedOut):  # or the guest may have the new addresses
                change.private_network.CopyFrom(entry.membership)
            raise
        change.metadata.update(request.metadata)
        change.private_network.CopyFrom(order.private_network)

    return await _under_claim(deps, request.sandbox_id, "change", apply)


async def _under_claim(
    deps: Dependencies, sandbox_id: str, verb: str, apply: Callable[[Entry, SandboxSpec], Awaitable[None]]
) -> Entry:
    """What `apply` sets in its empty spec replaces the sandbox's, even if it then fails."""

    async def work(entry: Entry) -> Entry:
        def take(now: Entry) -> None:
            if now.state == RUNNING and not now.claim:
                now.claim, now.claim_due = claim, deps.claims.due()

        def finish(now: Entry) -> None:
            if now.claim == claim:
                now.claim = ""
            now.sandbox.spec.metadata.update(change.metadata)
            if change.HasField("egress"):
                now.sandbox.spec.egress.CopyFrom(change.egress)
            if change.HasField("private_network"):
                now.membership.CopyFrom(change.private_network)

        with deps.claims.hold() as claim:
            while (entry := await deps.directory.change(entry.id, take)).claim != claim:
                if entry.state != RUNNING:
                    raise WrongState(f"cannot {verb} sandbox {entry.id}: it does not run")
                await unclaimed(deps, entry)
            change = SandboxSpec()
            try:
                await apply(entry, change)
            finally:
                entry = await deps.directory.change(entry.id, finish)
            return existing(entry, entry.id)

    return await while_running(deps, sandbox_id, verb, work)
