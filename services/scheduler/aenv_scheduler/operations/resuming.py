"""Making sure that a sandbox runs. The first caller claims the resume, and the others wait."""

import asyncio
import time
from collections.abc import Sequence

from aenv_core.errors import AenvError, NoCapacity, TimedOut, Unavailable, WrongState
from aenv_core.runtimes import runtime_of
from aenv_core.v1.nodelet_pb2 import StartRequest
from aenv_core.v1.sandbox_pb2 import SandboxStatus
from aenv_core.v1.scheduler_pb2 import ResumeSandboxRequest, ResumeSandboxResponse
from aenv_scheduler import limits, membership
from aenv_scheduler.admission import QueueTimeout, Reservation
from aenv_scheduler.db.transaction import Transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import PAUSED, RUNNING, Entry, existing
from aenv_scheduler.operations.running import OUTDATED, caught_up, move_deadline, unclaimed
from aenv_scheduler.placement import Requirements

# While it waits for room, a resume looks this often for news: that the sandbox has become durable, and
# may go to another node, or that another caller has resumed or killed it.
_LOOK_SECONDS = 0.5


async def resume(
    deps: Dependencies, request: ResumeSandboxRequest, hung_up: asyncio.Event, party: Sequence[Entry] = ()
) -> ResumeSandboxResponse:
    """`party` has the members of its private network that are to follow it, and itself."""
    seconds = limits.timeout(request.timeout_seconds, request.HasField("timeout_seconds"))
    limits.check_expiry(request.on_expiry)
    deadline = deps.admission.deadline()
    entry = await deps.directory.get(request.sandbox_id)
    while not hung_up.is_set():
        if entry.state == RUNNING:
            try:
                # Even to refuse, the node is asked: the sandbox may have just expired into a pause.
                entry = await move_deadline(deps, entry, 0 if request.must_be_paused else seconds, True)
            except OUTDATED as error:
                entry = await caught_up(deps, entry, error)
                continue
            if request.must_be_paused:
                raise WrongState(f"cannot resume sandbox {entry.id}: it is already running")
            return ResumeSandboxResponse(sandbox=await deps.directory.addressed(entry.sandbox))
        if not deps.directory.trusted:  # it may run on a node that has not reported yet
            await deps.directory.until_trusted()
            entry = await deps.directory.get(entry.id)
        elif entry.claim:
            entry = await unclaimed(deps, entry)
        elif resumed := await attempt(deps, entry, request, seconds, deadline, hung_up, party=party):
            return ResumeSandboxResponse(
                sandbox=await deps.directory.addressed(resumed.sandbox), resumed=True
            )
        else:
            entry = await deps.directory.get(entry.id)
    raise Unavailable(f"did not resume sandbox {entry.id}: the caller has hung up")


async def attempt(
    deps: Dependencies,
    seen: Entry,
    request: ResumeSandboxRequest,
    seconds: int,
    deadline: float,
    hung_up: asyncio.Event,
    *,
    at_home: bool = False,
    party: Sequence[Entry] = (),
) -> Entry | None:
    """One try on one node. None if it is worth looking at the entry again."""
    if seen.pending:  # its room is still counted on the node that was last tried
        return await start(deps, seen, request, seconds, deadline, None)
    size = seen.sandbox.spec.resources
    runtime = None if request.reboot or seen.status.disk_only else runtime_of(seen.status.runtime)
    pinned = at_home or not seen.manifest
    need = Requirements(size.cpu_count, size.memory_mib, runtime, home=seen.node_id, pinned=pinned)
    others = membership.but(seen.id, await deps.directory.members(seen.network))
    need = membership.beside(others, membership.room_for_all(party or [seen], need))
    look = min(deadline, time.monotonic() + _LOOK_SECONDS)
    try:
        reservation = await deps.admission.reserve(need, f"resume sandbox {seen.id}", look, hung_up)
    except QueueTimeout as timeout:
        if look < deadline or (await deps.directory.peek(seen.id)).epoch != seen.epoch:
            return None
        raise timeout.error from None
    with reservation:
        return await start(deps, seen, request, seconds, deadline, reservation)


async def start(
    deps: Dependencies,
    seen: Entry,
    request: ResumeSandboxRequest,
    seconds: int,
    deadline: float,
    reservation: Reservation | None,
) -> Entry | None:
    node_id = reservation.node_id if reservation else seen.node_id

    def begin(transaction: Transaction) -> tuple[Entry, list[Entry]]:
        others = membership.but(seen.id, transaction.lock_network(seen.network)) if seen.network else []
        entry = transaction.lock([seen.id]).get(seen.id) or existing(None, seen.id)
        same = (entry.epoch, entry.pending, entry.node_id) == (seen.epoch, seen.pending, seen.node_id)
        if entry.state == PAUSED and not entry.claim and same and membership.may_go_to(node_id, others):
            entry.begin_resume(node_id)
            entry.claim, entry.claim_due = claim, deps.claims.due()
            entry.sandbox.spec.on_expiry = request.on_expiry or entry.sandbox.spec.on_expiry
        return entry, others

    def give_up(entry: Entry) -> None:
        if entry.claim == claim:
            entry.give_up_resume()
            entry.sandbox.spec.on_expiry = seen.sandbox.spec.on_expiry

    def doubt(entry: Entry, lost: bool) -> None:
        if entry.claim == claim and lost:
            entry.lose_node(f"node {node_id} stopped reporting", time.time())
        elif entry.claim == claim:
            entry.drop_claim(time.time())

    def finish(entry: Entry, status: SandboxStatus) -> None:
        entry.merge(node_id, status)
        give_up(entry)  # the claim is gone if the status was that of a resumed sandbox

    with deps.claims.hold() as claim:
        entry, others = await deps.directory.write(begin)
        if entry.claim != claim:
            return None
        if reservation:
            reservation.counted()
        order = StartRequest(
            sandbox=entry.sandbox,
            manifest=entry.manifest,
            timeout_seconds=seconds,
            reboot=request.reboot,
            paused_epoch=entry.paused_epoch,
            peers=membership.absent(others),
        )
        try:
            async with deps.fleet.calling(node_id) as nodelet:
                status = await nodelet.Start(order, timeout=deps.timeouts.transfer)
        except NoCapacity as error:
            await deps.directory.change(seen.id, give_up)
            if reservation:
                reservation.refused(error, deadline)
            return None
        except (Unavailable, TimedOut):
            lost = node_id not in deps.fleet.nodes or deps.fleet.nodes[node_id].row.lost
            entry = await deps.directory.change(seen.id, lambda now: doubt(now, lost))
            if entry.state != PAUSED or (lost and not entry.pending):
                return None  # a report has settled it, or it is free to go elsewhere
            raise
        except AenvError as error:
            existing(await deps.directory.change(seen.id, give_up), seen.id)
            if isinstance(error, OUTDATED):
                # These would tell the caller that the sandbox is gone, or already runs.
                raise AenvError(f"cannot resume sandbox {seen.id}: {error}") from None
            raise
        entry = existing(await deps.directory.change(seen.id, lambda now: finish(now, status)), seen.id)
    # A repeated Start may find that the first one failed, and a late reply that its node was given up.
    return entry if status.state == RUNNING and entry.seen[0] >= status.epoch else None
