"""Several schedulers on one real PostgreSQL."""

import asyncio
import contextlib
import random

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from aenv_core.errors import (
    AenvError,
    InvalidArgument,
    NoCapacity,
    NotFound,
    Unavailable,
    Unsupported,
    WrongState,
)
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_scheduler.db import schema
from aenv_scheduler.entry import PAUSED, RUNNING
from tests.framework.waiting import eventually
from tests.scheduler.plane import on_both


@pytest.fixture
def database():
    return "postgresql"


@on_both
async def test_the_migrations_make_the_schema_and_a_newer_one_is_refused(plane, scheduler):
    database = scheduler.deps.database
    assert (
        await database.read(lambda c: compare_metadata(MigrationContext.configure(c), schema.metadata)) == []
    )
    await database.write(lambda c: c.exec_driver_sql("UPDATE alembic_version SET version_num = '999'"))
    with pytest.raises(Unsupported, match="newer release"):
        await plane.scheduler()
    with pytest.raises(InvalidArgument, match=r"scheduler\.database is wrong") as refusal:
        await plane.scheduler(database="mysql://user:secret@localhost/x")
    assert "secret" not in str(refusal.value)


async def test_replicas_start_together_and_serve_the_same_sandboxes(plane):
    # A claim lapses after a third of this, which one commit on a busy disk must not outlast.
    timeout = {"node_timeout_seconds": 12}
    one, two = await asyncio.gather(plane.scheduler(**timeout), plane.scheduler(**timeout))
    node = await plane.node(one)
    first, *others = await asyncio.gather(*(replica.create(key="k") for replica in (two, one) * 3))
    assert (others, node.running()) == ([first] * 5, {first.id})
    await two.pause(first)
    replies = await asyncio.gather(*(replica.resume(first) for replica in (one, two) * 5))
    assert (sum(reply.resumed for reply in replies), len(node.calls["Start"])) == (1, 2)

    # A start that outlasts both a lease and the node timeout, on a replica that gets no reports.
    gate = node.hold("Start")
    slow = asyncio.create_task(two.create())
    await gate.reached.wait()
    await asyncio.sleep(timeout["node_timeout_seconds"] + 1.5)
    gate.opened.set()
    late = await slow
    assert set(await one.listed(states=[RUNNING])) == {first.id, late.id}


async def test_a_restart_of_the_database_loses_nothing(postgres, scheduler, node):
    sandbox = await scheduler.create()
    await asyncio.to_thread(postgres.stop)
    try:
        with pytest.raises(Unavailable, match="database"):
            await scheduler.create()
        node.pause(sandbox.id)
    finally:
        await asyncio.to_thread(postgres.start)
    assert (await scheduler.resume(sandbox)).resumed
    assert node.running() == {sandbox.id}


async def test_a_random_mix_of_operations_and_faults_agrees_with_a_model(plane):
    """Each worker knows what its sandboxes hold. Calls go to any replica, and nodes fail a fifth of them."""
    replicas = [await plane.scheduler(queue_seconds=0) for _ in range(2)]
    nodes = [await plane.node(replicas[n % 2], sandboxes=5) for n in range(3)]
    for replica in replicas:
        for node in nodes:
            await replica.until_alive(node)
    model = {}

    def misbehave(dice):
        node, method = dice.choice(nodes), dice.choice(["Start", "Start", "Pause", "Kill", "Fork"])
        dice.choice([node.before, node.after])[method].append(Unavailable("the connection broke"))
        if dice.random() < 0.3:
            node.before["restore"].append(AenvError("CRIU failed"))

    async def step(dice, mine):
        replica, verb = (
            dice.choice(replicas),
            dice.choice(["use"] * 3 + ["pause", "move", "expire", "fork", "kill"]),
        )
        if len(mine) < 2:
            mine.append(sandbox := await replica.create())
            model[sandbox.id] = ""
            return
        sandbox = dice.choice(mine)
        if verb == "kill":
            mine.remove(sandbox)
            del model[sandbox.id]
            await replica.kill(sandbox)
            return
        now = (await replica.resume(sandbox)).sandbox
        node = plane.nodes[now.node_id]
        assert node.copies[sandbox.id].status.state == RUNNING
        assert plane.data(now) == model[sandbox.id]
        node.copies[sandbox.id].data = model[sandbox.id] = str(dice.random())
        if verb == "expire":
            node.pause(sandbox.id)
        elif verb == "fork" and (child := (await replica.fork(sandbox, 1))[0].sandbox).id:
            mine.append(child)
            model[child.id] = model[sandbox.id]
        elif verb in ("pause", "move"):
            await replica.pause(sandbox)
            if verb == "move":
                await node.publish(sandbox.id)
                await node.report()
                node.before["Start"].append(NoCapacity("it is full for now"))

    async def work(seed):
        dice, mine = random.Random(seed), []
        for _ in range(25):
            if dice.random() < 0.2:
                misbehave(dice)
            try:
                await step(dice, mine)
            except (NotFound, WrongState):
                raise
            except AenvError:
                pass

    await asyncio.gather(*map(work, range(6)))

    async def agree():
        page = await replicas[0].api.ListSandboxes(pb.ListSandboxesRequest(page_size=1000))
        listed = sorted((one.id, one.node_id, one.status.state) for one in page.sandboxes)
        held = sorted(
            (key, node.id, copy.status.state) for node in nodes for key, copy in node.copies.items()
        )
        counted = (await replicas[1].nodes()).values()
        counts = [
            sum(node.promised.sandboxes for node in counted),
            sum(node.paused_count for node in counted),
        ]
        return listed == held and counts == [
            [one[2] for one in held].count(state) for state in (RUNNING, PAUSED)
        ]

    await eventually(agree, "the directory, its counts and the nodes agree")
    assert {key: copy.data for node in nodes for key, copy in node.copies.items()} == model


async def test_a_watcher_misses_no_event_of_any_replica(plane):
    replicas = [await plane.scheduler() for _ in range(2)]
    node = await plane.node()
    await replicas[1].until_alive(node)

    async def watch(replica):
        async with contextlib.aclosing(replica.api.WatchEvents(pb.WatchEventsRequest(after=0))) as stream:
            return [await anext(stream) for _ in range(80)]

    async def live(replica):
        await replica.kill(sandbox := await replica.create())
        return sandbox.id

    watching = asyncio.gather(*map(watch, replicas))
    ids = await asyncio.gather(*map(live, replicas * 20))
    one, two = await watching
    assert one == two
    assert [event.position for event in one] == list(range(1, 81))
    for sandbox_id in ids:
        types = [event.type for event in one if event.sandbox_id == sandbox_id]
        assert types == [pb.EVENT_TYPE_CREATED, pb.EVENT_TYPE_ENDED]
