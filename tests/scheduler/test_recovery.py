import asyncio

import pytest

from aenv_core.errors import AenvError, AlreadyExists, NotFound, Unavailable
from aenv_core.v1 import sandbox_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.nodelet_pb2 import NodeReport
from aenv_scheduler.entry import PAUSED, RUNNING
from tests.framework.waiting import eventually
from tests.scheduler.plane import SHORT, on_both


async def settled(scheduler, node, running):
    async def holds():
        return node.running() == running and await scheduler.promised() == len(running)

    await eventually(holds, f"just {running} run and are counted")


@on_both
async def test_a_lost_node_loses_all_but_the_durable_and_cannot_bring_back_a_copy(plane):
    scheduler = await plane.scheduler(**SHORT)
    lost = await plane.node()
    running, local = await scheduler.create(), await scheduler.create()
    await scheduler.pause(local)
    moving, staying = await plane.durable(scheduler, "moves"), await plane.durable(scheduler, "stays")
    ran_on = await plane.durable(scheduler, "older state")
    await scheduler.resume(ran_on)
    # A resume is under way when the node vanishes: it has started there, and no reply ever comes.
    lost.reporting = False
    await lost.report()
    gate = lost.hold("Start", "after")
    resuming = asyncio.create_task(scheduler.resume(moving))
    await gate.reached.wait()
    other = await plane.node()

    moved = (await resuming).sandbox
    assert (moved.node_id, plane.data(moved)) == (other.id, "moves")
    for sandbox in (running, local, ran_on):
        ending = await scheduler.ending(sandbox)
        assert (ending.reason, ending.platform_fault) == (sandbox_pb2.END_REASON_NODE_LOST, True)
    assert set(await scheduler.listed()) == {moving.id, staying.id}
    assert not (await scheduler.api.GetLogs(sandbox_pb2.GetLogsRequest(sandbox_id=staying.id))).entries

    lost.reporting = True
    await eventually(lambda: list(lost.copies) == [staying.id], "the node has dropped its stale copies")
    assert await scheduler.get(moved) == moved
    assert plane.data((await scheduler.resume(staying)).sandbox) == "stays"


async def test_time_in_which_the_scheduler_is_down_does_not_count_against_a_node(plane):
    scheduler = await plane.scheduler(**SHORT)
    node = await plane.node()
    running, paused = await scheduler.create(), await scheduler.create()
    await scheduler.pause(paused)
    await scheduler.stop()
    await node.stop()
    await asyncio.sleep(SHORT["node_timeout_seconds"] + 0.2)  # the time that must not count
    await scheduler.start()
    await scheduler.deps.fleet.tick()
    assert not scheduler.deps.fleet.nodes[node.id].row.lost
    await node.start()
    assert (await scheduler.get(running)).traffic_address == node.info.traffic_address
    assert (await scheduler.resume(paused)).resumed


async def test_what_a_restarted_node_lacks_is_lost_unless_it_is_durable(plane, scheduler, node):
    kept, gone, durable = (
        await scheduler.create(),
        await scheduler.create(),
        await plane.durable(scheduler, "work"),
    )
    await node.stop()
    del node.copies[gone.id], node.copies[durable.id]
    await node.start()
    assert (await scheduler.ending(gone)).reason == sandbox_pb2.END_REASON_NODE_LOST
    assert (await scheduler.get(kept)).status.state == RUNNING
    assert plane.data((await scheduler.resume(durable)).sandbox) == "work"


async def test_a_complete_report_that_is_older_than_a_sandbox_does_not_lose_it(scheduler, node):
    report = node.build_report(complete=True)
    sandbox = await scheduler.create()
    await node.registry.Report(report)
    assert await scheduler.get(sandbox) == sandbox


async def test_a_second_host_cannot_take_a_live_nodes_id(scheduler, node):
    sandbox = await scheduler.create()
    twin = NodeReport(node=node.info, complete=True)
    twin.node.instance_id, twin.node.address = "another", "127.0.0.2:1"
    with pytest.raises(AlreadyExists, match=r"its own node\.id"):
        await node.registry.Report(twin)
    assert await scheduler.get(sandbox) == sandbox


async def test_a_create_whose_reply_is_lost_makes_one_sandbox(plane, scheduler):
    first, second = await plane.node(), await plane.node()
    first.reporting = False
    first.after["Start"].append(Unavailable("the connection broke"))
    sandbox = await scheduler.create()
    assert sandbox.node_id == second.id
    first.reporting = True
    await eventually(lambda: not first.copies, "the first try is dropped")
    await settled(scheduler, second, {sandbox.id})


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_resume_whose_fate_is_unknown_goes_to_no_other_node_until_it_is_known(
    plane, scheduler, node, when
):
    sandbox = await plane.durable(scheduler, "work")
    other = await plane.node()
    node.reporting = False
    await node.report()
    getattr(node, when)["Start"] += [Unavailable("the connection broke")] * 2
    for _ in range(2):
        with pytest.raises(Unavailable):
            await scheduler.resume(sandbox)
    assert ([start.sandbox.status.epoch for start in node.calls["Start"]], other.calls) == ([1, 2, 2], {})

    node.reporting = True
    if when == "before":
        await scheduler.until_status(
            sandbox, lambda now: now.state == PAUSED and now.durable_manifest, "it is whole"
        )
    else:
        await scheduler.until_status(sandbox, lambda now: now.state == RUNNING, "it is known to run")
    assert plane.data((await scheduler.resume(sandbox)).sandbox) == "work"
    assert await scheduler.promised() == 1


async def test_a_kill_holds_while_the_node_cannot_be_reached_or_is_resuming(scheduler, node):
    cut_off, resuming = await scheduler.create(), await scheduler.create()
    node.before["Kill"] += [Unavailable("the connection broke")] * 2
    await scheduler.kill(cut_off)
    await scheduler.pause(resuming)
    gate = node.hold("Start")
    resume = asyncio.create_task(scheduler.resume(resuming))
    await gate.reached.wait()
    await scheduler.kill(resuming)
    gate.opened.set()
    with pytest.raises(NotFound, match="killed"):
        await resume
    await eventually(lambda: not node.copies, "the node has dropped both")
    assert await scheduler.promised() == 0


@pytest.mark.parametrize("report_comes_first", [False, True])
async def test_a_kill_whose_reply_is_lost_succeeds(scheduler, node, report_comes_first):
    async def lose_reply():
        if report_comes_first:
            await node.report()
        raise Unavailable("the connection broke")

    sandbox = await scheduler.create()
    node.reporting = False
    await node.report()
    node.after["Kill"].append(lose_reply)
    await scheduler.kill(sandbox)
    assert await scheduler.story(sandbox) == "created ended"
    with pytest.raises(NotFound, match="killed"):
        await scheduler.kill(sandbox)


async def test_a_failed_start_leaves_nothing(scheduler, node):
    node.before["restore"].append(AenvError("envd did not answer"))
    with pytest.raises(AenvError, match="envd did not answer"):
        await scheduler.create()
    assert (await scheduler.listed(), await scheduler.promised()) == ([], 0)


async def test_a_caller_that_hangs_up_leaks_nothing(plane, scheduler, node):
    parent = await scheduler.create()
    calls = {
        "Start": scheduler.create(),
        "Fork": scheduler.fork(parent, 3),
        "Capture": scheduler.snapshot(parent),
    }
    for method, call in calls.items():
        gate = node.hold(method, "after")
        task = asyncio.create_task(call)
        await gate.reached.wait()
        task.cancel()
        await asyncio.wait([task])
        assert await scheduler.listed() == [parent.id]  # on the same connection, so after the hang-up
        gate.opened.set()
        await settled(scheduler, node, {parent.id})
    await eventually(lambda: not scheduler.deps.claims._held, "the snapshot is over")
    assert await plane.refs("snapshots/") == []


@on_both
async def test_a_scheduler_killed_halfway_leaks_nothing_and_leaves_nothing_starting(plane):
    scheduler = await plane.scheduler(killable=True, **SHORT)
    node = await plane.node()
    parent = await scheduler.create()
    not_begun, begun = await plane.durable(scheduler, "a"), await plane.durable(scheduler, "b")
    tasks = []
    for method, when, call in [
        ("Start", "before", scheduler.create()),
        ("Start", "after", scheduler.create()),
        ("Start", "after", scheduler.create(key="k")),
        ("Fork", "after", scheduler.fork(parent, 3)),
        ("Start", "before", scheduler.resume(not_begun)),
        ("Start", "after", scheduler.resume(begun)),
    ]:
        gate = node.hold(method, when)
        tasks.append(asyncio.create_task(call))
        await gate.reached.wait()
    await scheduler.stop()
    assert {type(error) for error in await asyncio.gather(*tasks, return_exceptions=True)} == {Unavailable}

    await scheduler.start()
    again = await scheduler.create(key="k")
    await settled(scheduler, node, {parent.id, begun.id, again.id})
    assert set(await scheduler.listed()) == {parent.id, begun.id, not_begun.id, again.id}
    assert plane.data((await scheduler.resume(not_begun)).sandbox) == "a"


@on_both
async def test_a_request_with_a_key_is_done_once(plane, scheduler, node):
    node.before["restore"].append(AenvError("envd did not answer"))
    with pytest.raises(AenvError):
        await scheduler.create(key="c")
    gate = node.hold("Start")
    hanging_up = asyncio.create_task(scheduler.create(key="c"))
    await gate.reached.wait()
    hanging_up.cancel()
    retries = asyncio.gather(*(scheduler.create(key="c") for _ in range(4)))
    gate.opened.set()
    sandbox, *others = await retries
    assert (others, node.running()) == ([sandbox] * 3, {sandbox.id})

    for call in (
        lambda: scheduler.fork(sandbox, 2, idempotency_key="f"),
        lambda: scheduler.snapshot(sandbox, idempotency_key="s"),
    ):
        one, two = await asyncio.gather(call(), call())
        assert one == two == await call()
    assert [len(node.calls[method]) for method in ("Start", "Fork", "Capture")] == [2, 1, 1]
    for other in (scheduler.create(key="c", timeout=5), scheduler.create(key="f")):
        with pytest.raises(AlreadyExists, match="a different request"):
            await other
    assert len((await scheduler.api.ListSnapshots(pb.ListSnapshotsRequest())).snapshots) == 1
