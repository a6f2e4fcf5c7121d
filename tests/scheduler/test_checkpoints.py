import asyncio

import pytest

from aenv_core.errors import AenvError, AlreadyExists, NotFound, Unavailable
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_scheduler import checkpoints
from aenv_scheduler.db import checkpoints as rows
from tests.framework.waiting import eventually
from tests.scheduler.plane import on_both
from tests.scheduler.test_recovery import SHORT
from tests.scheduler.test_snapshots import listed


@pytest.fixture(autouse=True)
def never_due(monkeypatch):
    """Each test settles its checkpoints when it chooses."""
    monkeypatch.setattr(checkpoints, "STORE_AFTER_SECONDS", 3600)


async def take(scheduler, node, data="work", **options):
    source = await scheduler.create()
    node.copies[source.id].data = data
    return source, await scheduler.snapshot(source, checkpoint=True, **options)


async def get(scheduler, name):
    return await scheduler.api.GetSnapshot(pb.SnapshotName(name=name))


async def delete(scheduler, name):
    await scheduler.api.DeleteSnapshot(pb.SnapshotName(name=name))


async def on_record(scheduler):
    return await scheduler.deps.database.read(lambda connection: rows.after(connection, ""))


@on_both
async def test_a_checkpoint_starts_on_its_node_until_that_is_full_and_then_anywhere(plane, scheduler):
    home = await plane.node(sandboxes=2)
    _, snapshot = await take(scheduler, home, name="task")
    other = await plane.node()

    first = await scheduler.create("task")
    assert (await get(scheduler, "task"), await plane.refs("snapshots/")) == (snapshot, [])
    second = await scheduler.create("task")

    assert [(it.node_id, plane.data(it)) for it in (first, second)] == [(home.id, "work"), (other.id, "work")]
    snapshot.durable = True
    assert (await get(scheduler, "task"), await on_record(scheduler)) == (snapshot, [])


async def test_a_checkpoint_is_stored_for_a_rollback_elsewhere_and_by_a_drain(plane, scheduler, node):
    source, used = await take(scheduler, node)
    unused = await scheduler.snapshot(source, checkpoint=True)
    await scheduler.kill(source)
    other = await plane.node()
    while (sandbox := await scheduler.create()).node_id != other.id:
        pass

    await scheduler.api.RollbackSandbox(pb.RollbackSandboxRequest(sandbox_id=sandbox.id, snapshot=used.id))
    assert other.calls["Rollback"][0].manifest.startswith("sha256:")
    assert [(await get(scheduler, it.id)).durable for it in (used, unused)] == [True, False]

    node.publishing = True
    await scheduler.api.DrainNode(pb.NodeId(node_id=node.id))
    assert (await get(scheduler, unused.id)).durable


async def test_a_checkpoint_that_was_lost_says_so_and_returns_with_its_node(plane):
    scheduler = await plane.scheduler(**SHORT)
    node = await plane.node()
    older = await scheduler.snapshot(await scheduler.create(), name="task")
    _, snapshot = await take(scheduler, node, name="task")
    _, deleted = await take(scheduler, node)
    await node.stop()
    await plane.node()
    await scheduler.until_alive(node, False)

    await delete(scheduler, deleted.id)
    with pytest.raises(AenvError, match=f"was lost on node {node.id}"):
        await scheduler.create("task")
    assert await listed(scheduler) == [(older.id,)]

    await node.store_checkpoint(deleted.id)
    assert await listed(scheduler) == [(older.id,)]
    await node.start()
    await plane.until_refs("snapshots/", sorted(f"snapshots/{it.id}" for it in (older, snapshot)))

    async def settled():
        return not await on_record(scheduler)

    await eventually(settled, "both are settled")
    assert plane.data(await scheduler.create("task")) == "work"


async def test_a_checkpoint_whose_reply_never_came_is_cleared_away(plane, scheduler, node):
    source = await scheduler.create()
    node.after["TakeCheckpoint"].append(Unavailable("the reply is lost"))
    with pytest.raises(Unavailable):
        await scheduler.snapshot(source, checkpoint=True, idempotency_key="k")
    [orphan] = node.checkpoints
    await node.store_checkpoint(orphan)

    made = await scheduler.snapshot(source, checkpoint=True, idempotency_key="k")
    assert await scheduler.snapshot(source, checkpoint=True, idempotency_key="k") == made
    assert await listed(scheduler) == [(made.id,)]
    await checkpoints.settle(scheduler.deps, orphan)
    assert (list(node.checkpoints), await plane.refs("snapshots/")) == ([made.id], [])


async def test_a_checkpoint_that_is_deleted_while_it_is_stored_leaves_no_ref(plane, scheduler, node):
    _, snapshot = await take(scheduler, node, name="task")
    gate = node.hold("SettleCheckpoint", "after")
    storing = asyncio.create_task(checkpoints.settle(scheduler.deps, snapshot.id))
    await gate.reached.wait()

    await delete(scheduler, "task")
    gate.opened.set()
    await storing

    assert (await plane.refs(""), await on_record(scheduler)) == (["templates/base:default"], [])
    with pytest.raises(NotFound):
        await get(scheduler, snapshot.id)


async def test_a_start_from_a_checkpoint_is_not_sent_twice_to_a_node_that_did_not_answer(scheduler, node):
    _, snapshot = await take(scheduler, node)
    node.after["Start"].append(Unavailable("the reply is lost"))
    node.reporting = False

    with pytest.raises(Unavailable):
        await scheduler.create(snapshot.id)
    assert [call.manifest for call in node.calls["Start"]].count(f"checkpoint:{snapshot.id}") == 1


async def test_a_checkpoint_cannot_take_a_templates_name(scheduler, node):
    with pytest.raises(AlreadyExists, match="a template has that name"):
        await take(scheduler, node, name="base:other")
    assert not node.checkpoints
