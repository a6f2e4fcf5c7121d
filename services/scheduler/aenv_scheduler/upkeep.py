"""Periodic jobs: heartbeats, expiry and clean-up. Every replica runs them all, and each is idempotent."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

import structlog
from sqlalchemy import Select, delete, select

from aenv_core.errors import AenvError
from aenv_core.tasks import SingleFlight, Tasks, set_or_timeout
from aenv_core.v1.sandbox_pb2 import END_REASON_EXPIRED
from aenv_scheduler import checkpoints, idempotency
from aenv_scheduler.db import nodes, tallies
from aenv_scheduler.db.schema import nodes as node_rows
from aenv_scheduler.db.schema import prunings, sandboxes
from aenv_scheduler.db.transaction import Transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import ENDED, EVERY_EPOCH, Pruning
from aenv_scheduler.operations import snapshots, stream
from aenv_scheduler.operations.draining import finish_abandoned

log = structlog.get_logger()

_BATCH = 100
_PRUNINGS_AT_ONCE = 16


def start(deps: Dependencies, tasks: Tasks) -> None:
    """Each job has its own loop, so a store that hangs cannot make a claim lapse or a node seem alive."""

    async def watch_nodes() -> None:
        await deps.fleet.tick()
        deps.admission.wake()

    async def tidy() -> None:
        if deps.directory.trusted:
            await end_on_lost_nodes(deps)
            await process_due(deps, time.time())
        await stream.sequence(deps)
        await deps.database.flush()

    async def finish_moves() -> None:
        if deps.directory.trusted:
            await finish_abandoned(deps)

    async def settle_checkpoints() -> None:
        under_way = SingleFlight[str, None]()
        try:
            await repeat(partial(checkpoints.settle_those_due, deps, under_way), tick)
        finally:
            await under_way.cancel()

    tick = deps.timeouts.tick
    for job in (watch_nodes, deps.claims.renew, tidy):
        tasks.spawn(repeat(job, tick))
    tasks.spawn(settle_checkpoints())
    tasks.spawn(repeat(deps.overviews.save, deps.timeouts.slow_tick))
    tasks.spawn(repeat(lambda: snapshots.delete_expired(deps, time.time()), 10 * tick))
    tasks.spawn(repeat(finish_moves, deps.timeouts.slow_tick))
    tasks.spawn(repeat(partial(prune, deps, deque()), deps.timeouts.slow_tick, deps.directory.prunable))
    tasks.spawn(repeat(lambda: deps.sandbox_refs.forget_stale(time.time()), 3600 * tick))
    tasks.spawn(repeat(lambda: forget(deps, time.time()), 10 * tick))


async def repeat(
    job: Callable[[], Awaitable[None]], seconds: float, sooner: asyncio.Event | None = None
) -> None:
    """`sooner` cuts the wait short, unless the job has just failed."""
    last_failure = ""
    while True:
        if sooner and not last_failure:
            await set_or_timeout(sooner, seconds)
            sooner.clear()
        else:
            await asyncio.sleep(seconds)
        try:
            await job()
            last_failure = ""
        except Exception as error:
            if str(error) != last_failure:
                log.warning("upkeep failed", cause=str(error), exc_info=not isinstance(error, AenvError))
            last_failure = str(error)


async def _in_batches(
    deps: Dependencies, query: Select[str], work: Callable[[Transaction, list[str]], None]
) -> None:
    """`work` must take each sandbox out of the query's result."""
    while ids := await deps.database.read(lambda connection: list(connection.scalars(query.limit(_BATCH)))):
        await deps.directory.write(lambda transaction: work(transaction, ids))
        if len(ids) < _BATCH:
            return


async def end_on_lost_nodes(deps: Dependencies) -> None:
    lost = select(node_rows.c.id).where(node_rows.c.lost_at.is_not(None))

    def lose(transaction: Transaction, ids: list[str]) -> None:
        entries = transaction.lock(ids).values()
        still_lost = set(transaction.connection.scalars(lost))
        for entry in entries:
            if entry.bound and entry.node_id in still_lost:
                entry.lose_node(f"node {entry.node_id} stopped reporting", time.time())

    if any(node.row.lost for node in deps.fleet.nodes.values()):
        await _in_batches(
            deps, select(sandboxes.c.id).where(sandboxes.c.node_id.in_(lost), sandboxes.c.bound), lose
        )


async def process_due(deps: Dependencies, now: float) -> None:
    """Abandoned operations, paused sandboxes whose retention has run out, and those that ended a day ago."""

    def attend(transaction: Transaction, ids: list[str]) -> None:
        entries = transaction.lock(ids).values()
        live = deps.claims.live(transaction.connection)
        for entry in entries:
            if entry.due is None or entry.due > now:
                continue
            if entry.claim in live:
                entry.claim_due = now + deps.timeouts.lease
            elif entry.claim:
                entry.drop_claim(now)
            elif entry.state == ENDED:
                # Once more, for a ref that its node wrote after the end.
                entry.pruning = Pruning(EVERY_EPOCH)
                transaction.remove(entry)
            else:
                seconds = entry.sandbox.spec.retention_seconds
                entry.end(END_REASON_EXPIRED, f"it was paused for its retention of {seconds} seconds", now)

    await _in_batches(
        deps, select(sandboxes.c.id).where(sandboxes.c.due <= now).order_by(sandboxes.c.due), attend
    )


async def forget(deps: Dependencies, now: float) -> None:
    await deps.database.write(lambda connection: idempotency.forget_old(connection, now))
    await deps.database.write(lambda connection: nodes.forget_long_lost(connection, now))
    await deps.database.write(lambda connection: tallies.forget_old(connection, now))


async def prune(deps: Dependencies, again: deque[tuple[float, str]]) -> None:
    """Deletes the refs of paused states that are void, and marks the void copies that silent nodes hold.

    A ref that a node was writing as its sandbox ended may land afterwards. So `again` holds the ended
    sandboxes that get a second look, and when.
    """
    query = select(prunings).order_by(prunings.c.id).limit(_PRUNINGS_AT_ONCE)
    refs, fleet = deps.sandbox_refs, deps.fleet
    while rows := await deps.database.read(lambda connection: connection.execute(query).all()):
        if silent := [node_id for node_id, node in fleet.nodes.items() if fleet.is_silent(node)]:
            untold = partial(nodes.to_drop, node_ids=silent, sandbox_ids=[row.sandbox_id for row in rows])
            await asyncio.gather(*map(refs.mark_stale, await deps.database.read(untold)))
        await asyncio.gather(
            *(refs.prune(row.sandbox_id, Pruning(row.below, row.keep)) for row in rows if row.below)
        )
        done = delete(prunings).where(prunings.c.id.in_([row.id for row in rows]))
        await deps.database.write(partial(lambda statement, connection: connection.execute(statement), done))
        soon = time.monotonic() + deps.timeouts.report
        again.extend((soon, row.sandbox_id) for row in rows if row.below == EVERY_EPOCH)
    now = time.monotonic()
    while due := [name for when, name in itertools.islice(again, _PRUNINGS_AT_ONCE) if when < now]:
        await asyncio.gather(*(refs.prune(name, Pruning(EVERY_EPOCH)) for name in due))
        for _ in due:
            again.popleft()
