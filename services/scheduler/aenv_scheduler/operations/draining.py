"""Emptying a node, by moving each running sandbox through a pause and a resume.

While an entry has a `mover`, callers wait for it, so that none of them finds the sandbox paused. If the
mover's scheduler dies, any other resumes the sandbox.
"""

import asyncio
import contextlib
import math
import time

import structlog
from sqlalchemy import select

from aenv_core.errors import AenvError, NotFound, TimedOut, Unavailable, WrongState
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.nodelet_pb2 import CaptureRequest, NodePauseRequest
from aenv_scheduler.admission import Reservation, Shortage
from aenv_scheduler.db import nodes
from aenv_scheduler.db.schema import sandboxes
from aenv_scheduler.entry import PAUSED, RUNNING, Entry
from aenv_scheduler.fleet import Node, runtime_of
from aenv_scheduler.operations import resuming, running
from aenv_scheduler.parts import Parts
from aenv_scheduler.placement import Need

log = structlog.get_logger()

MOVES_AT_ONCE = 4
_POLL_SECONDS = 0.1


async def set_draining(parts: Parts, node_id: str, draining: bool) -> Node:
    if (node := await parts.fleet.find(node_id)) is None:
        raise NotFound(f"there is no node {node_id[:64]!r}")
    parts.fleet.update(await parts.database.write(lambda c: nodes.set_draining(c, node_id, draining)))
    return node


async def drain(parts: Parts, node_id: str) -> pb.Node:
    node = await set_draining(parts, node_id, True)
    known_to_all = time.monotonic() + 2 * parts.timing.tick
    query = select(sandboxes.c.id).where(sandboxes.c.node_id == node_id, sandboxes.c.bound)
    failures: dict[str, str] = {}
    turns = asyncio.Semaphore(MOVES_AT_ONCE)

    async def release(sandbox_id: str) -> None:
        async with turns:
            try:
                if node.row.draining:
                    await _release(parts, sandbox_id, node_id)
            except AenvError as error:
                failures[sandbox_id] = str(error)

    while node.row.draining:
        last = time.monotonic() > known_to_all
        bound = await parts.database.read(lambda connection: set(connection.scalars(query)))
        if untried := bound - failures.keys():
            await asyncio.gather(*map(release, untried))
        elif last and failures:
            raise WrongState(
                f"cannot drain node {node_id}: {len(failures)} of its sandboxes did not move; "
                f"the first: {next(iter(failures.values()))}"
            )
        elif last:
            await parts.fleet.refresh()
            return node.describe()
        await asyncio.sleep(_POLL_SECONDS)
    raise WrongState(f"the drain of node {node_id} was called off")


async def finish_abandoned(parts: Parts) -> None:
    query = select(sandboxes.c.id).where(sandboxes.c.move_due <= time.time()).limit(100)

    async def finish(sandbox_id: str) -> None:
        def take_over(entry: Entry) -> None:
            if entry.mover and entry.move_due <= time.time():
                entry.mover, entry.move_due = (
                    entry.mover if entry.mover in live else claim,
                    parts.claims.due(),
                )

        with parts.claims.hold() as claim:
            try:
                if (await parts.directory.change(sandbox_id, take_over)).mover == claim:
                    await _run_again(parts, sandbox_id, None)
            except AenvError as error:
                log.warning("cannot resume a sandbox that was being moved", id=sandbox_id, cause=str(error))
            await _end_move(parts, sandbox_id, claim)

    if due := await parts.database.read(lambda connection: connection.scalars(query).all()):
        live = await parts.database.read(parts.claims.live)
        await asyncio.gather(*map(finish, due))


async def _release(parts: Parts, sandbox_id: str, node_id: str) -> None:
    """One step towards a sandbox's not depending on the node. The caller looks again."""
    with contextlib.suppress(NotFound):  # it is starting, or has ended
        entry = await parts.directory.get(sandbox_id)
        if entry.node_id == node_id and entry.state == RUNNING:
            try:
                await _move(parts, entry)
            except running.OUTDATED as error:
                await running.caught_up(parts, entry, error)
        elif entry.status.frozen_because:
            raise WrongState(f"sandbox {sandbox_id} is frozen in place: {entry.status.frozen_because}")
        elif not await parts.directory.wait(
            sandbox_id, lambda now: now.state == RUNNING or not now.bound, parts.timing.upload
        ):
            raise TimedOut(f"the store has not taken paused sandbox {sandbox_id}")


async def _move(parts: Parts, seen: Entry) -> None:
    size, home = seen.sandbox.spec.resources, seen.node_id
    need = Need(size.cpu_count, size.memory_mib, runtime_of(seen.status.runtime))
    try:
        # No waiting: with thousands to move, a full cluster should be reported at once.
        reservation = await parts.admission.reserve(need, f"move sandbox {seen.id}", 0, asyncio.Event())
    except Shortage as shortage:
        raise shortage.error from None

    def begin(entry: Entry) -> None:
        if entry.state == RUNNING and entry.target == seen.target and not entry.mover:
            entry.mover, entry.move_due = claim, parts.claims.due()

    with reservation, parts.claims.hold() as claim:
        # Most of its state is uploaded while it still runs, and it is never paused if the store is down.
        async with parts.fleet.calling(home) as nodelet:
            await nodelet.Capture(CaptureRequest(target=seen.target), timeout=parts.timing.transfer)
        if (await parts.directory.change(seen.id, begin)).mover != claim:
            return
        try:
            async with parts.fleet.calling(home) as nodelet:
                status = await nodelet.Pause(
                    NodePauseRequest(target=seen.target), timeout=parts.timing.transfer
                )
            await running.record(parts, seen, status)
            moved = await _run_again(parts, seen.id, reservation)
        except (Unavailable, TimedOut):
            raise  # what came of it is not known, so `finish_abandoned` finds out
        except AenvError:
            await _end_move(parts, seen.id, claim)
            raise
        await _end_move(parts, seen.id, claim)
    if moved.state == RUNNING and moved.node_id == home:
        raise AenvError(f"sandbox {seen.id} could not be resumed on another node, and runs on where it was")


async def _run_again(parts: Parts, sandbox_id: str, reservation: Reservation | None) -> Entry:
    """Resumes it with the time that it had left: on another node if it can, and otherwise where it was."""
    directory, at_home = parts.directory, False
    await directory.wait(
        sandbox_id, lambda now: now.state != PAUSED or bool(now.manifest), parts.timing.upload
    )
    deadline = parts.admission.deadline()
    while True:
        entry = await directory.peek(sandbox_id)
        if entry.state == RUNNING:
            try:
                # This takes its turn behind a pause that may still be under way.
                return await running.move_deadline(parts, entry, 0, True)
            except running.OUTDATED as error:
                if not await directory.wait(
                    sandbox_id, lambda now: now.state != RUNNING, parts.timing.report
                ):
                    raise error from None
                return await _run_again(parts, sandbox_id, reservation)
        left = math.ceil(
            (entry.status.deadline.ToNanoseconds() - entry.status.stopped_at.ToNanoseconds()) / 1e9
        )
        if left <= 0:
            return entry
        request, first, reservation = pb.ResumeSandboxRequest(sandbox_id=sandbox_id), reservation, None
        try:
            if entry.claim:
                await running.unclaimed(parts, entry)
            elif first and entry.manifest and not entry.pending:
                await resuming.start(parts, entry, request, left, deadline, first)
            else:
                await resuming.attempt(
                    parts, entry, request, left, deadline, asyncio.Event(), at_home=at_home
                )
        except AenvError as error:
            if at_home:
                raise
            log.warning("cannot move a sandbox", id=sandbox_id, cause=str(error))
            at_home, deadline = True, parts.admission.deadline()


async def _end_move(parts: Parts, sandbox_id: str, claim: str) -> None:
    def end(entry: Entry) -> None:
        if entry.mover == claim:
            entry.mover = ""

    await parts.directory.change(sandbox_id, end)
