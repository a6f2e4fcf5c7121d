"""Work is counted, not timed: SQLite's instructions, transactions, and nodes looked at."""

from sqlalchemy import event

from aenv_scheduler import placement, upkeep
from tests.scheduler.scale import lookups, populate


async def test_placing_looking_up_and_listing_do_not_grow_with_the_cluster(plane, monkeypatch):
    monkeypatch.setattr(upkeep, "start", lambda parts, tasks: None)
    scheduler = await plane.scheduler()
    nodelet, engine = await plane.node(), scheduler.deps.database.engine
    work = {"instructions": 0, "writes": 0, "nodes": 0}

    def count(kind, amount=1):
        work[kind] += amount

    choose = placement.choose
    monkeypatch.setattr(
        placement, "choose", lambda need, nodes: count("nodes", len(nodes)) or choose(need, nodes)
    )

    @event.listens_for(engine, "before_cursor_execute")
    def watch(connection, cursor, statement, *_):
        cursor.connection.set_progress_handler(lambda: count("instructions", 20), 20)
        count("writes", statement == "BEGIN IMMEDIATE")

    async def costs(node_count, sandbox_count):
        first, found = await populate(scheduler, nodelet, node_count, sandbox_count), {}
        made = await scheduler.create()
        steps = {"pause": lambda: scheduler.pause(made), "resume": lambda: scheduler.resume(made)}
        for name, call in (lookups(scheduler, first) | {"create": scheduler.create} | steps).items():
            work.update(dict.fromkeys(work, 0))
            await call()
            found[name] = dict(work)
        return found

    small, large = await costs(20, 500), await costs(200, 3000)
    for name, cost in large.items():
        assert 0 < cost["instructions"] <= 1.3 * small[name]["instructions"] + 200, name
        assert cost["nodes"] <= 21
    assert [large[name]["writes"] for name in ("get", "create", "pause", "resume")] == [0, 2, 1, 2]


async def test_a_complete_report_costs_nothing_for_durable_sandboxes_that_its_node_has_forgotten(plane):
    scheduler, nodelet = await plane.scheduler(), await plane.node()
    sandboxes = [await scheduler.create() for _ in range(3)]
    for sandbox in sandboxes:
        await scheduler.pause(sandbox)
        await nodelet.publish(sandbox.id)
    await nodelet.report()
    nodelet.copies.clear()

    await nodelet.registry.Report(nodelet.build_report(complete=True))

    assert not nodelet.calls["SetDeadline"]
    await scheduler.resume(sandboxes[0])
    assert nodelet.running() == {sandboxes[0].id}
