"""What a trainer reads in a sandbox's events."""

import asyncio

import pytest

from aenv_core.errors import NotFound, Unavailable
from aenv_core.v1 import sandbox_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import Notice
from aenv_scheduler.db import events
from tests.scheduler.plane import SHORT, on_both


async def test_each_notice_becomes_one_event_wherever_the_sandbox_goes(plane, scheduler, node):
    stream = scheduler.api.WatchEvents(pb.WatchEventsRequest(after=0))
    sandbox = await scheduler.create()
    for kind in (Notice.KIND_DELAYED, Notice.KIND_OOM_KILL, Notice.KIND_OOM_KILL):
        notice = node.notify(sandbox.id, kind)
        await node.report()
        await node.registry.Report(node.build_report(complete=True))
    last = (await scheduler.events(sandbox))[-1]
    assert (last.time, last.detail, last.node_id) == (notice.time, notice.detail, node.id)
    (child,) = await scheduler.fork(sandbox, 1)
    await scheduler.pause(sandbox)
    await scheduler.resume(sandbox)
    node.notify(sandbox.id, Notice.KIND_THRASHING)
    await scheduler.pause(sandbox)

    expected = "created delayed oom_kill oom_kill paused resumed thrashing paused"
    assert await scheduler.story(sandbox) == expected
    assert await scheduler.story(child.sandbox) == "created"
    assert not child.sandbox.status.notices
    watched = [(await anext(stream)).type for _ in range(3)]
    assert watched == [pb.EVENT_TYPE_CREATED, pb.EVENT_TYPE_DELAYED, pb.EVENT_TYPE_OOM_KILL]
    await stream.aclose()


async def test_a_kill_that_overtakes_a_report_keeps_its_notices_before_the_end(scheduler, node):
    sandbox = await scheduler.create()
    node.reporting = False
    await node.report()
    node.notify(sandbox.id, Notice.KIND_STARVED)
    late = node.build_report(complete=False)
    await scheduler.kill(sandbox)
    await node.registry.Report(late)
    assert await scheduler.story(sandbox) == "created starved! ended"


@on_both
async def test_no_number_of_later_events_hides_a_platform_fault(scheduler, node, monkeypatch):
    monkeypatch.setattr(events, "KEPT", 4)
    sandbox = await scheduler.create()
    for kind in (Notice.KIND_STARVED, *[Notice.KIND_OOM_KILL] * 5):
        node.notify(sandbox.id, kind)
        await node.report()
    node.end(sandbox.id, sandbox_pb2.END_REASON_OUT_OF_MEMORY)
    await node.report()
    assert await scheduler.story(sandbox) == "starved! oom_kill oom_kill ended"


async def test_the_events_hold_what_the_node_has_not_reported_yet(scheduler, node):
    starved, broken, gone = [await scheduler.create() for _ in range(3)]
    node.reporting = False
    await node.report()
    node.notify(starved.id, Notice.KIND_STARVED)
    node.end(broken.id, sandbox_pb2.END_REASON_NODE_FAULT)
    del node.copies[gone.id]
    for _ in range(2):
        stories = [await scheduler.story(sandbox) for sandbox in (starved, broken, gone)]
        assert stories == ["created starved!", "created ended!", "created ended!"]
        await node.report()


async def test_a_read_waits_for_a_node_that_is_away_until_it_is_back_or_lost(plane):
    scheduler = await plane.scheduler(**SHORT)
    node = await plane.node()
    sandbox, durable = await scheduler.create(), await plane.durable(scheduler, "work")
    node.before["Describe"] += [Unavailable("the connection broke")] * 3
    assert (await scheduler.story(sandbox), node.before["Describe"]) == ("created", [])
    await node.stop()
    assert await scheduler.story(durable) == "created paused"
    assert await scheduler.story(sandbox) == "created ended!"


async def test_no_clean_list_is_read_while_the_node_cannot_be_asked(scheduler, node):
    clean, starved = await scheduler.create(), await scheduler.create()
    node.notify(starved.id, Notice.KIND_STARVED)
    await node.report()
    await node.stop()
    scheduler.deps.timeouts.verdict = 0.3
    with pytest.raises(Unavailable, match="cannot tell yet"):
        await scheduler.events(clean)
    assert await scheduler.story(starved) == "created starved!"


async def test_a_kill_does_not_hide_a_fault_of_the_node(scheduler, node):
    sandboxes = hiccup, broken, gone, cut_off = [await scheduler.create() for _ in range(4)]
    node.reporting = False
    await node.report()
    node.notify(hiccup.id, Notice.KIND_DELAYED)
    node.before["Kill"].append(Unavailable("the connection broke"))
    await scheduler.kill(hiccup)
    node.end(broken.id, sandbox_pb2.END_REASON_NODE_FAULT)
    del node.copies[gone.id]
    for sandbox in (broken, gone):
        with pytest.raises(NotFound, match="node_"):
            await scheduler.kill(sandbox)
    await node.stop()
    scheduler.deps.timeouts.report = 0.3
    await scheduler.kill(cut_off)
    stories = await asyncio.gather(*map(scheduler.story, sandboxes))
    assert stories == ["created delayed ended", *["created ended!"] * 3]
