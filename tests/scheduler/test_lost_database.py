"""A scheduler whose database is new, or older than what the nodes and the repository hold."""

import asyncio
import time
from unittest.mock import AsyncMock, Mock

import pytest

from aenv_core.errors import NotFound, Unavailable
from aenv_core.v1 import sandbox_pb2, store_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import EgressPolicy, Notice
from aenv_scheduler import recovery, registry, upkeep
from aenv_scheduler.entry import PAUSED, RUNNING
from aenv_scheduler.operations import draining, stream
from tests.framework.waiting import eventually
from tests.scheduler.plane import SHORT, on_both

WEEK = 7 * 86400


@pytest.fixture
async def scheduler(plane):
    return await plane.scheduler(**SHORT)


async def keep(scheduler, sandbox, seconds):
    await scheduler.api.SetRetention(pb.SetRetentionRequest(sandbox_id=sandbox.id, retention_seconds=seconds))


async def resume_on(node, scheduler, sandbox):
    """Resumes a durable sandbox away from its own node."""
    home = pb.NodeId(node_id=(await scheduler.get(sandbox)).node_id)
    await draining.set_draining(scheduler.deps, home.node_id, True)
    assert (await scheduler.resume(sandbox)).sandbox.node_id == node.id
    await scheduler.api.UndrainNode(home)


@on_both
async def test_a_new_database_adopts_what_the_nodes_and_the_repository_hold(plane, scheduler, node):
    running = await scheduler.create(metadata={"job": "7"}, env={"A": "b"})
    local, ending, killed = (
        await scheduler.create(),
        await scheduler.create(),
        await plane.durable(scheduler, ""),
    )
    stored, forgotten = await plane.durable(scheduler, "stored"), await plane.durable(scheduler, "older")
    damaged = await plane.durable(scheduler, "damaged")
    await scheduler.resume(forgotten)
    node.copies[forgotten.id].data = "forgotten"
    await scheduler.pause(forgotten)
    await node.publish(forgotten.id)
    node.notify(running.id, Notice.KIND_STARVED)
    await scheduler.pause(local)
    await node.report()
    del node.copies[forgotten.id]
    alive = [running, local, stored, forgotten, damaged]
    for sandbox in (running, forgotten):
        await keep(scheduler, sandbox, WEEK)
    before = [await scheduler.get(sandbox) for sandbox in alive]
    position = await plane.until_marked(scheduler)

    await scheduler.kill(killed)
    await scheduler.stop()
    for sandbox in (ending, damaged):
        node.end(sandbox.id, sandbox_pb2.END_REASON_NODE_FAULT)
    await plane.replace_database(scheduler)

    assert set(await scheduler.listed()) == {sandbox.id for sandbox in alive}
    assert [await scheduler.get(sandbox) for sandbox in alive] == before
    assert await scheduler.story(running) == "created starved!"
    assert await scheduler.story(ending) == "created ended!"
    assert await scheduler.listed(metadata={"job": "7"}) == [running.id]
    assert (await scheduler.resume(local)).resumed
    for sandbox, data in ((stored, "stored"), (forgotten, "forgotten"), (damaged, "damaged")):
        assert plane.data((await scheduler.resume(sandbox)).sandbox) == data
    assert await scheduler.promised() == 5
    # A watcher goes on from where it was.
    stream = scheduler.api.WatchEvents(pb.WatchEventsRequest(after=position))
    assert (await anext(stream)).position > position
    await stream.aclose()


@on_both
async def test_a_backup_catches_up_and_destroys_nothing(plane, scheduler, node):
    moved, killed, local = [await scheduler.create() for _ in range(3)]
    woken = await plane.durable(scheduler, "older", retention_seconds=60)
    rewritten, deleted = await plane.durable(scheduler, "older"), await plane.durable(scheduler, "")
    gate = node.hold("Start", "after")
    creating = asyncio.create_task(scheduler.create())
    await gate.reached.wait()
    backup = await plane.back_up(scheduler)
    gate.opened.set()

    other, born, new = await plane.node(), await creating, await scheduler.create()
    await scheduler.pause(moved)
    await node.publish(moved.id)
    await node.report()
    for sandbox in (moved, woken, rewritten):
        await resume_on(other, scheduler, sandbox)
        other.copies[sandbox.id].data = "newer"
    await scheduler.pause(rewritten)
    await other.publish(rewritten.id)
    await other.report()
    del other.copies[rewritten.id]
    await scheduler.api.SetEgress(
        pb.SetEgressRequest(sandbox_id=local.id, egress=EgressPolicy(deny_all=True))
    )
    await scheduler.kill(killed)
    await scheduler.kill(deleted)
    alive = [moved, local, woken, rewritten, born, new]
    before = [await scheduler.get(sandbox) for sandbox in alive]
    await eventually(lambda: moved.id not in node.copies, "the old copy is dropped")
    await plane.until_marked(scheduler)

    # The node that has them now reports after the one that lacks them.
    other.reporting = False
    await plane.replace_database(scheduler, backup)
    resuming = asyncio.create_task(scheduler.resume(woken, timeout_seconds=0))
    await scheduler.until_alive(node)
    await node.report()
    other.reporting = True

    assert not (await resuming).resumed
    # A resume need not wait for this if its sandbox is known to run. Upkeep does.
    await scheduler.deps.directory.until_trusted()
    await upkeep.process_due(scheduler.deps, time.time() + 3600)
    assert [await scheduler.get(sandbox) for sandbox in alive] == before
    for sandbox in (killed, deleted):
        await scheduler.ending(sandbox)
    for sandbox in (moved, woken, rewritten):
        assert plane.data((await scheduler.resume(sandbox)).sandbox) == "newer"
    assert len(node.running()) + len(other.running()) == await scheduler.promised() == len(alive)


async def test_a_backup_of_a_moment_ago_keeps_the_sandbox_whose_create_it_shows_as_under_way(plane):
    scheduler, node = await plane.scheduler(), await plane.node()
    gate = node.hold("Start", "after")
    creating = asyncio.create_task(scheduler.create())
    await gate.reached.wait()
    await scheduler.deps.claims.renew()
    backup = await plane.back_up(scheduler)
    gate.opened.set()
    born, later = await creating, await scheduler.create()
    await plane.until_marked(scheduler)

    await plane.replace_database(scheduler, backup)

    assert set(await scheduler.listed()) == {born.id, later.id}


@pytest.mark.parametrize("restored", [False, True])
async def test_what_ended_or_moved_behind_a_partition_does_not_come_back(plane, scheduler, node, restored):
    lost, killed = await scheduler.create(), await scheduler.create()
    moved, moved_and_killed, staying = [await plane.durable(scheduler, "older") for _ in range(3)]
    backup = await plane.back_up(scheduler) if restored else None
    await node.stop()
    other = await plane.node()
    scheduler.deps.timeouts.report = 0.1
    await scheduler.kill(killed)
    await scheduler.ending(lost)
    for sandbox in (moved, moved_and_killed):
        assert (await scheduler.resume(sandbox)).sandbox.node_id == other.id
    await scheduler.kill(moved_and_killed)
    # The node still reaches the store, where its sandboxes expire into.
    node.pause(lost.id)
    await node.publish(lost.id)
    await plane.until_marked(scheduler)

    await plane.replace_database(scheduler, backup)
    assert (await scheduler.resume(moved)).sandbox.node_id == other.id
    await node.start()

    await eventually(lambda: node.copies.keys() <= {staying.id}, "the node has dropped its stale copies")

    async def settled():
        return set(await scheduler.listed()) == {moved.id, staying.id}

    await eventually(settled, "just those two are left")
    assert plane.data((await scheduler.resume(staying)).sandbox) == "older"
    assert await scheduler.promised() == 2


async def test_a_node_that_reports_after_the_wait_keeps_its_sandboxes(plane, scheduler, node):
    resumed, paused = await plane.durable(scheduler, "older"), await plane.durable(scheduler, "paused")
    await scheduler.resume(resumed)
    node.copies[resumed.id].data = "newer"
    await plane.until_refs("paused/", [f"paused/{paused.id}/1"])
    await plane.until_marked(scheduler)
    await node.stop()
    await plane.replace_database(scheduler)
    other = await plane.node()

    assert plane.data((await scheduler.resume(paused)).sandbox) == "paused"
    with pytest.raises(NotFound):
        await scheduler.resume(resumed)
    await node.start()
    assert plane.data((await scheduler.resume(resumed)).sandbox) == "newer"
    assert (node.copies.keys(), other.running()) == ({resumed.id}, {paused.id})


async def test_nothing_is_given_up_while_the_store_cannot_say_how_old_the_database_is(plane, scheduler, node):
    sandbox = await plane.durable(scheduler, "older", retention_seconds=1000)
    backup = await plane.back_up(scheduler)
    await scheduler.resume(sandbox)
    await plane.until_marked(scheduler)
    await plane.stop_store()
    await plane.replace_database(scheduler, backup)
    scheduler.deps.timeouts.verdict = 0.5
    with pytest.raises(Unavailable, match="still checking"):
        await scheduler.resume(sandbox)
    with pytest.raises(Unavailable, match="still checking"):
        await scheduler.listed()
    assert (await scheduler.get(sandbox)).status.state == PAUSED
    await plane.start_store()
    await scheduler.until_status(sandbox, lambda status: status.state == RUNNING, "it is known to run")
    assert [start.sandbox.status.epoch for start in node.calls["Start"]] == [1, 2]


@pytest.mark.parametrize("database", ["postgresql"])
async def test_replicas_recover_together_and_a_restart_does_not_cut_it_short(plane, scheduler, node):
    second = await plane.scheduler(**SHORT)
    other = await plane.node(second)
    sandboxes = [await plane.durable(scheduler, "work"), *[await second.create() for _ in range(12)]]
    assert other.copies
    del plane.nodes[sandboxes[0].node_id].copies[sandboxes[0].id]
    await plane.until_marked(scheduler)
    await second.stop()
    await plane.replace_database(scheduler)
    await scheduler.until_alive(node)
    await scheduler.stop()
    await asyncio.gather(scheduler.start(), second.start())
    for replica in (scheduler, second):
        assert [(await replica.get(one)).access_token for one in sandboxes] == [
            one.access_token for one in sandboxes
        ]
    assert plane.data((await second.resume(sandboxes[0])).sandbox) == "work"
    assert await scheduler.promised() == 13


async def test_a_database_whose_first_events_have_no_position_yet_is_not_taken_for_new(plane, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(stream, "sequence", AsyncMock())
        scheduler = await plane.scheduler()
        await plane.node()
        paused = await plane.durable(scheduler, "a")
        await scheduler.stop()
    monkeypatch.setattr(recovery.Recovery, "begin", begin := Mock())
    await scheduler.start()
    assert await scheduler.listed() == [paused.id]
    begin.assert_not_called()


async def test_a_paused_state_that_describes_no_sandbox_is_left_alone(plane, scheduler, node):
    sandbox = await plane.durable(scheduler, "work")
    ref = store_pb2.Ref(name="paused/ofanearlierrelease/1", manifest=sandbox.status.durable_manifest)
    await plane.store.PutRef(store_pb2.PutRefRequest(ref=ref))
    await plane.until_marked(scheduler)
    await plane.replace_database(scheduler)
    await scheduler.resume(sandbox)
    await plane.until_refs("paused/", [ref.name])
    assert await scheduler.listed() == [sandbox.id]


async def test_a_start_that_arrives_after_its_create_has_failed_is_not_adopted(plane, scheduler, node):
    node.before["Start"].append(Unavailable("the connection broke"))
    with pytest.raises(Unavailable):
        await scheduler.create()
    await scheduler.deps.fleet.tick()
    await node.report()
    await node.Start(node.calls["Start"][0], None)
    await eventually(lambda: not node.copies, "the node has dropped it")
    assert await scheduler.listed() == []

    await scheduler.deps.sandbox_refs.forget_stale(time.time() + WEEK)
    assert len(await plane.refs("stale/")) == 1
    await scheduler.deps.sandbox_refs.forget_stale(time.time() + 5 * WEEK)
    assert await plane.refs("stale/") == []


async def test_a_resume_that_was_given_up_leaves_the_durable_state_in_force(plane, scheduler, node):
    sandbox, cut_off = await plane.durable(scheduler, "kept"), await plane.node()
    await draining.set_draining(scheduler.deps, node.id, True)
    cut_off.reporting = False
    cut_off.after["Start"].append(Unavailable("the connection broke"))
    with pytest.raises(Unavailable):
        await scheduler.resume(sandbox)
    await eventually(lambda: plane.refs("stale/"), "the resume is given up")
    cut_off.copies[sandbox.id].data = "void"
    cut_off.pause(sandbox.id)
    await cut_off.publish(sandbox.id)
    del node.copies[sandbox.id]
    await plane.replace_database(scheduler)

    resumed = (await scheduler.resume(sandbox)).sandbox
    assert (resumed.status.epoch, plane.data(resumed)) == (3, "kept")
    cut_off.reporting = True
    await eventually(lambda: not cut_off.copies, "the other copy is dropped")
    await plane.until_refs("paused/", [])


@pytest.mark.parametrize("patience", [None, 0.3])
async def test_an_adoption_may_outlast_the_nodes_patience_and_its_timeout(
    plane, scheduler, node, monkeypatch, patience
):
    sandboxes = [await scheduler.create() for _ in range(6)]
    await plane.until_marked(scheduler)
    monkeypatch.setattr(registry, "_BATCH", 1)
    node.patience = patience
    node.before["Describe"] += [lambda: asyncio.sleep(SHORT["node_timeout_seconds"] / 4)] * 12
    await plane.replace_database(scheduler)
    await eventually(lambda: scheduler.deps.directory.trusted, "it has recovered")
    assert len(node.before.pop("Describe")) == 6
    assert {await scheduler.story(sandbox) for sandbox in sandboxes} == {"created"}
