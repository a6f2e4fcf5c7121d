import asyncio
import time

import grpc
import pytest
from google.protobuf.empty_pb2 import Empty
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from sqlalchemy import select

from aenv_core.errors import AenvError, InvalidArgument, NotFound, Unauthenticated, WrongState
from aenv_core.rpc import Connection
from aenv_core.v1 import sandbox_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import EgressPolicy, Resources, Sandbox
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_scheduler import upkeep
from aenv_scheduler.db.schema import prunings
from aenv_scheduler.entry import PAUSED, RUNNING
from tests.framework.waiting import eventually
from tests.scheduler.plane import TOKEN, on_both

STORY = [pb.EVENT_TYPE_CREATED, pb.EVENT_TYPE_PAUSED, pb.EVENT_TYPE_RESUMED, pb.EVENT_TYPE_ENDED]


@on_both
async def test_a_sandbox_is_created_paused_resumed_and_killed(scheduler, node):
    sandbox = await scheduler.create(metadata={"task": "7"}, env={"A": "é"})
    assert sandbox.spec.resources == Resources(cpu_count=1, memory_mib=512, disk_mib=8192)
    assert (sandbox.spec.on_expiry, sandbox.spec.retention_seconds) == (sandbox_pb2.EXPIRY_PAUSE, 30 * 86400)
    assert (sandbox.template_id, sandbox.traffic_address) == ("b1", node.info.traffic_address)
    assert sandbox.status.deadline.seconds - sandbox.status.started_at.seconds == 300
    assert await scheduler.get(sandbox) == sandbox
    assert (await scheduler.nodes())[node.id].promised.memory_mib == 512

    paused = await scheduler.pause(sandbox)
    assert paused.expires_at.seconds == paused.status.stopped_at.seconds + 30 * 86400
    assert await scheduler.promised() == 0
    with pytest.raises(WrongState, match="it is paused"):
        await scheduler.pause(sandbox)

    reply = await scheduler.resume(sandbox, on_expiry=sandbox_pb2.EXPIRY_KILL)
    assert (reply.resumed, reply.sandbox.status.state, reply.sandbox.status.epoch) == (True, RUNNING, 2)
    assert reply.sandbox.access_token == sandbox.access_token
    assert not reply.sandbox.HasField("expires_at")
    assert node.copies[sandbox.id].spec.on_expiry == sandbox_pb2.EXPIRY_KILL
    with pytest.raises(WrongState, match="already running"):
        await scheduler.resume(sandbox, must_be_paused=True)

    await scheduler.kill(sandbox)
    for call in (scheduler.get, scheduler.kill, scheduler.pause, scheduler.resume):
        with pytest.raises(NotFound, match=r"has ended \(killed\)"):
            await call(sandbox)
    assert [event.type for event in await scheduler.events(sandbox)] == STORY
    assert (await scheduler.listed(), await scheduler.promised(), node.running()) == ([], 0, set())


async def test_bad_requests_are_refused_by_cause_and_reach_no_node(scheduler, node):
    for options, cause in [
        ({"template": ""}, "is not a name"),
        ({"template": "../../layout"}, "is not an image's name"),
        ({"timeout": 366 * 86400}, "the timeout is"),
        ({"metadata": {str(n): "" for n in range(257)}}, "257 pairs"),
        ({"metadata": {"": "x"}}, "metadata key"),
        ({"metadata": {"k": "é" * 32768}}, "metadata takes 65537 bytes"),
        ({"env": {"A=secret": "x"}}, "name 'A=' is"),
        ({"env": {"A": "x\0"}}, "holds a NUL"),
        ({"env": {"A": "x" * (128 << 10)}}, "takes more than"),
        ({"env": {f"V{n}": "x" * 100_000 for n in range(6)}}, "environment takes"),
        ({"env": {f"V{n}": "" for n in range(4097)}}, "4097 variables"),
        ({"resources": Resources(cpu_count=33)}, "CPU count is 33, and the most is 32"),
        ({"resources": Resources(memory_mib=63)}, "memory is 63"),
        ({"resources": Resources(disk_mib=2 << 20)}, "the disk is 2097152 MiB, and the most"),
        ({"retention_seconds": 0}, "retention"),
        ({"on_expiry": 9}, "expiry"),
        ({"request_host": "a\r\nX: y"}, "request host"),
        ({"egress": EgressPolicy(deny=["not an address"])}, "not an address"),
        ({"key": "k" * 256}, "idempotency key"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            await scheduler.create(**options)
    for name in ("nothing", "base:v2"):
        with pytest.raises(NotFound, match=f"{name} was not found"):
            await scheduler.create(name)
    assert not node.calls
    sandbox = await scheduler.create(metadata={"k": "x" * 65535}, request_host="localhost:${PORT}")
    for count in (0, 129):
        with pytest.raises(InvalidArgument, match="from 1 to 128"):
            await scheduler.fork(sandbox, count)


@on_both
async def test_any_text_is_only_an_unknown_id(scheduler):
    for text in ("", "nonexistingsandbox", "a\0b", "' OR 1=1 --", "é" * 5000):
        for call in (scheduler.get, scheduler.kill, scheduler.resume, scheduler.events):
            with pytest.raises(NotFound):
                await call(Sandbox(id=text))
        with pytest.raises(NotFound):
            await scheduler.api.SetRetention(pb.SetRetentionRequest(sandbox_id=text))


@on_both
async def test_concurrent_connects_share_one_resume(scheduler, node):
    sandbox = await scheduler.create()
    await scheduler.pause(sandbox)
    replies = await asyncio.gather(*(scheduler.resume(sandbox, timeout_seconds=100 + n) for n in range(20)))
    assert sum(reply.resumed for reply in replies) == 1
    assert {(reply.sandbox.status.state, reply.sandbox.status.epoch) for reply in replies} == {(RUNNING, 2)}
    assert len(node.calls["Start"]) == 2
    status = (await scheduler.get(sandbox)).status
    assert status.deadline.seconds - status.started_at.seconds >= 119


async def test_calls_that_race_with_expiry(scheduler, node):
    async def just_after(change, call):
        sandbox = await scheduler.create()
        node.reporting = False
        await node.report()
        change(sandbox.id)

        async def report_later():
            node.reporting = True

        node.before["SetDeadline"], node.before["Kill"] = [report_later], [report_later]
        return sandbox, (await asyncio.gather(call(sandbox), return_exceptions=True))[0]

    def extend(sandbox):
        return scheduler.api.SetTimeout(pb.SetTimeoutRequest(sandbox_id=sandbox.id, timeout_seconds=900))

    def run_out_of_memory(sandbox_id):
        node.end(sandbox_id, sandbox_pb2.END_REASON_OUT_OF_MEMORY)

    assert (await just_after(node.pause, scheduler.resume))[1].resumed
    assert (await just_after(node.pause, lambda one: scheduler.resume(one, must_be_paused=True)))[1].resumed
    assert isinstance((await just_after(node.pause, extend))[1], WrongState)
    _, error = await just_after(run_out_of_memory, scheduler.resume)
    assert isinstance(error, NotFound)
    assert "out_of_memory" in str(error)
    sandbox, _ = await just_after(run_out_of_memory, scheduler.kill)
    ending = await scheduler.ending(sandbox)
    assert (ending.reason, ending.platform_fault) == (sandbox_pb2.END_REASON_OUT_OF_MEMORY, False)


async def test_a_late_reply_does_not_undo_a_newer_report(scheduler, node):
    sandbox = await scheduler.create()
    gate = node.hold("SetDeadline", "after")
    extending = asyncio.create_task(scheduler.api.SetTimeout(pb.SetTimeoutRequest(sandbox_id=sandbox.id)))
    await gate.reached.wait()
    node.pause(sandbox.id)
    await node.report()
    gate.opened.set()
    await extending
    assert (await scheduler.get(sandbox)).status.state == PAUSED


async def test_a_failed_resume_leaves_the_sandbox_paused_and_whole(plane, scheduler, node):
    before = await plane.durable(scheduler, "work")
    node.before["restore"].append(AenvError("CRIU failed"))
    with pytest.raises(AenvError, match="CRIU failed"):
        await scheduler.resume(before, on_expiry=sandbox_pb2.EXPIRY_KILL)
    await node.report()
    after = await scheduler.get(before)
    assert (after.status.state, after.status.epoch, after.spec) == (PAUSED, 2, before.spec)
    assert (after.status.durable_manifest, after.expires_at) == (
        before.status.durable_manifest,
        before.expires_at,
    )
    assert await scheduler.promised() == 0

    resumed = (await scheduler.resume(before)).sandbox
    start = node.calls["Start"][-1]
    assert (start.manifest, start.paused_epoch) == (before.status.durable_manifest, 1)
    assert (start.sandbox.status.epoch, start.sandbox.status.durable_manifest) == (3, "")
    assert plane.data(resumed) == "work"
    assert [event.type for event in await scheduler.events(before)] == STORY[:3]


async def test_each_child_of_a_fork_succeeds_or_fails_alone(plane, scheduler, node):
    parent = await scheduler.create(metadata={"a": "b"})
    node.copies[parent.id].data, node.room = "work", 4
    node.before["restore"].append(AenvError("CRIU failed"))
    results = await scheduler.fork(parent, 5, timeout_seconds=60)
    assert [result.failure.code for result in results] == [13, 0, 0, 0, 8]
    children = [result.sandbox for result in results[1:4]]
    assert len({sandbox.access_token for sandbox in (parent, *children)}) == 4
    for child in children:
        assert (child.parent_id, child.spec, plane.data(child)) == (parent.id, parent.spec, "work")
        assert await scheduler.get(child) == child
    assert len(await scheduler.listed()) == await scheduler.promised() == 4


async def test_the_last_network_policy_is_the_one_that_resumes_and_forks(scheduler, node):
    sandbox = await scheduler.create()
    requests = [
        pb.SetEgressRequest(sandbox_id=sandbox.id, egress=EgressPolicy(deny=[f"10.0.0.{n}"]))
        for n in range(8)
    ]
    await asyncio.gather(*map(scheduler.api.SetEgress, requests))
    applied = node.calls["SetEgress"][-1].egress
    node.before["SetEgress"].append(AenvError("nft failed"))
    with pytest.raises(AenvError, match="nft failed"):
        await scheduler.api.SetEgress(pb.SetEgressRequest(sandbox_id=sandbox.id))
    await scheduler.pause(sandbox)
    await scheduler.resume(sandbox)
    assert node.copies[sandbox.id].spec.egress == applied
    assert (await scheduler.fork(sandbox, 1))[0].sandbox.spec.egress == applied


@on_both
async def test_retention_ends_a_paused_sandbox_and_its_events_last_a_day(plane, scheduler, node):
    kept, sandbox = await plane.durable(scheduler, "a"), await plane.durable(scheduler, "b")
    await scheduler.api.SetRetention(pb.SetRetentionRequest(sandbox_id=sandbox.id, retention_seconds=1))
    ending = await scheduler.ending(sandbox)
    assert (ending.reason, ending.platform_fault) == (sandbox_pb2.END_REASON_EXPIRED, False)
    await plane.until_refs("paused/", [f"paused/{kept.id}/1"])
    await eventually(lambda: list(node.copies) == [kept.id], "the node has dropped its copy")

    await upkeep.process_due(scheduler.deps, time.time() + 86000)
    assert await scheduler.ending(sandbox) == ending
    await upkeep.process_due(scheduler.deps, time.time() + 86500)
    with pytest.raises(NotFound):
        await scheduler.events(sandbox)
    assert await scheduler.listed() == [kept.id]


async def test_a_paused_ref_goes_once_it_is_superseded_or_ended(plane, scheduler, node):
    sandbox = await plane.durable(scheduler, "first")
    await scheduler.resume(sandbox)
    node.copies[sandbox.id].data = "second"
    await scheduler.pause(sandbox)
    await plane.until_refs("paused/", [])
    await node.publish(sandbox.id)
    await plane.until_refs("paused/", [f"paused/{sandbox.id}/2"])

    await plane.stop_store()
    await scheduler.kill(sandbox)
    assert node.calls["Kill"]
    await plane.start_store()
    await eventually(lambda: not any(plane.home.glob("repository/refs/paused")), "the last ref is gone")


async def test_a_ref_that_lands_after_its_sandbox_has_ended_goes_too(plane, scheduler, node):
    sandbox = await plane.durable(scheduler, "first")
    await scheduler.kill(sandbox)
    pending = select(prunings.c.id)
    while await scheduler.deps.database.read(lambda connection: connection.scalars(pending).all()):
        await asyncio.sleep(0.01)

    await scheduler.deps.sandbox_refs.put_labels(f"paused/{sandbox.id}/1", {})

    await plane.until_refs("paused/", [])


@on_both
async def test_listing_filters_and_pages(plane, scheduler, node):
    made = [await scheduler.create(metadata={"run": "r\0 %", "half": str(n % 2)}) for n in range(7)]
    ids = [sandbox.id for sandbox in made]
    await scheduler.pause(made[2])
    copy = await scheduler.create((await scheduler.snapshot(made[0], name="team/snap:v1")).names[0])

    assert await scheduler.listed(page_size=3) == [copy.id, *ids[::-1]]
    assert await scheduler.listed(page_size=2, oldest_first=True, template="base") == ids
    assert await scheduler.listed(page_size=7, template="b1") == ids[::-1]
    for template in ("team/snap", "team/snap:v1", copy.template_id):
        assert await scheduler.listed(template=template) == [copy.id]
    assert await scheduler.listed(states=[PAUSED]) == [ids[2]]
    both = {"run": "r\0 %", "half": "0"}
    assert await scheduler.listed(metadata=both, states=[RUNNING], page_size=1) == [ids[6], ids[4], ids[0]]
    assert await scheduler.listed(started_after=made[5].status.started_at) == [copy.id, ids[6], ids[5]]
    for nothing in (
        {"metadata": {"half": "2"}},
        {"template": "no such"},
        {"metadata": both, "template": "x"},
    ):
        assert await scheduler.listed(**nothing) == []
    for bad in ({"page_token": "x"}, {"page_size": 1001}, {"states": [sandbox_pb2.SANDBOX_STATE_STARTING]}):
        with pytest.raises(InvalidArgument):
            await scheduler.listed(**bad)


@on_both
async def test_the_event_stream_carries_on_from_a_position(scheduler, node):
    async def take(count, **options):
        stream = scheduler.api.WatchEvents(pb.WatchEventsRequest(**options))
        found = [await anext(stream) for _ in range(count)]
        await stream.aclose()
        return found

    watching = asyncio.create_task(take(4, after=0))
    sandbox = await scheduler.create()
    for step in (scheduler.pause, scheduler.resume, scheduler.kill):
        await step(sandbox)
    events = await watching
    assert [(event.position, event.type) for event in events] == list(enumerate(STORY, 1))
    assert await take(2, after=2) == events[2:]
    with pytest.raises(InvalidArgument, match="the last one is 4"):
        await take(1, after=5)

    async with grpc.aio.insecure_channel(scheduler.address) as channel:
        credential = [("authorization", f"Bearer {TOKEN}")]
        call = SchedulerStub(channel).WatchEvents(pb.WatchEventsRequest(), metadata=credential)
        await call.initial_metadata()
        later = await scheduler.create()
        assert (await call.read()).sandbox_id == later.id


async def test_a_tool_finds_the_api_by_reflection_and_checks_health(scheduler):
    async with grpc.aio.insecure_channel(scheduler.address) as channel:
        credential = [("authorization", f"Bearer {TOKEN}")]
        health = await health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), metadata=credential
        )
        assert health.status == health.SERVING
        asks = [
            reflection_pb2.ServerReflectionRequest(list_services=""),
            reflection_pb2.ServerReflectionRequest(file_containing_symbol="aenv.v1.Scheduler"),
        ]
        stream = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            iter(asks), metadata=credential
        )
        services, files = [reply async for reply in stream]
    assert "aenv.v1.Scheduler" in [service.name for service in services.list_services_response.service]
    assert b"CreateSandbox" in files.file_descriptor_response.file_descriptor_proto[0]
    async with Connection("the scheduler", scheduler.address, "another-token") as stranger:
        with pytest.raises(Unauthenticated):
            await stranger.stub(SchedulerStub).ListNodes(Empty())
