"""Forking a whole private network. Each copy is a new network with the same addresses and aliases."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from aenv_core import rpc
from aenv_core.errors import AenvError, InvalidArgument, NoCapacity, Uncapturable, WrongState
from aenv_core.ids import new_id
from aenv_core.runtimes import runtime_of
from aenv_core.sandboxes import as_peer
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.nodelet_pb2 import CaptureResponse, NodeForkNetworkRequest, Outcome, StartRequest
from aenv_core.v1.sandbox_pb2 import END_REASON_KILLED, Sandbox
from aenv_scheduler import limits, membership
from aenv_scheduler.admission import QueueTimeout, full
from aenv_scheduler.db.transaction import Transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import RUNNING, Entry
from aenv_scheduler.idempotency import IdempotentCall
from aenv_scheduler.operations import forking, networks, starting
from aenv_scheduler.placement import Requirements


@dataclass
class _Copy:
    """Both lists are in the order of the parents."""

    orders: list[StartRequest]
    outcomes: list[Outcome] = field(default_factory=list)

    @property
    def members(self) -> list[Sandbox]:
        return [order.sandbox for order in self.orders]


async def fork(
    deps: Dependencies, request: pb.ForkNetworkRequest, hung_up: asyncio.Event
) -> pb.ForkNetworkResponse:
    limits.check_fork_count(request.count)
    seconds = limits.timeout(request.timeout_seconds, request.HasField("timeout_seconds"))

    async def copy(parents: list[Entry], call: IdempotentCall) -> pb.ForkNetworkResponse:
        copies = [_plan(deps, request, parents, seconds) for _ in range(request.count)]
        ids = [member.id for each in copies for member in each.members]

        def deliver(transaction: Transaction) -> pb.ForkNetworkResponse:
            entries = transaction.lock(ids)
            response = pb.ForkNetworkResponse(
                copies=[_deliver(transaction, entries, each, captures) for each in copies]
            )
            call.record(transaction.connection, response)
            return response

        try:
            start = _spread if request.spread else _start_in_place
            captures = await start(deps, parents, copies, call.claim, hung_up)
            return await deps.directory.write(deliver)
        except Exception as error:
            await starting.abandon(deps, ids, error)
            raise

    async def work(call: IdempotentCall) -> pb.ForkNetworkResponse:
        async def checked(parents: list[Entry]) -> pb.ForkNetworkResponse | AenvError:
            """A refusal of our own is returned, or it would be taken for a node's."""
            try:
                return _refusal(request, parents) or await copy(parents, call)
            except Uncapturable as error:
                return WrongState(str(error))

        if isinstance(result := await networks.with_attached(deps, request.name, checked), AenvError):
            raise result
        return result

    response = await deps.idempotency_keys.once(
        request.idempotency_key, request, pb.ForkNetworkResponse, work, hung_up
    )
    for member in (member for each in response.copies for member in each.network.members):
        await deps.directory.addressed(member)
    return response


def _refusal(request: pb.ForkNetworkRequest, parents: Sequence[Entry]) -> AenvError | None:
    action = f"cannot fork the private network {request.name}"
    if not parents:
        return WrongState(f"{action}: none of its members has an interface")
    if paused := next((parent for parent in parents if parent.state != RUNNING), None):
        return WrongState(f"{action}: its member {paused.id} is paused")
    if (count := request.count * len(parents)) > limits.MAX_FORKED_MEMBERS:
        return InvalidArgument(f"{action} into {count} sandboxes: the most is {limits.MAX_FORKED_MEMBERS}")
    return None


def _plan(
    deps: Dependencies, request: pb.ForkNetworkRequest, parents: Sequence[Entry], seconds: int
) -> _Copy:
    name, members = new_id(), []
    for parent in parents:
        spec = forking.overlaid(parent.sandbox.spec, request, deps.images.metadata_key)
        spec.private_network.network = name
        members.append(child := starting.new_sandbox(spec, parent.sandbox.template_id))
        child.parent_id, child.node_id = parent.id, parent.node_id
    # Packets for those that start later are kept. They need no resume.
    peers = [as_peer(member) for member in members]
    for peer in peers:
        peer.woken_seconds = 0
    return _Copy([StartRequest(sandbox=it, timeout_seconds=seconds, peers=peers) for it in members])


async def _start_in_place(
    deps: Dependencies, parents: Sequence[Entry], copies: Sequence[_Copy], claim: str, _: asyncio.Event
) -> Sequence[CaptureResponse]:
    await starting.record_pending(deps, [member for each in copies for member in each.members], claim)
    order = NodeForkNetworkRequest(
        targets=[parent.target for parent in parents], children=[it for each in copies for it in each.orders]
    )
    async with deps.fleet.calling(parents[0].node_id) as nodelet:
        reply = await nodelet.ForkNetwork(order, timeout=deps.timeouts.transfer)
    forking.name_full_node(reply.children, f"fork the private network {parents[0].network}")
    outcomes = iter(reply.children)
    for each in copies:
        each.outcomes = [next(outcomes) for _ in parents]
    return reply.captures


async def _spread(
    deps: Dependencies, parents: Sequence[Entry], copies: Sequence[_Copy], claim: str, hung_up: asyncio.Event
) -> Sequence[CaptureResponse]:
    async with deps.fleet.calling(parents[0].node_id) as nodelet:
        order = NodeForkNetworkRequest(targets=[parent.target for parent in parents])
        captures = (await nodelet.ForkNetwork(order, timeout=deps.timeouts.transfer)).captures
    need = membership.room_for_all(parents, Requirements(0, 0, runtime_of(parents[0].status.runtime)))
    action, deadline = f"fork the private network {parents[0].network}", deps.admission.deadline()

    async def start(order: StartRequest) -> Outcome:
        try:
            async with deps.fleet.calling(order.sandbox.node_id) as nodelet:
                return Outcome(status=await nodelet.Start(order, timeout=deps.timeouts.transfer))
        except AenvError as error:
            cause = full(action, "its node", error) if isinstance(error, NoCapacity) else error
            return Outcome(failure=rpc.to_failure(cause))

    async def place(each: _Copy) -> None:
        try:
            with await deps.admission.reserve(need, action, deadline, hung_up) as reservation:
                for order, capture in zip(each.orders, captures, strict=True):
                    order.manifest, order.sandbox.node_id = capture.manifest, reservation.node_id
                    order.sandbox.forked_at.CopyFrom(capture.captured_at)
                await starting.record_pending(deps, each.members, claim)
                reservation.counted()
                each.outcomes = list(await asyncio.gather(*map(start, each.orders)))
        except (QueueTimeout, AenvError) as error:
            failure = rpc.to_failure(error.error if isinstance(error, QueueTimeout) else error)
            each.outcomes = [Outcome(failure=failure)] * len(parents)

    await asyncio.gather(*map(place, copies))
    return captures


def _deliver(
    transaction: Transaction, entries: dict[str, Entry], each: _Copy, captures: Sequence[CaptureResponse]
) -> pb.ForkNetworkResponse.Copy:
    network = pb.Network(name=each.members[0].spec.private_network.network)
    try:
        for member, outcome in zip(each.members, each.outcomes, strict=True):
            if outcome.HasField("failure"):
                raise rpc.from_failure(outcome.failure)
            starting.check_viable(entries.get(member.id))
    except AenvError as error:
        for member, outcome in zip(each.members, each.outcomes, strict=True):
            entry = entries.get(member.id)
            if entry and outcome.HasField("status"):
                entry.merge(member.node_id, outcome.status)
                entry.end(
                    END_REASON_KILLED, f"another member of its network did not start: {error}", time.time()
                )
            else:
                starting.fail_start(transaction, entry, rpc.from_failure(outcome.failure))
        return pb.ForkNetworkResponse.Copy(failure=rpc.to_failure(error))
    for member, outcome, capture in zip(each.members, each.outcomes, captures, strict=True):
        for sandbox in (member, entries[member.id].sandbox):
            sandbox.forked_at.CopyFrom(capture.captured_at)
        network.members.append(starting.bear(entries[member.id], member, outcome.status))
    return pb.ForkNetworkResponse.Copy(network=network)
