import asyncio
import math
from collections import Counter

import pytest

from aenv_core import rpc
from aenv_core.errors import NoCapacity, Unavailable, WrongState
from aenv_core.v1.sandbox_pb2 import Resources, RuntimeInfo
from aenv_core.v1.scheduler_pb2 import RollbackSandboxRequest
from aenv_scheduler.entry import PAUSED
from tests.framework.waiting import eventually


def queued(scheduler, count):
    return eventually(lambda: len(scheduler.deps.admission._waiting) == count, f"{count} requests wait")


async def test_a_templates_sandboxes_gather_and_then_spread(plane, scheduler):
    await plane.node(), await plane.node()
    placed = [(await scheduler.create()).node_id for _ in range(24)]
    assert len(set(placed[:4])) == 1
    assert Counter(placed) == {"node-1": 12, "node-2": 12}


async def test_a_burst_never_overfills_a_node_and_the_rest_is_told_the_limit(plane):
    scheduler = await plane.scheduler(queue_seconds=0.2)
    nodes = [await plane.node(sandboxes=5), await plane.node(sandboxes=3)]
    results = await asyncio.gather(*(scheduler.create() for _ in range(20)), return_exceptions=True)
    assert [len(node.calls["Start"]) for node in nodes] == [5, 3]
    refusals = [str(result) for result in results if isinstance(result, NoCapacity)]
    assert len(refusals) == 12
    assert all("limit of 5 sandboxes (node.max_sandboxes)" in refusal for refusal in refusals)


async def test_waiting_creates_get_room_in_turn_and_one_that_hung_up_gets_none(plane):
    scheduler = await plane.scheduler(queue_seconds=100)
    node = await plane.node(sandboxes=1)
    first = await scheduler.create()
    waiting = []
    for count in (1, 2, 3):
        waiting.append(asyncio.create_task(scheduler.create()))
        await queued(scheduler, count)
    waiting[0].cancel()
    await queued(scheduler, 2)
    await scheduler.kill(first)
    await scheduler.pause(await waiting[1])
    assert {(await waiting[2]).id} == node.running()
    assert len(node.calls["Start"]) == 3


async def test_what_no_node_could_hold_is_refused_without_a_wait(plane):
    scheduler = await plane.scheduler(queue_seconds=3600)
    await plane.node(memory_mib=1024)
    with pytest.raises(NoCapacity, match=r"even when empty, .* 1024 MiB of memory"):
        await scheduler.create(resources=Resources(memory_mib=2048))


async def test_the_node_has_the_last_word_and_the_next_is_tried(plane):
    scheduler = await plane.scheduler(queue_seconds=0)
    with pytest.raises(Unavailable, match="no node is up"):
        await scheduler.create()
    full, roomy = await plane.node(), await plane.node()
    full.room, roomy.room = 0, 1
    sandbox = await scheduler.create()
    assert (sandbox.node_id, len(full.calls["Start"])) == (roomy.id, 1)
    with pytest.raises(NoCapacity, match="node-2 is out of room"):
        await scheduler.create()
    assert (await scheduler.listed(), await scheduler.promised()) == ([sandbox.id], 1)


async def test_only_a_durable_sandbox_moves_and_its_old_copy_is_dropped(plane):
    scheduler = await plane.scheduler(queue_seconds=0)
    home = await plane.node()
    sandbox = await scheduler.create()
    home.copies[sandbox.id].data = "work"
    await scheduler.pause(sandbox)
    other = await plane.node()
    home.room = 0
    with pytest.raises(NoCapacity, match="node-1 is out of room"):
        await scheduler.resume(sandbox)
    assert ((await scheduler.get(sandbox)).status.state, other.calls) == (PAUSED, {})

    await home.publish(sandbox.id)  # under the epoch before the refused resume
    await scheduler.until_status(sandbox, lambda status: status.durable_manifest, "it is durable")
    moved = (await scheduler.resume(sandbox)).sandbox
    assert (moved.node_id, moved.traffic_address, plane.data(moved)) == (
        other.id,
        other.info.traffic_address,
        "work",
    )
    await eventually(lambda: not home.copies, "the old node has dropped its copy")


async def test_saved_memory_needs_its_runtime_and_the_error_names_both(plane, scheduler, node):
    sandbox = await plane.durable(scheduler, "work")
    snapshot = await scheduler.snapshot(await scheduler.create())
    await node.stop()
    node.info.runtime.CopyFrom(RuntimeInfo(name="fake", version="2.0", cpu="x"))
    await node.start()
    for start in (scheduler.resume(sandbox), scheduler.create(snapshot.id)):
        with pytest.raises(WrongState, match=r"needs fake 1\.0 on x, and the nodes have fake 2\.0 on x"):
            await start
    assert plane.data((await scheduler.resume(sandbox, reboot=True)).sandbox) == "work"
    old = await plane.node()
    assert (await scheduler.create(snapshot.id)).node_id == old.id


def cpu(name, *features, version="1.0", keeps=()):
    facts = {"cpu_traits": ["vendor"], "cpu_features": features, "other_versions": keeps}
    return RuntimeInfo(name="fake", version=version, cpu=name, **facts)


async def test_saved_memory_goes_to_a_node_with_all_its_features_that_keeps_its_release(plane, scheduler):
    first = await plane.node(runtime=cpu("first", 0b0110))
    sandbox = await plane.durable(scheduler, "work")
    await first.stop()
    first.info.runtime.CopyFrom(cpu("lesser", 0b1010))
    await first.start()
    await plane.node(runtime=cpu("upgraded", 0b0110, version="2.0"))
    with pytest.raises(WrongState, match=r"on lesser \(which lacks the features 0x4 of 1\.0\.ecx\) and"):
        await scheduler.resume(sandbox)

    fitting = await plane.node(runtime=cpu("greater", 0b1111, 0b1, version="2.0", keeps=["1.0"]))

    resumed = (await scheduler.resume(sandbox)).sandbox
    assert (resumed.node_id, plane.data(resumed)) == (fitting.id, "work")


@pytest.mark.parametrize("supply", ["memory_used_percent", "disk_used_percent"])
async def test_a_node_that_is_really_short_is_passed_over_whatever_it_has_promised(plane, scheduler, supply):
    strained, other = await plane.node(), await plane.node()
    assert (await scheduler.create()).node_id == strained.id
    setattr(strained.info, supply, 90)
    await strained.report()
    assert {(await scheduler.create()).node_id for _ in range(10)} == {other.id}


async def test_a_node_that_is_short_comes_last_but_is_tried(plane, scheduler):
    short, other = await plane.node(), await plane.node(sandboxes=2)
    short.info.shortage = "its disk is nearly full"
    await short.report()
    assert [(await scheduler.create()).node_id for _ in range(3)] == [other.id, other.id, short.id]


async def test_a_node_that_has_waited_in_vain_for_memory_leaves_each_sandbox_as_it_was(plane):
    scheduler = await plane.scheduler(queue_seconds=0)
    node = await plane.node()
    running, local = await scheduler.create(), await scheduler.create()
    await scheduler.pause(local)
    durable = await plane.durable(scheduler, "work")
    for method, call in [
        ("Pause", scheduler.pause(running)),
        ("Capture", scheduler.snapshot(running)),
        ("Capture", scheduler.fork(running, 2, spread=True)),
        ("Fork", scheduler.fork(running, 2)),
        (
            "Rollback",
            scheduler.api.RollbackSandbox(RollbackSandboxRequest(sandbox_id=running.id, snapshot="base")),
        ),
        # These fail once the node has entered the new epoch.
        ("restore", scheduler.resume(local)),
        ("restore", scheduler.resume(durable)),
        ("restore", scheduler.create()),
    ]:
        node.before[method].append(NoCapacity("no memory came free"))
        scheduler.deps.fleet.nodes[node.id].refused_at = -math.inf
        with pytest.raises(NoCapacity, match="no memory came free"):
            await call
        assert not node.before[method]
    node.before["restore"].append(NoCapacity("no memory came free"))
    refused, born = await scheduler.fork(running, 2)
    assert isinstance(rpc.from_failure(refused.failure), NoCapacity)

    stories = [await scheduler.story(one) for one in (running, local, durable, born.sandbox)]
    assert stories == ["created", "created paused", "created paused", "created"]
    assert (len(await scheduler.listed()), await scheduler.promised()) == (4, 2)
    await scheduler.kill(running)
    assert (await scheduler.resume(local)).resumed
    assert plane.data((await scheduler.resume(durable)).sandbox) == "work"
