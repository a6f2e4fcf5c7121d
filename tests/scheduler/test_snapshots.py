import asyncio
import contextlib
import itertools

import pytest

from aenv_core.errors import AlreadyExists, InvalidArgument, NotFound, Unavailable, WrongState
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import Resources
from tests.framework.waiting import eventually
from tests.scheduler.plane import on_both


async def listed(scheduler, **options):
    request, found = pb.ListSnapshotsRequest(**options), []
    while True:
        page = await scheduler.api.ListSnapshots(request)
        found += [(snapshot.id, *snapshot.names) for snapshot in page.snapshots]
        if not page.next_page_token:
            return found
        request.page_token = page.next_page_token


async def test_a_snapshot_outlives_its_source_and_starts_by_id_or_name(plane, scheduler, node):
    source = await scheduler.create(resources=Resources(memory_mib=1024))
    node.copies[source.id].data = "work"
    snapshot = await scheduler.snapshot(source, name="task")
    await scheduler.kill(source)
    assert (snapshot.names, snapshot.resources) == (["task:default"], source.spec.resources)
    for name in (snapshot.id, f"{snapshot.id}:default", "task", "task:default"):
        assert await scheduler.api.GetSnapshot(pb.SnapshotName(name=name)) == snapshot
        copy = await scheduler.create(name)
        assert (plane.data(copy), copy.template_id, copy.spec.resources) == (
            "work",
            snapshot.id,
            snapshot.resources,
        )

    await scheduler.api.DeleteSnapshot(pb.SnapshotName(name="task"))
    assert await plane.refs("") == ["templates/base:default"]
    for gone in (scheduler.api.DeleteSnapshot(pb.SnapshotName(name=snapshot.id)), scheduler.create("task")):
        with pytest.raises(NotFound):
            await gone
    assert await scheduler.get(copy) == copy


async def test_only_a_disk_only_snapshot_starts_at_another_size(scheduler, node):
    source = await scheduler.create()
    whole, disk = await scheduler.snapshot(source), await scheduler.snapshot(source, disk_only=True)
    assert (whole.disk_only, disk.disk_only) == (False, True)
    with pytest.raises(InvalidArgument, match=r"cannot resize .* 1 CPUs and 512 MiB"):
        await scheduler.create(whole.id, resources=Resources(cpu_count=2))
    await scheduler.create(whole.id, resources=Resources(cpu_count=1, memory_mib=512))
    assert (await scheduler.create(disk.id, resources=Resources(cpu_count=2))).spec.resources.cpu_count == 2


async def test_a_name_moves_to_the_newer_snapshot_and_lists_are_newest_first(scheduler, node):
    one, two = await scheduler.create(), await scheduler.create()
    places = [(one, "n"), (two, "n"), (one, "n:v2"), (one, "n-other"), (two, "")]
    a, b, c, d, e = [(await scheduler.snapshot(source, name=name)).id for source, name in places]
    assert await listed(scheduler, page_size=2) == [
        (e,),
        (d, "n-other:default"),
        (c, "n:v2"),
        (b, "n:default"),
        (a,),
    ]
    assert await listed(scheduler, sandbox_id=two.id, page_size=1) == [(e,), (b, "n:default")]
    assert await listed(scheduler, name="n", page_size=1) == [(c, "n:v2"), (b, "n:default")]
    assert (
        await listed(scheduler, name="n", sandbox_id=one.id)
        == await listed(scheduler, name=c)
        == [(c, "n:v2")]
    )
    assert await listed(scheduler, name="base") == await listed(scheduler, sandbox_id="../x") == []
    await scheduler.api.DeleteSnapshot(pb.SnapshotName(name=a))
    assert (await scheduler.create("n")).template_id == b


async def test_a_snapshot_cannot_replace_or_delete_a_template(plane, scheduler, node):
    source = await scheduler.create()
    for name in ("base", "base:v2"):
        with pytest.raises(AlreadyExists, match="a template has that name"):
            await scheduler.snapshot(source, name=name)
    with pytest.raises(NotFound):
        await scheduler.api.DeleteSnapshot(pb.SnapshotName(name="base"))
    await scheduler.pause(source)
    with pytest.raises(WrongState):
        await scheduler.snapshot(source)
    assert not node.calls["Capture"]
    assert await plane.refs("") == ["templates/base:default"]


async def test_a_snapshot_that_the_store_cannot_name_is_an_error(plane, scheduler, node):
    source = await scheduler.create()
    gate = node.hold("Capture", "after")
    taking = asyncio.create_task(scheduler.snapshot(source))
    await gate.reached.wait()
    await plane.stop_store()
    gate.opened.set()
    with pytest.raises(Unavailable, match="the store"):
        await taking
    assert await scheduler.get(source) == source


@on_both
@pytest.mark.parametrize("written", [1, 2, 3])
async def test_a_keyed_snapshot_that_lost_the_store_is_finished_by_its_retry(
    plane, scheduler, node, monkeypatch, written
):
    source, put, puts = await scheduler.create(), scheduler.deps.snapshot_refs.put, itertools.count(1)

    async def put_and_lose_the_store(*arguments):
        stored = await put(*arguments)
        if next(puts) != written:
            return stored
        await plane.stop_store()
        raise Unavailable("the store has gone before its reply")

    async def take():
        return await scheduler.snapshot(source, name="task", idempotency_key="k")

    async def taken():
        with contextlib.suppress(Unavailable):
            return await take()

    monkeypatch.setattr(scheduler.deps.snapshot_refs, "put", put_and_lose_the_store)
    for _ in range(2):
        with pytest.raises(Unavailable, match="the store"):
            await take()
    await plane.start_store()
    snapshot = await eventually(taken, "the scheduler reaches the store again")
    assert await listed(scheduler) == [(snapshot.id, "task:default")]
    assert await listed(scheduler, sandbox_id=source.id) == await listed(scheduler)


async def test_the_key_of_a_refused_snapshot_is_free_for_another_request(scheduler, node):
    source = await scheduler.create()
    with pytest.raises(AlreadyExists, match="a template has that name"):
        await scheduler.snapshot(source, name="base", idempotency_key="k")
    snapshot = await scheduler.snapshot(source, name="task", idempotency_key="k")
    assert await scheduler.snapshot(source, name="task", idempotency_key="k") == snapshot
    with pytest.raises(AlreadyExists, match="a different request"):
        await scheduler.snapshot(source, name="base", idempotency_key="k")
