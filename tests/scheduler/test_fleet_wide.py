"""What spans many sandboxes: the stream of events, deletion by label, history, and the overview."""

import asyncio
import random
import time

import alembic.command
import alembic.config
import pytest
from sqlalchemy import func, select, text

from aenv_core.config import load_settings
from aenv_core.errors import InvalidArgument, NotFound, Unavailable
from aenv_core.v1 import sandbox_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.history_pb2 import Command, ListCommandsRequest
from aenv_core.v1.nodelet_pb2 import History
from aenv_core.v1.sandbox_pb2 import Notice
from aenv_scheduler import overview, upkeep
from aenv_scheduler.db import history, listing, schema
from aenv_scheduler.db.database import Database
from aenv_scheduler.entry import ENDED, PAUSED
from aenv_scheduler.operations import bulk, snapshots
from tests.scheduler.plane import on_both


async def page(scheduler, **options):
    return await scheduler.api.ListEvents(pb.ListEventsRequest(**options))


async def told(scheduler, **options):
    return [(it.sandbox_id, it.type) for it in (await page(scheduler, **options)).events]


@on_both
@pytest.mark.parametrize("rare", [1, 500])
async def test_events_are_filtered_also_by_the_labels_of_sandboxes_that_have_ended(
    scheduler, node, rare, monkeypatch
):
    monkeypatch.setattr(listing, "_RARE", rare)
    ours, other = [await scheduler.create(metadata={"job": job, "all": "1"}) for job in "ab"]
    node.notify(other.id, Notice.KIND_STARVED)
    await node.report()
    await scheduler.kill(ours)
    life = [(ours.id, pb.EVENT_TYPE_CREATED), (ours.id, pb.EVENT_TYPE_ENDED)]
    assert await told(scheduler, metadata={"job": "a", "all": "1"}, oldest_first=True) == life
    assert await told(scheduler, sandbox_id=ours.id, offset=1) == life[:1]
    assert await told(scheduler, types=[pb.EVENT_TYPE_ENDED]) == life[1:]
    assert await told(scheduler, only_platform_faults=True) == [(other.id, pb.EVENT_TYPE_STARVED)]
    (newest,) = (await page(scheduler, limit=1)).events
    assert (newest.template_id, newest.metadata["job"], newest.position) == ("b1", "a", 4)
    assert await scheduler.listed(states=[ENDED], metadata={"job": "a"}) == [ours.id]
    assert await scheduler.listed(metadata={"all": "1"}) == [other.id]
    for wrong in ({"after": 99}, {"after": 0, "offset": 1}, {"wait_seconds": 1}, {"limit": 1001}):
        with pytest.raises(InvalidArgument):
            await page(scheduler, **wrong)


@on_both
async def test_a_follower_misses_no_event_and_sees_none_twice(scheduler, node):
    async def life(job):
        await scheduler.kill(sandbox := await scheduler.create(metadata={"job": job}))
        return sandbox.id

    position, seen = (await page(scheduler)).position, []
    lives = asyncio.gather(*map(life, "ab" * 15))
    while len(seen) < 30:
        found = await page(scheduler, after=position, metadata={"job": "a"}, limit=4, wait_seconds=50)
        position = found.position
        seen += [(it.sandbox_id, it.type) for it in found.events]
    kinds = pb.EVENT_TYPE_CREATED, pb.EVENT_TYPE_ENDED
    assert sorted(seen) == sorted((name, kind) for name in (await lives)[::2] for kind in kinds)
    assert not await told(scheduler, after=position, metadata={"job": "a"})


@on_both
async def test_a_job_is_deleted_by_its_label_with_its_paused_sandboxes(plane, scheduler, node, monkeypatch):
    monkeypatch.setattr(bulk, "_PAGE", 2)
    kept = await scheduler.create(metadata={"job": "other"})
    doomed = [await scheduler.create(metadata={"job": "x"}) for _ in range(5)]
    await scheduler.pause(doomed[0])
    await plane.durable(scheduler, "work", metadata={"job": "x"})
    with pytest.raises(InvalidArgument, match="no filter"):
        await scheduler.api.KillSandboxes(pb.KillSandboxesRequest(states=[PAUSED]))

    node.before["Kill"].append(InvalidArgument("its node says no"))
    request = pb.KillSandboxesRequest(metadata={"job": "x"}, states=[sandbox_pb2.SANDBOX_STATE_RUNNING])
    with pytest.raises(Unavailable, match="deleted 3 sandboxes, but not 1 more: its node says no"):
        await scheduler.api.KillSandboxes(request)
    assert (await scheduler.api.KillSandboxes(pb.KillSandboxesRequest(metadata={"job": "x"}))).count == 3
    assert await scheduler.listed() == [kept.id]
    await plane.until_refs("paused/", [])


async def test_snapshots_and_checkpoints_go_by_label_and_at_their_expiry(plane, scheduler, node):
    sandbox = await scheduler.create()

    async def listed(**metadata):
        request, found = pb.ListSnapshotsRequest(metadata=metadata, page_size=1), []
        while True:
            listing = await scheduler.api.ListSnapshots(request)
            found += listing.snapshots
            if not listing.next_page_token:
                return found
            request.page_token = listing.next_page_token

    kinds = [{"job": "x", "step": "1"}, {"job": "x", "step": "2"}, {"job": "y", "step": "1"}]
    stored = [await scheduler.snapshot(sandbox, metadata=labels) for labels in kinds]
    held = await scheduler.snapshot(sandbox, metadata=kinds[0], checkpoint=True)
    brief = await scheduler.snapshot(sandbox, name="brief", retention_seconds=600)
    assert await listed(job="x", step="1") == [held, stored[0]]
    assert 600 <= brief.expires_at.seconds - brief.created_at.seconds <= 602
    assert not held.HasField("expires_at")

    await snapshots.delete_expired(scheduler.deps, time.time())
    assert len(await listed()) == 5
    await snapshots.delete_expired(scheduler.deps, time.time() + 602)
    assert (await scheduler.api.DeleteSnapshots(pb.DeleteSnapshotsRequest(metadata={"job": "x"}))).count == 3
    assert await listed() == stored[2:]
    await scheduler.api.DeleteSnapshot(pb.SnapshotName(name=stored[2].id))
    await plane.until_refs("", ["templates/base:default"])
    for wrong in ({"retention_seconds": 0}, {"metadata": {str(n): "" for n in range(33)}}):
        with pytest.raises(InvalidArgument):
            await scheduler.snapshot(sandbox, **wrong)
    with pytest.raises(InvalidArgument, match="no filter"):
        await scheduler.api.DeleteSnapshots(pb.DeleteSnapshotsRequest())


@on_both
async def test_history_is_bounded_takes_no_older_copy_and_goes_with_the_events(scheduler, node, monkeypatch):
    monkeypatch.setattr(history, "KEPT", 3)
    monkeypatch.setattr(history, "TRIM_EVERY", 1)
    sandbox = await scheduler.create()

    def item(number, revision, name=sandbox.id):
        command = Command(sandbox_id=name, command=f"{number}.{revision}\0")
        command.started_at.FromNanoseconds(number)
        return History.Item(sandbox_id=name, revision=revision, command=command)

    async def rows():
        counts = [select(func.count()).select_from(table) for table in (schema.history, schema.terms)]
        return await scheduler.deps.database.read(lambda connection: sum(map(connection.scalar, counts)))

    await node.registry.PutHistory(
        History(items=[item(1, 1, "stranger"), *(item(n, 2) for n in range(1, 6))])
    )
    await node.registry.PutHistory(History(items=[item(4, 1), item(5, 3)]))
    request = ListCommandsRequest(sandbox_id=sandbox.id)
    node.before["FlushHistory"].append(Unavailable("the connection broke"))
    with pytest.raises(Unavailable):
        await scheduler.api.ListCommands(request)
    await scheduler.kill(sandbox)
    await node.stop()
    assert [it.command for it in (await scheduler.api.ListCommands(request)).commands] == [
        "3.2\0",
        "4.2\0",
        "5.3\0",
    ]
    await upkeep.process_due(scheduler.deps, time.time() + 86402)
    assert await rows() == 0
    with pytest.raises(NotFound):
        await scheduler.api.ListCommands(request)


async def test_a_command_that_no_node_saw_end_ends_with_its_sandbox(scheduler, node):
    sandbox = await scheduler.create()
    done, left = (Command(sandbox_id=sandbox.id, pid=pid, started_at={"seconds": pid}) for pid in (1, 2))
    done.exit_code, done.ended_at.seconds = 3, 5
    items = [History.Item(sandbox_id=sandbox.id, revision=1, command=it) for it in (done, left)]
    await node.registry.PutHistory(History(items=items))
    request = ListCommandsRequest(sandbox_id=sandbox.id)
    assert list((await scheduler.api.ListCommands(request)).commands) == [done, left]

    await scheduler.kill(sandbox)

    first, second = (await scheduler.api.ListCommands(request)).commands
    assert first == done
    assert second.ended_at == (await scheduler.deps.directory.find(sandbox.id)).status.stopped_at
    assert second.error == "its end was not seen, and its sandbox has ended (killed)"
    assert not second.HasField("exit_code")


@on_both
async def test_the_overview_counts_what_every_replica_did(plane, scheduler, node):
    starved, broken, paused, light, heavy = [await scheduler.create() for _ in range(5)]
    node.copies[heavy.id].data = "much"
    node.notify(starved.id, Notice.KIND_STARVED)
    node.end(broken.id, sandbox_pb2.END_REASON_NODE_FAULT)
    await node.report()
    await scheduler.kill(starved)
    await scheduler.kill((await scheduler.fork(light, 1))[0].sandbox)
    await scheduler.pause(paused)
    await scheduler.deps.overviews.save()
    reader = await plane.scheduler() if plane.variables["AENV_SCHEDULER_DATABASE"] else scheduler

    found = await reader.api.GetOverview(pb.GetOverviewRequest(seconds=60))
    total = found.total
    assert (total.running, total.paused, total.started, total.faulted) == (2, 1, 6, 2)
    assert dict(total.ended) == {"killed": 2, "node_fault": 1}
    assert {call: it.count for call, it in total.latencies.items()} == {"create": 5, "fork": 1, "pause": 1}
    assert [it.sandbox_id for it in found.heaviest] == [heavy.id, light.id]
    assert sum(period.started for period in found.periods) == 6


def test_periods_carry_levels_on_and_quantiles_are_within_a_tenth():
    dice = random.Random(1)
    seconds = sorted(dice.lognormvariate(-3, 1) for _ in range(1000))
    found = {(150, "running"): 7, (150, "started"): 99, (190, "running"): 9, (199, "started"): 25}
    for one in seconds:
        key = 199, f"create {overview.bin_of(one)}"
        found[key] = found.get(key, 0) + 1
    summary = overview.summarise(found, 1002.5, 60, {"running": 4})
    assert [period.running for period in summary.periods] == [7, 7, *[9] * 10, 4]
    assert (summary.total.started, summary.starts_per_second) == (25, 2)
    latency = summary.total.latencies["create"]
    assert [latency.p50, latency.p95, latency.p99] == pytest.approx(
        [seconds[n] for n in (499, 949, 989)], rel=0.1
    )


@on_both
async def test_what_an_earlier_revision_stored_is_found_by_the_new_filters(plane, scheduler, node):
    parent = await scheduler.create(metadata={"job": "old"})
    (child,) = [it.sandbox for it in await scheduler.fork(parent, 1)]
    node.end(parent.id, sandbox_pb2.END_REASON_NODE_FAULT)
    await node.report()
    backup = await plane.back_up(scheduler)
    await scheduler.stop()

    def go_back(connection):
        schema.metadata.drop_all(connection)
        connection.execute(text("DROP TABLE alembic_version"))
        config = alembic.config.Config(attributes={"connection": connection})
        config.set_main_option("script_location", "aenv_scheduler.db:migrations")
        alembic.command.upgrade(config, "2")
        terms = [
            it
            for it in backup[schema.terms]
            if it["state"] != ENDED and it["term"] != listing.parent_term(parent.id)
        ]
        sandboxes = [{name: it[name] for name in it if name != "network"} for it in backup[schema.sandboxes]]
        for table, rows in ((schema.sandboxes, sandboxes), (schema.terms, terms)):
            connection.execute(table.insert(), rows)
        events = [dict(row) for row in backup[schema.events]]
        connection.execute(
            text("INSERT INTO events (sandbox_id, event, position) VALUES (:sandbox_id, :event, 0)"), events
        )

    database = Database(load_settings(scheduler.variables))
    await database.write(go_back)
    await database.close()
    await scheduler.start()
    assert await told(scheduler, metadata={"job": "old"}, only_platform_faults=True) == [
        (parent.id, pb.EVENT_TYPE_ENDED)
    ]
    assert await told(scheduler, types=[pb.EVENT_TYPE_CREATED], limit=1) == [
        (child.id, pb.EVENT_TYPE_CREATED)
    ]
    assert await scheduler.listed(states=[ENDED]) == [parent.id]
    assert await scheduler.listed(parent_id=parent.id) == [child.id]
