import asyncio
import subprocess

import pytest

from aenv_core.errors import Unavailable
from aenv_scheduler.entry import PAUSED
from tests.scheduler.plane import SHORT


async def test_the_scheduler_comes_through_a_full_disk_with_its_nodes_and_sandboxes(plane, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
    plane.stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    scheduler = await plane.scheduler(database=f"sqlite:///{disk}/scheduler.db", **SHORT)
    node = await plane.node()
    running, expiring = await scheduler.create(), await scheduler.create()
    durable = await plane.durable(scheduler, "work")

    def fill():
        # With an empty log, no write finds room that the database already has.
        with scheduler.deps.database.engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
        with pytest.raises(OSError, match="No space"):
            (disk / "filler").write_bytes(bytes(16 << 20))

    # On the one thread that writes.
    await asyncio.wrap_future(scheduler.deps.database._writers.submit(fill))
    node.info.disk_used_percent = 100
    node.pause(expiring.id)
    with pytest.raises(Unavailable, match="disk is full"):
        await scheduler.create()
    await asyncio.sleep(SHORT["node_timeout_seconds"] + 0.5)  # the time that must not count
    assert set(await scheduler.listed()) == {running.id, expiring.id, durable.id}

    node.reporting = False
    (disk / "filler").unlink()
    await scheduler.deps.fleet.tick()
    assert (await scheduler.nodes())[node.id].alive
    node.reporting = True
    await scheduler.stop()
    await scheduler.start()
    await scheduler.until_status(expiring, lambda status: status.state == PAUSED, "the pause is recorded")
    assert await scheduler.story(expiring) == "created paused"
    assert plane.data((await scheduler.resume(durable)).sandbox) == "work"
    assert await scheduler.create()
