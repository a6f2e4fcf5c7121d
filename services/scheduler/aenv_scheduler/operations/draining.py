"""Emptying a node, by moving each running sandbox through a pause and a resume.

While an entry has a `mover`, callers wait for it, so that none of them finds the sandbox paused. If the
mover's scheduler dies, any other resumes the sandbox. The members of a private network move as one party.
"""

import asyncio
import contextlib
import itertools
import math
import time

import structlog
from sqlalchemy import select

from aenv_core.errors import AenvError, NoCapacity, NotFound, TimedOut, Unavailable, WrongState
from aenv_core.runtimes import runtime_of
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.nodelet_pb2 import CaptureRequest, NodePauseRequest
from aenv_scheduler import checkpoints, membership
from aenv_scheduler.admission import QueueTimeout, Reservation
from aenv_scheduler.db import nodes
from aenv_scheduler.db.schema import sandboxes
from aenv_scheduler.db.transaction import Transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import PAUSED, RUNNING, Entry
from aenv_scheduler.fleet import Node
from aenv_scheduler.operations import networks, resuming, running
from aenv_scheduler.placement import Requirements

log = structlog.get_logger()

MOVES_AT_ONCE = 4
_POLL_SECONDS = 0.1


async def set_draining(deps: Dependencies, node_id: str, draining: bool) -> Node:
    if (node := await deps.fleet.find(node_id)) is None:
        raise NotFound(f"there is no node {node_id[:64]!r}")
    deps.fleet.update(await deps.database.write(lambda c: nodes.set_draining(c, node_id, draining)))
    return node


async def drain(deps: Dependencies, node_id: str) -> pb.Node:
    node = await set_draining(deps, node_id, True)
    known_to_all = time.monotonic() + 2 * deps.timeouts.tick
    query = select(sandboxes.c.id, sandboxes.c.network).where(
        sandboxes.c.node_id == node_id, sandboxes.c.bound
    )
    # By party: a network's name after a slash, or the id of a sandbox that is in none.
    failures: dict[str, str] = {}
    turns = asyncio.Semaphore(MOVES_AT_ONCE)

    async def release(party: str, sandbox_id: str) -> None:
        async with turns:
            try:
                if node.row.draining:
                    await _release(deps, sandbox_id, node_id)
            except AenvError as error:
                failures[party] = str(error)

    while node.row.draining:
        last = time.monotonic() > known_to_all
        rows = await deps.database.read(lambda connection: connection.execute(query).all())
        parties = [(f"/{row.network}" if row.network else row.id, row.id) for row in rows]
        if untried := {party: sandbox_id for party, sandbox_id in parties if party not in failures}:
            await asyncio.gather(*itertools.starmap(release, untried.items()))
        elif last and failures:
            raise WrongState(
                f"cannot drain node {node_id}: {len(failures)} of its sandboxes and networks did not move; "
                f"the first: {next(iter(failures.values()))}"
            )
        elif last:
            await checkpoints.store_those_of(deps, node_id)
            await deps.fleet.refresh()
            return node.describe()
        await asyncio.sleep(_POLL_SECONDS)
    raise WrongState(f"the drain of node {node_id} was called off")


async def finish_abandoned(deps: Dependencies) -> None:
    query = select(sandboxes.c.id).where(sandboxes.c.move_due <= time.time()).limit(100)

    async def finish(sandbox_id: str) -> None:
        def take_over(entry: Entry) -> None:
            if entry.mover and entry.move_due <= time.time():
                entry.mover, entry.move_due = (
                    entry.mover if entry.mover in live else claim,
                    deps.claims.due(),
                )

        with deps.claims.hold() as claim:
            try:
                if (await deps.directory.change(sandbox_id, take_over)).mover == claim:
                    await _run_again(deps, sandbox_id, None)
            except AenvError as error:
                log.warning("cannot resume a sandbox that was being moved", id=sandbox_id, cause=str(error))
            await _end_move(deps, [sandbox_id], claim)

    if due := await deps.database.read(lambda connection: connection.scalars(query).all()):
        live = await deps.database.read(deps.claims.live)
        await asyncio.gather(*map(finish, due))


async def _release(deps: Dependencies, sandbox_id: str, node_id: str) -> None:
    """One step towards a sandbox's not depending on the node. The caller looks again."""
    with contextlib.suppress(NotFound):  # it is starting, or has ended
        entry = await deps.directory.get(sandbox_id)
        if entry.node_id == node_id and entry.state == RUNNING:
            try:
                await _move(deps, entry)
            except running.OUTDATED as error:
                await running.caught_up(deps, entry, error)
        elif entry.status.frozen_because:
            raise WrongState(f"sandbox {sandbox_id} is frozen in place: {entry.status.frozen_because}")
        elif not await deps.directory.wait(sandbox_id, _is_settled, deps.timeouts.upload):
            raise TimedOut(f"the store has not taken paused sandbox {sandbox_id}")


async def _move(deps: Dependencies, seen: Entry) -> None:
    home, others = seen.node_id, membership.but(seen.id, await deps.directory.members(seen.network))
    party = [seen, *(member for member in others if member.state == RUNNING)]
    ids = [member.id for member in party]
    need = membership.room_for_all(party, Requirements(0, 0, runtime_of(seen.status.runtime)))
    try:
        # No waiting: with thousands to move, a full cluster should be reported at once.
        reservation = await deps.admission.reserve(need, f"move sandbox {seen.id}", 0, asyncio.Event())
    except QueueTimeout as timeout:
        raise timeout.error from None

    def begin(transaction: Transaction) -> bool:
        entries = transaction.lock(ids)
        found = [entries.get(member.id) for member in party]
        if [it and it.state == RUNNING and not it.mover and it.target for it in found] != targets:
            return False
        for entry in entries.values():
            entry.mover, entry.move_due = claim, deps.claims.due()
        return True

    async def run_again(member: Entry) -> Entry:
        return await _run_again(deps, member.id, reservation if member is seen else None)

    targets = [member.target for member in party]
    with reservation, deps.claims.hold() as claim:
        # Most of its state is uploaded while it still runs, and it is never paused if the store is down.
        for target in targets:
            async with deps.fleet.calling(home) as nodelet:
                await nodelet.Capture(CaptureRequest(target=target), timeout=deps.timeouts.transfer)
        if not await deps.directory.write(begin):
            return
        try:
            await _pause(deps, party, others)
            moved = (await networks.led_by_first(deps, party, run_again))[0]
        except (Unavailable, TimedOut):
            raise  # the outcome is unknown, so `finish_abandoned` finds out
        except AenvError:
            if others:  # some may have been paused
                await asyncio.gather(*(_run_again(deps, it, None) for it in ids), return_exceptions=True)
            await _end_move(deps, ids, claim)
            raise
        await _end_move(deps, ids, claim)
    if moved.state == RUNNING and moved.node_id == home:
        raise AenvError(f"sandbox {seen.id} could not be resumed on another node, and runs on where it was")


async def _pause(deps: Dependencies, party: list[Entry], others: list[Entry]) -> None:
    """A network has a home until the store has every member, those that were paused before too."""
    first, cause = party[0], "its node was drained"
    if not others:
        async with deps.fleet.calling(first.node_id) as nodelet:
            pause = NodePauseRequest(target=first.target, cause=cause)
            status = await nodelet.Pause(pause, timeout=deps.timeouts.transfer)
        await running.record(deps, first, status)
        return
    await networks.pause_at_once(deps, party, cause)
    for member in (first, *others):
        with contextlib.suppress(NotFound):
            await deps.directory.wait(member.id, _is_settled, deps.timeouts.upload)


def _is_settled(entry: Entry) -> bool:
    return entry.state == RUNNING or not entry.bound or bool(entry.status.frozen_because)


async def _run_again(deps: Dependencies, sandbox_id: str, reservation: Reservation | None) -> Entry:
    """Resumes a sandbox with its remaining time: on another node if possible, else where it was."""
    directory, at_home = deps.directory, False
    await directory.wait(
        sandbox_id, lambda now: now.state != PAUSED or bool(now.manifest), deps.timeouts.upload
    )
    deadline, give_up = deps.admission.deadline(), time.monotonic() + deps.timeouts.transfer
    while True:
        entry = await directory.peek(sandbox_id)
        if entry.state == RUNNING:
            try:
                # This takes its turn behind a pause that may still be under way.
                return await running.move_deadline(deps, entry, 0, True)
            except running.OUTDATED as error:
                if not await directory.wait(
                    sandbox_id, lambda now: now.state != RUNNING, deps.timeouts.report
                ):
                    raise error from None
                return await _run_again(deps, sandbox_id, reservation)
        left = math.ceil(
            (entry.status.deadline.ToNanoseconds() - entry.status.stopped_at.ToNanoseconds()) / 1e9
        )
        if left <= 0:
            return entry
        request, first, reservation = pb.ResumeSandboxRequest(sandbox_id=sandbox_id), reservation, None
        try:
            if entry.claim:
                await running.unclaimed(deps, entry)
            elif first and entry.manifest and not entry.pending:
                await resuming.start(deps, entry, request, left, deadline, first)
            else:
                await resuming.attempt(deps, entry, request, left, deadline, asyncio.Event(), at_home=at_home)
        except AenvError as error:
            if at_home:
                # Its owner did not pause it, so it waits for room here or elsewhere.
                if not isinstance(error, NoCapacity) or time.monotonic() > give_up:
                    raise
                await asyncio.sleep(deps.timeouts.tick)
            log.warning("cannot move a sandbox", id=sandbox_id, cause=str(error))
            at_home, deadline = not at_home, deps.admission.deadline()


async def _end_move(deps: Dependencies, sandbox_ids: list[str], claim: str) -> None:
    def end(transaction: Transaction) -> None:
        for entry in transaction.lock(sandbox_ids).values():
            if entry.mover == claim:
                entry.mover = ""

    await deps.directory.write(end)
