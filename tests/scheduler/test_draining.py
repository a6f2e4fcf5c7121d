import asyncio
import time

import pytest

from aenv_core.errors import AenvError, NotFound, Unavailable, WrongState
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_scheduler.entry import PAUSED, RUNNING
from tests.framework.waiting import eventually
from tests.scheduler.plane import SHORT, on_both


@pytest.fixture
async def scheduler(plane):
    return await plane.scheduler(queue_seconds=0, node_timeout_seconds=5)


def drain(scheduler, node):
    return asyncio.create_task(scheduler.api.DrainNode(pb.NodeId(node_id=node.id)))


async def busy(scheduler, node, **options):
    sandbox = await scheduler.create(**options)
    node.copies[sandbox.id].data, node.publishing = sandbox.id, True
    return sandbox


@on_both
async def test_a_drain_moves_what_runs_with_its_id_data_and_deadline(plane, scheduler, node):
    running = [await busy(scheduler, node, timeout=5000) for _ in range(6)]
    await scheduler.pause(paused := await busy(scheduler, node))
    other = await plane.node()

    drained = await drain(scheduler, node)

    assert (drained.draining, drained.running_count, node.running()) == (True, 0, set())
    for sandbox in running:
        now = await scheduler.get(sandbox)
        assert (now.node_id, now.status.state, plane.data(now)) == (other.id, RUNNING, sandbox.id)
        assert 4900 < now.status.deadline.seconds - time.time() <= 5001
    assert (await scheduler.get(paused)).status.durable_manifest
    await node.stop()
    await node.start()
    assert (await scheduler.resume(paused)).sandbox.node_id == other.id
    assert (await scheduler.create()).node_id == other.id
    assert not (await scheduler.api.UndrainNode(pb.NodeId(node_id=node.id))).draining
    other.room = 0
    assert (await scheduler.create()).node_id == node.id
    for unknown in ("", "node-9", "\0"):
        with pytest.raises(NotFound):
            await scheduler.api.DrainNode(pb.NodeId(node_id=unknown))


async def test_callers_wait_for_a_move_and_never_find_the_sandbox_paused(plane, scheduler, node):
    sandbox, other = await busy(scheduler, node), await plane.node()
    gate, draining = other.hold("Start"), drain(scheduler, node)
    await gate.reached.wait()
    calls = asyncio.gather(scheduler.get(sandbox), scheduler.fork(sandbox, 1), scheduler.resume(sandbox))
    await eventually(lambda: sandbox.id in scheduler.deps.directory._changes, "they wait")
    gate.opened.set()
    found, children, resumed = await calls
    await draining
    assert (found.status.state, children[0].sandbox.node_id, resumed.resumed) == (RUNNING, other.id, False)


async def test_what_its_owner_pauses_during_a_drain_stays_paused(plane, scheduler, node):
    sandbox, _ = await busy(scheduler, node), await plane.node()
    gate, draining = node.hold("Pause"), drain(scheduler, node)
    await gate.reached.wait()
    node.pause(sandbox.id)
    gate.opened.set()
    await draining
    assert (await scheduler.get(sandbox)).status.state == PAUSED


@pytest.mark.parametrize("obstacle", ["no other node", "a full node", "the store", "a failed restore"])
async def test_what_cannot_move_goes_on_running_and_the_drain_says_why(plane, scheduler, node, obstacle):
    sandbox, cause = await busy(scheduler, node), "could not be resumed on another node"
    if obstacle == "no other node":
        cause = "is up that is not draining"
    elif obstacle == "a full node":
        (await plane.node()).room = 0
    elif obstacle == "a failed restore":
        (await plane.node()).before["restore"].append(AenvError("CRIU failed"))
    else:
        await plane.node()
        node.before["Capture"].append(AenvError(cause := "cannot store a snapshot"))

    with pytest.raises(WrongState, match=f"1 of its sandboxes and networks did not move.*{cause}"):
        await drain(scheduler, node)

    now = await scheduler.get(sandbox)
    assert (now.node_id, now.status.state, plane.data(now)) == (node.id, RUNNING, sandbox.id)


async def test_a_move_that_finds_no_memory_anywhere_waits_for_some(plane):
    scheduler = await plane.scheduler(queue_seconds=0)
    node = await plane.node()
    sandbox, other = await busy(scheduler, node), await plane.node()
    node.room = other.room = 0
    draining = drain(scheduler, node)
    await eventually(lambda: len(node.calls["Start"]) > 1, "its own node has refused it too")
    other.room = 1
    await draining
    now = await scheduler.get(sandbox)
    assert (now.node_id, now.status.state, plane.data(now)) == (other.id, RUNNING, sandbox.id)


async def test_a_move_whose_pause_was_not_answered_is_finished_later(plane, scheduler, node):
    sandbox, other = await busy(scheduler, node), await plane.node()
    node.after["Pause"].append(Unavailable("the connection broke"))
    with pytest.raises(WrongState, match="the connection broke"):
        await drain(scheduler, node)
    now = await scheduler.get(sandbox)
    assert (now.node_id, now.status.state, plane.data(now)) == (other.id, RUNNING, sandbox.id)


async def test_a_move_whose_scheduler_is_killed_is_finished_by_another(plane):
    survivor, doomed = await plane.scheduler(**SHORT), await plane.scheduler(killable=True, **SHORT)
    node = await plane.node()
    sandbox, other = await busy(survivor, node), await plane.node()
    await doomed.until_alive(other)
    gate, draining = node.hold("Pause", "after"), drain(doomed, node)
    await gate.reached.wait()
    await doomed.stop()
    with pytest.raises(Unavailable):
        await draining
    now = await survivor.get(sandbox)
    assert (now.node_id, now.status.state, plane.data(now)) == (other.id, RUNNING, sandbox.id)
