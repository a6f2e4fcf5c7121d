"""Creating a sandbox, and the steps that every new one takes.

An entry is saved, hidden (`unborn`) and claimed, before the node is called, and shows from the transaction
that records the node's reply. After any failure in between, the entry is ended and the node drops its copy.
"""

import asyncio
import contextlib
import time

import structlog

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
from aenv_core.v1 import nodelet_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import (
    END_REASON_GUEST_CRASHED,
    END_REASON_START_FAILED,
    EXPIRY_PAUSE,
    Membership,
    Sandbox,
    SandboxSpec,
    SandboxStatus,
)
from aenv_scheduler import checkpoints, limits, membership, names
from aenv_scheduler.admission import QueueTimeout
from aenv_scheduler.builds import catalog
from aenv_scheduler.db.transaction import Transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import ENDED, PLATFORM_FAULTS, STARTING, Copy, Entry, Notice
from aenv_scheduler.idempotency import IdempotentCall
from aenv_scheduler.placement import Requirements
from aenv_scheduler.templates import Template

_UNREACHABLE_NODES = 3


async def create(deps: Dependencies, request: pb.CreateSandboxRequest, hung_up: asyncio.Event) -> Sandbox:
    limits.check_spec(request.spec)
    seconds = limits.timeout(request.timeout_seconds, request.HasField("timeout_seconds"))

    async def work(call: IdempotentCall) -> Sandbox:
        template = await _resolve(deps, request.spec, hung_up)
        if template.node_id and (
            request.spec.private_network.network or not _can_start_at_home(deps, template)
        ):
            template = await checkpoints.in_store(deps, template)
        if request.spec.drives:
            template = await _attach_drives(deps, template, request.spec)
        sandbox = new_sandbox(request.spec, template.id)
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
            status = await start_somewhere(deps, start, need, call.claim, hung_up)

            def deliver(transaction: Transaction) -> Sandbox:
                born = bear(transaction.lock([sandbox.id]).get(sandbox.id), start.sandbox, status)
                call.record(transaction.connection, born)
                return born

            return await deps.directory.write(deliver)
        except Exception as error:
            if start.sandbox.node_id:
                await abandon(deps, [sandbox.id], error)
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


async def start_somewhere(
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
    wanted = Membership()
    wanted.CopyFrom(sandbox.spec.private_network)

    def enter(transaction: Transaction) -> bool:
        """False if its private network has found another home meanwhile."""
        if wanted.network:
            others = transaction.lock_network(wanted.network)
            if not membership.may_go_to(sandbox.node_id, others):
                return False
            sandbox.spec.private_network.CopyFrom(membership.assign(wanted, others))
            del start.peers[:]
            start.peers.extend(membership.absent(others))
        transaction.add(Entry(sandbox, claim=claim, claim_due=deps.claims.due()))
        return True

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
        placed = membership.beside(await deps.directory.members(wanted.network), need)
        try:
            reservation = await deps.admission.reserve(placed, action, deadline, hung_up)
        except QueueTimeout as timeout:
            raise unreachable or timeout.error from None
        except Unavailable as error:
            raise unreachable or error from None
        with reservation:
            sandbox.node_id = reservation.node_id
            if not await deps.directory.write(enter):
                continue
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
                if placed.pinned or len(need.avoid) == _UNREACHABLE_NODES:
                    raise


def new_sandbox(spec: SandboxSpec, template_id: str) -> Sandbox:
    sandbox_id = new_id()
    return Sandbox(
        id=sandbox_id,
        spec=spec,
        status=SandboxStatus(sandbox_id=sandbox_id, epoch=1, state=STARTING),
        template_id=template_id,
        access_token=new_token(),
        traffic_token=new_token(),
    )


async def record_pending(deps: Dependencies, sandboxes: list[Sandbox], claim: str) -> None:
    def add(transaction: Transaction) -> None:
        for sandbox in sandboxes:
            transaction.add(Entry(sandbox, claim=claim, claim_due=deps.claims.due()))

    await deps.directory.write(add)


def check_viable(entry: Entry | None) -> Entry:
    if entry is None or (entry.state == ENDED and entry.status.end_reason in PLATFORM_FAULTS):
        raise Unavailable(
            f"cannot start a sandbox: {entry.status.end_detail if entry else 'it was given up'}"
        )
    return entry


def bear(pending: Entry | None, sandbox: Sandbox, status: SandboxStatus) -> Sandbox:
    """Makes a sandbox that has started known."""
    entry = check_viable(pending)
    entry.merge(sandbox.node_id, status)
    entry.unborn, entry.claim = False, ""
    # As it was when it started, even if a report has overtaken the reply: with a timeout of 0 it has expired.
    born = Sandbox()
    born.CopyFrom(sandbox)
    born.status.CopyFrom(status)
    return born


async def abandon(deps: Dependencies, sandbox_ids: list[str], error: Exception) -> None:
    def fail(transaction: Transaction) -> None:
        for entry in transaction.lock(sandbox_ids).values():
            fail_start(transaction, entry, error)

    with contextlib.suppress(Unavailable):  # without the database, the claim lapses to the same effect
        await deps.directory.write(fail)


def fail_start(transaction: Transaction, entry: Entry | None, error: Exception) -> None:
    if entry is None or entry.state != STARTING:
        return
    if isinstance(error, NoCapacity) and entry.pending:
        transaction.remove(entry)
    elif isinstance(error, Uncapturable | InvalidArgument):
        # The guest itself failed or refused to start.
        entry.end(END_REASON_GUEST_CRASHED, str(error), time.time())
    else:
        entry.end(END_REASON_START_FAILED, str(error), time.time())
