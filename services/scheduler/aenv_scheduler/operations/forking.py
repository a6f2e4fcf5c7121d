"""Forking one sandbox. Its children come into being as `starting` describes."""

import asyncio
from collections.abc import Iterable

from aenv_core import rpc
from aenv_core.errors import AenvError, InvalidArgument, NoCapacity
from aenv_core.runtimes import runtime_of
from aenv_core.v1 import nodelet_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import Sandbox, SandboxSpec
from aenv_scheduler import limits
from aenv_scheduler.admission import full
from aenv_scheduler.db.transaction import Transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import Entry
from aenv_scheduler.idempotency import IdempotentCall
from aenv_scheduler.operations import starting
from aenv_scheduler.operations.running import while_running
from aenv_scheduler.placement import Requirements


async def fork(
    deps: Dependencies, request: pb.ForkSandboxRequest, hung_up: asyncio.Event
) -> pb.ForkSandboxResponse:
    limits.check_fork_count(request.count)
    if len(request.children) not in (0, request.count):
        raise InvalidArgument(
            f"cannot fork {request.count} children with the metadata and variables of {len(request.children)}"
        )
    seconds = limits.timeout(request.timeout_seconds, request.HasField("timeout_seconds"))

    async def copy(parent: Entry, call: IdempotentCall) -> pb.ForkSandboxResponse:
        if parent.network:
            raise InvalidArgument(
                f"cannot fork sandbox {parent.id} alone, as its copies would share its peers: fork its "
                f"private network, {parent.network}"
            )
        common = overlaid(parent.sandbox.spec, request, deps.images.metadata_key)
        specs = [overlaid(common, own, deps.images.metadata_key) for own in request.children]
        children = [
            starting.new_sandbox(it, parent.sandbox.template_id) for it in specs or [common] * request.count
        ]
        for child in children:
            child.parent_id, child.node_id = parent.id, parent.node_id

        def deliver(transaction: Transaction) -> pb.ForkSandboxResponse:
            entries = transaction.lock(child.id for child in children)
            for sandbox in (*children, *(entry.sandbox for entry in entries.values())):
                sandbox.forked_at.CopyFrom(reply.captured_at)
            response = pb.ForkSandboxResponse()
            for child, result in zip(children, reply.children, strict=True):
                try:
                    if result.HasField("failure"):
                        raise rpc.from_failure(result.failure)
                    response.children.add(sandbox=starting.bear(entries.get(child.id), child, result.status))
                except AenvError as error:
                    starting.fail_start(transaction, entries.get(child.id), error)
                    response.children.add(failure=rpc.to_failure(error))
            call.record(transaction.connection, response)
            return response

        try:
            if request.spread:
                reply = await _spread(deps, parent, children, seconds, call.claim, hung_up)
            else:
                await starting.record_pending(deps, children, call.claim)
                reply = await _fork_in_place(deps, parent, children, seconds)
            return await deps.directory.write(deliver)
        except Exception as error:
            await starting.abandon(deps, [child.id for child in children], error)
            raise

    async def work(call: IdempotentCall) -> pb.ForkSandboxResponse:
        return await while_running(deps, request.sandbox_id, "fork", lambda parent: copy(parent, call))

    response = await deps.idempotency_keys.once(
        request.idempotency_key, request, pb.ForkSandboxResponse, work, hung_up
    )
    for child in response.children:
        await deps.directory.addressed(child.sandbox)
    return response


def overlaid(
    parent: SandboxSpec,
    request: pb.ForkSandboxRequest | pb.ForkSandboxRequest.Child | pb.ForkNetworkRequest,
    image_key: str,
) -> SandboxSpec:
    if request.metadata.get(image_key) not in (None, parent.metadata.get(image_key)):
        raise InvalidArgument(
            f"cannot fork with another metadata {image_key}: a child has its parent's image"
        )
    spec = SandboxSpec()
    spec.CopyFrom(parent)
    spec.metadata.update(request.metadata)
    spec.env.update(request.env)
    limits.check_spec(SandboxSpec(metadata=spec.metadata, env=spec.env))
    return spec


async def _fork_in_place(
    deps: Dependencies, parent: Entry, children: list[Sandbox], seconds: int
) -> nodelet_pb2.NodeForkResponse:
    order = nodelet_pb2.NodeForkRequest(target=parent.target, children=children, timeout_seconds=seconds)
    async with deps.fleet.calling(parent.node_id) as nodelet:
        reply = await nodelet.Fork(order, timeout=deps.timeouts.transfer)
    name_full_node(reply.children, f"fork sandbox {parent.id}")
    return reply


def name_full_node(children: Iterable[nodelet_pb2.Outcome], action: str) -> None:
    for child in children:
        if child.HasField("failure") and isinstance(error := rpc.from_failure(child.failure), NoCapacity):
            child.failure.CopyFrom(rpc.to_failure(full(action, "its node", error)))


async def _spread(
    deps: Dependencies,
    parent: Entry,
    children: list[Sandbox],
    seconds: int,
    claim: str,
    hung_up: asyncio.Event,
) -> nodelet_pb2.NodeForkResponse:
    """Captures the parent once, and creates each child from that. Leaves each one's node in `children`."""
    async with deps.fleet.calling(parent.node_id) as nodelet:
        order = nodelet_pb2.CaptureRequest(target=parent.target)
        captured = await nodelet.Capture(order, timeout=deps.timeouts.transfer)
    size = parent.sandbox.spec.resources
    need = Requirements(size.cpu_count, size.memory_mib, runtime_of(parent.status.runtime))

    async def place(child: Sandbox) -> nodelet_pb2.Outcome:
        child.forked_at.CopyFrom(captured.captured_at)
        start = nodelet_pb2.StartRequest(sandbox=child, manifest=captured.manifest, timeout_seconds=seconds)
        try:
            status = await starting.start_somewhere(deps, start, need, claim, hung_up)
        except AenvError as error:
            return nodelet_pb2.Outcome(failure=rpc.to_failure(error))
        child.node_id = start.sandbox.node_id
        return nodelet_pb2.Outcome(status=status)

    async with asyncio.TaskGroup() as group:
        placing = [group.create_task(place(child)) for child in children]
    results = [task.result() for task in placing]
    return nodelet_pb2.NodeForkResponse(children=results, captured_at=captured.captured_at)
