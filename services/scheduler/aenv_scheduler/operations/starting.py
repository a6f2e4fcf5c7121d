"""New sandboxes, by create and by fork.

An entry is saved, hidden (`unborn`) and claimed, before the node is called, and shows from the transaction
that records the node's reply. After any failure in between, the entry is ended and the node drops its copy.
"""

import asyncio
import contextlib
import time

import structlog

from aenv_core import rpc
from aenv_core.errors import (
    AenvError,
    InvalidArgument,
    NoCapacity,
    NotFound,
    TimedOut,
    Unavailable,
    Uncapturable,
)
from aenv_core.ids import new_id, new_token
from aenv_core.references import IMAGE_PREFIX, Reference, names_registry
from aenv_core.runtimes import runtime_of
from aenv_core.v1 import nodelet_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import (
    END_REASON_GUEST_CRASHED,
    END_REASON_START_FAILED,
    EXPIRY_PAUSE,
    Sandbox,
    SandboxSpec,
    SandboxStatus,
)
from aenv_scheduler import checkpoints, limits, names
from aenv_scheduler.admission import QueueTimeout, full
from aenv_scheduler.builds import catalog
from aenv_scheduler.db.transaction import Transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import ENDED, PLATFORM_FAULTS, STARTING, Copy, Entry, Notice
from aenv_scheduler.idempotency import IdempotentCall
from aenv_scheduler.operations.running import while_running
from aenv_scheduler.placement import Requirements
from aenv_scheduler.templates import Template

_UNREACHABLE_NODES = 3


async def create(deps: Dependencies, request: pb.CreateSandboxRequest, hung_up: asyncio.Event) -> Sandbox:
    limits.check_spec(request.spec)
    seconds = limits.timeout(request.timeout_seconds, request.HasField("timeout_seconds"))

    async def work(call: IdempotentCall) -> Sandbox:
        template = await _resolve(deps, request.spec, hung_up)
        if template.node_id and not _can_start_at_home(deps, template):
            template = await checkpoints.in_store(deps, template)
        if request.spec.drives:
            template = await _attach_drives(deps, template, request.spec)
        sandbox = _new_sandbox(request.spec, template.id)
        structlog.contextvars.bind_contextvars(sandbox_id=sandbox.id)
        spec = sandbox.spec
        if template.is_image:
            spec.template = template.id
        else:
            await catalog.check_size(deps, spec.template, template, spec.resources)
        spec.resources.CopyFrom(template.info.size_for(spec.resources, spec.template))
        spec.on_expiry = spec.on_expiry or EXPIRY_PAUSE
        spec.retention_seconds = spec.retention_seconds or deps.default_retention
        need = Requirements(
            spec.resources.cpu_count, spec.resources.memory_mib, template.info.runtime, template.manifest
        )._replace(home=template.node_id, pinned=bool(template.node_id))
        start = nodelet_pb2.StartRequest(sandbox=sandbox, manifest=template.manifest, timeout_seconds=seconds)
        try:
            status = await _start_somewhere(deps, start, need, call.claim, hung_up)

            def deliver(transaction: Transaction) -> Sandbox:
                born = _deliver(transaction.lock([sandbox.id]).get(sandbox.id), start.sandbox, status)
                call.record(transaction.connection, born)
                return born

            return await deps.directory.write(deliver)
        except Exception as error:
            if start.sandbox.node_id:
                await _abandon(deps, [sandbox.id], error)
            raise

    sandbox = await deps.idempotency_keys.once(request.idempotency_key, request, Sandbox, work, hung_up)
    return await deps.directory.addressed(sandbox)


async def _resolve(deps: Dependencies, spec: SandboxSpec, hung_up: asyncio.Event) -> Template:
    """A name with no registry is never taken for an image, or a typo would run a stranger's."""
    named = spec.metadata.get(deps.images.metadata_key, "").strip()
    text = IMAGE_PREFIX + named if named else spec.template
    could_be_image = text.startswith(IMAGE_PREFIX) or names_registry(text)
    if not could_be_image or names.is_name(text):
        try:
            return await catalog.resolve_when_built(deps, text, hung_up)
        except NotFound:
            if not could_be_image:
                raise
    image = Reference.parse(text.removeprefix(IMAGE_PREFIX))
    digest = await deps.images.manifest(image, spec.resources.disk_mib)
    return Template(str(image), digest, await deps.templates.info(digest), is_image=True)


def _can_start_at_home(deps: Dependencies, checkpoint: Template) -> bool:
    """One with no memory is booted once for all nodes, which takes the store."""
    info, node = checkpoint.info, deps.fleet.nodes.get(checkpoint.node_id)
    need = Requirements(info.cpu_count, info.memory_mib, info.runtime, home=checkpoint.node_id, pinned=True)
    willing = node and not (node.row.draining or node.info.shortage)
    return bool(info.runtime and willing) and deps.admission.has_room(need)


async def _attach_drives(deps: Dependencies, template: Template, spec: SandboxSpec) -> Template:
    if template.info.runtime:
        raise InvalidArgument(
            f"cannot attach drives (attachedDrives) to {spec.template}: its memory was saved without them; "
            "a disk-only snapshot takes drives"
        )
    return template._replace(manifest=await deps.images.with_drives(template.manifest, list(spec.drives)))


async def _start_somewhere(
    deps: Dependencies,
    start: nodelet_pb2.StartRequest,
    need: Requirements,
    claim: str,
    hung_up: asyncio.Event,
) -> SandboxStatus:
    """Leaves the last node that was tried in `start`."""
    sandbox = start.sandbox
    action, deadline = (
        f"create a sandbox from {sandbox.parent_id or sandbox.spec.template}",
        deps.admission.deadline(),
    )
    unreachable: AenvError | None = None

    def withdraw(transaction: Transaction, may_have_started: bool) -> Entry | None:
        """Takes the sandbox off its node, unless a report has shown that it did start there."""
        entry = transaction.lock([sandbox.id]).get(sandbox.id)
        if entry is None or (entry.state == STARTING and not entry.pending):
            return entry
        if may_have_started:
            entry.notices.append(Notice(entry.node_id, entry.epoch))
        transaction.remove(entry)
        return None

    while True:
        try:
            reservation = await deps.admission.reserve(need, action, deadline, hung_up)
        except QueueTimeout as timeout:
            raise unreachable or timeout.error from None
        except Unavailable as error:
            raise unreachable or error from None
        with reservation:
            sandbox.node_id = reservation.node_id
            await _record_pending(deps, [sandbox], claim)
            reservation.counted()
            try:
                async with deps.fleet.calling(sandbox.node_id) as nodelet:
                    return await nodelet.Start(start, timeout=deps.timeouts.transfer)
            except NoCapacity as error:
                await deps.directory.write(lambda transaction: withdraw(transaction, False))
                reservation.refused(error, deadline)
            except (Unavailable, TimedOut) as error:
                if started := await deps.directory.write(lambda transaction: withdraw(transaction, True)):
                    return started.status
                # The Start may yet arrive, and its sandbox must not be adopted.
                with contextlib.suppress(AenvError):
                    await deps.sandbox_refs.mark_stale(Copy(sandbox.id, sandbox.node_id, 1))
                # Never that node again: the notice to drop the first try would hit the second.
                unreachable, need = error, need._replace(avoid=need.avoid | {sandbox.node_id})
                if need.pinned or len(need.avoid) == _UNREACHABLE_NODES:
                    raise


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
        common = _overlaid(parent.sandbox.spec, request, deps.images.metadata_key)
        specs = [_overlaid(common, own, deps.images.metadata_key) for own in request.children]
        children = [_new_sandbox(it, parent.sandbox.template_id) for it in specs or [common] * request.count]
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
                    response.children.add(sandbox=_deliver(entries.get(child.id), child, result.status))
                except AenvError as error:
                    _fail(transaction, entries.get(child.id), error)
                    response.children.add(failure=rpc.to_failure(error))
            call.record(transaction.connection, response)
            return response

        try:
            if request.spread:
                reply = await _spread(deps, parent, children, seconds, call.claim, hung_up)
            else:
                await _record_pending(deps, children, call.claim)
                reply = await _fork_in_place(deps, parent, children, seconds)
            return await deps.directory.write(deliver)
        except Exception as error:
            await _abandon(deps, [child.id for child in children], error)
            raise

    async def work(call: IdempotentCall) -> pb.ForkSandboxResponse:
        return await while_running(deps, request.sandbox_id, "fork", lambda parent: copy(parent, call))

    response = await deps.idempotency_keys.once(
        request.idempotency_key, request, pb.ForkSandboxResponse, work, hung_up
    )
    for child in response.children:
        await deps.directory.addressed(child.sandbox)
    return response


def _overlaid(
    parent: SandboxSpec, request: pb.ForkSandboxRequest | pb.ForkSandboxRequest.Child, image_key: str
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
    for child in reply.children:
        if child.HasField("failure") and isinstance(error := rpc.from_failure(child.failure), NoCapacity):
            child.failure.CopyFrom(rpc.to_failure(full(f"fork sandbox {parent.id}", "its node", error)))
    return reply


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

    async def place(child: Sandbox) -> nodelet_pb2.NodeForkResponse.Child:
        child.forked_at.CopyFrom(captured.captured_at)
        start = nodelet_pb2.StartRequest(sandbox=child, manifest=captured.manifest, timeout_seconds=seconds)
        try:
            status = await _start_somewhere(deps, start, need, claim, hung_up)
        except AenvError as error:
            return nodelet_pb2.NodeForkResponse.Child(failure=rpc.to_failure(error))
        child.node_id = start.sandbox.node_id
        return nodelet_pb2.NodeForkResponse.Child(status=status)

    async with asyncio.TaskGroup() as group:
        placing = [group.create_task(place(child)) for child in children]
    results = [task.result() for task in placing]
    return nodelet_pb2.NodeForkResponse(children=results, captured_at=captured.captured_at)


def _new_sandbox(spec: SandboxSpec, template_id: str) -> Sandbox:
    sandbox_id = new_id()
    return Sandbox(
        id=sandbox_id,
        spec=spec,
        status=SandboxStatus(sandbox_id=sandbox_id, epoch=1, state=STARTING),
        template_id=template_id,
        access_token=new_token(),
        traffic_token=new_token(),
    )


async def _record_pending(deps: Dependencies, sandboxes: list[Sandbox], claim: str) -> None:
    def add(transaction: Transaction) -> None:
        for sandbox in sandboxes:
            transaction.add(Entry(sandbox, claim=claim, claim_due=deps.claims.due()))

    await deps.directory.write(add)


def _deliver(entry: Entry | None, sandbox: Sandbox, status: SandboxStatus) -> Sandbox:
    if entry is None or (entry.state == ENDED and entry.status.end_reason in PLATFORM_FAULTS):
        raise Unavailable(
            f"cannot start a sandbox: {entry.status.end_detail if entry else 'it was given up'}"
        )
    entry.merge(sandbox.node_id, status)
    entry.unborn, entry.claim = False, ""
    # As it was when it started, even if a report has overtaken the reply: with a timeout of 0 it has expired.
    born = Sandbox()
    born.CopyFrom(sandbox)
    born.status.CopyFrom(status)
    return born


async def _abandon(deps: Dependencies, sandbox_ids: list[str], error: Exception) -> None:
    def fail(transaction: Transaction) -> None:
        for entry in transaction.lock(sandbox_ids).values():
            _fail(transaction, entry, error)

    with contextlib.suppress(Unavailable):  # without the database, the claim lapses to the same effect
        await deps.directory.write(fail)


def _fail(transaction: Transaction, entry: Entry | None, error: Exception) -> None:
    if entry is None or entry.state != STARTING:
        return
    if isinstance(error, NoCapacity) and entry.pending:
        transaction.remove(entry)
    elif isinstance(error, Uncapturable | InvalidArgument):
        # The guest itself failed or refused to start.
        entry.end(END_REASON_GUEST_CRASHED, str(error), time.time())
    else:
        entry.end(END_REASON_START_FAILED, str(error), time.time())
