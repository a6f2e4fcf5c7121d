"""The record of builds, with several schedulers and with nodes that fail."""

import asyncio
import time

import pytest

from aenv_core.errors import NoCapacity, NotFound
from aenv_core.v1 import templates_pb2 as pb
from aenv_core.v1.build_pb2 import Blueprint, BuildLogEntry, RegistryLogin
from aenv_core.v1.nodelet_pb2 import BuildProgress
from aenv_core.v1.store_pb2 import Manifest, RefName
from aenv_core.v1.templates_pb2_grpc import TemplatesStub
from aenv_scheduler.db import builds, schema
from tests.framework.waiting import eventually
from tests.scheduler.fake_nodelet import FakeNodelet, Gate
from tests.scheduler.plane import SHORT

on_both = pytest.mark.parametrize("database", ["sqlite", "postgresql"])
BLUEPRINT = Blueprint(image="x", login=RegistryLogin(username="me", password="secret"))


class FakeBuilds:
    """Stands in for the builder of every fake nodelet."""

    def __init__(self):
        self.orders = []
        self.gate = Gate()
        # For the next calls, in turn: "full", or "cut" for a stream that ends with no outcome.
        self.faults = []

    async def run(self, node, order):
        if (fault := self.faults.pop(0) if self.faults else None) == "full":
            raise NoCapacity("full")
        self.orders.append(order)
        yield BuildProgress(log=[BuildLogEntry(level="info", step="1", message="working")])
        if not fault:
            await self.gate()
            manifest = Manifest(format_version=1, resources={"disk_mib": len(self.orders)})
            yield BuildProgress(manifest=(await node.store.PutManifest(manifest)).digest)


@pytest.fixture
def builder(monkeypatch):
    fake = FakeBuilds()

    async def run_build(node, order, context):
        async for progress in fake.run(node, order):
            yield progress

    monkeypatch.setattr(FakeNodelet, "RunBuild", run_build)
    return fake


async def start(replica, name):
    api = replica.connection.stub(TemplatesStub)
    build = await api.CreateBuild(pb.CreateBuildRequest(name=name))
    await api.StartBuild(pb.StartBuildRequest(build_id=build.id, blueprint=BLUEPRINT))
    return build


async def ending(replica, build):
    async def ended():
        request = pb.GetBuildRequest(build_id=build.id, log_limit=100)
        reply = await replica.connection.stub(TemplatesStub).GetBuild(request)
        return reply if reply.build.state != pb.BUILD_STATE_BUILDING else None

    return await eventually(ended, "the build ends")


async def rows(replica, table):
    return await replica.deps.database.read(lambda connection: connection.execute(table.select()).all())


@on_both
async def test_identical_builds_through_two_schedulers_are_one_and_outlive_the_first_name(plane, builder):
    replicas = [await plane.scheduler(), await plane.scheduler()]
    await replicas[1].until_alive(await plane.node())
    first = await start(replicas[0], "first")
    await replicas[1].connection.stub(TemplatesStub).DeleteTemplate(pb.TemplateName(name="first"))
    with pytest.raises(NotFound):
        await ending(replicas[0], first)

    started = await asyncio.gather(*(start(replicas[n % 2], f"name{n % 4}") for n in range(12)))
    await replicas[1].connection.stub(TemplatesStub).DeleteTemplate(pb.TemplateName(name="name0"))
    builder.gate.opened.set()
    endings = [await ending(replicas[1], build) for build in started if build.template != "name0"]
    assert {(one.build.state, one.build.resources.disk_mib) for one in endings} == {
        (pb.BUILD_STATE_READY, endings[0].build.resources.disk_mib)
    }
    (run,) = await rows(replicas[0], schema.build_runs)
    assert (run.attempts, b"secret" in run.work) == (1, False)
    assert len(await plane.refs("templates/")) == len(["base", "name1", "name2", "name3"])


@on_both
async def test_another_scheduler_takes_over_the_build_of_one_that_was_killed(plane, builder):
    survivor, doomed = await plane.scheduler(**SHORT), await plane.scheduler(killable=True, **SHORT)
    await doomed.until_alive(await plane.node())
    build = await start(doomed, "name")
    await builder.gate.reached.wait()

    async def counted():
        return await rows(survivor, schema.build_logs)

    await eventually(counted, "the attempt is on record")
    await doomed.stop()
    await eventually(lambda: len(builder.orders) == 2, "the build starts again")
    builder.gate.opened.set()
    assert [entry.message for entry in (await ending(survivor, build)).log] == [
        "working",
        "Starting again, because its scheduler stopped",
        "working",
        "The template is ready",
    ]
    assert builder.orders[1].blueprint == BLUEPRINT


async def test_a_stream_that_is_cut_short_is_never_a_ready_build(plane, builder):
    scheduler = await plane.scheduler(**SHORT)
    await plane.node()
    builder.faults = ["full", "cut", "cut", "cut", "cut"]
    build = (await ending(scheduler, await start(scheduler, "name"))).build
    assert build.state == pb.BUILD_STATE_FAILED
    assert "cut short 3 times, the last because node node-1 stopped" in build.failure.message
    assert build.failure.platform_fault
    with pytest.raises(NotFound, match="its build failed"):
        await scheduler.create("name")


async def test_a_build_moves_on_from_a_node_that_falls_silent(plane, builder):
    scheduler = await plane.scheduler(**SHORT)
    silent = await plane.node()
    build = await start(scheduler, "name")
    await builder.gate.reached.wait()
    await plane.node()
    silent.reporting = False
    await eventually(lambda: len(builder.orders) == 2, "the other node builds")
    builder.gate.opened.set()
    assert (await ending(scheduler, build)).build.state == pb.BUILD_STATE_READY


@on_both
async def test_a_tagged_build_outlives_its_record(plane, builder, scheduler, node):
    builder.gate.opened.set()
    await ending(scheduler, build := await start(scheduler, "name"))
    await scheduler.deps.database.write(lambda c: builds.forget_old(c, time.time() + builds.KEEP_SECONDS))
    await plane.store.DeleteRef(RefName(name=f"builds/name:{build.id}"))
    for table in (schema.builds, schema.build_runs, schema.build_logs):
        assert not await rows(scheduler, table)
    assert (await scheduler.create(f"name:{build.id}")).template_id == "name"
    listed = await scheduler.connection.stub(TemplatesStub).ListBuilds(pb.ListBuildsRequest(template="name"))
    assert [(one.id, one.tags, one.created_at) for one in listed.builds] == [
        (build.id, ["default"], build.created_at)
    ]
