"""Schedulers that reach PostgreSQL through a real PgBouncer."""

import asyncio
import time

import psycopg
import pytest

from aenv_core.config import load_settings
from aenv_core.errors import Unavailable
from aenv_scheduler.db.database import Database
from aenv_scheduler.entry import RUNNING
from tests.framework.waiting import eventually

MODES = ["pgbouncer-session", "pgbouncer-transaction"]
LIMITS = "SELECT current_setting('statement_timeout'), current_setting('idle_in_transaction_session_timeout')"


@pytest.mark.parametrize("database", MODES)
async def test_replicas_migrate_and_work_together_and_outlast_a_restart_of_the_database(plane, postgres):
    one, two = await asyncio.gather(plane.scheduler(), plane.scheduler())
    node = await plane.node(one)
    await two.until_alive(node)

    async def life(number):
        first, second = (one, two) if number % 2 else (two, one)
        sandbox = await first.create()
        await second.pause(sandbox)
        assert (await first.resume(sandbox)).resumed
        return sandbox.id

    ids = set(await asyncio.gather(*map(life, range(24))))
    assert set(await two.listed(states=[RUNNING])) == node.running() == ids

    await asyncio.to_thread(postgres.stop)
    await asyncio.to_thread(postgres.start)

    async def is_back():
        try:
            return set(await one.listed(states=[RUNNING])) == ids
        except Unavailable:
            return False

    await eventually(is_back, "the database is back")
    await life(1)


@pytest.mark.parametrize("database", ["postgresql", *MODES])
async def test_a_replica_that_freezes_in_a_transaction_loses_its_locks(plane):
    settings = load_settings(plane.variables)
    hasty, other = Database(settings.model_copy(update={"deadline_scale": 0.2})), Database(settings)
    for each in (hasty, other):
        plane.stack.push_async_callback(each.close)
    for _ in range(2):
        assert await hasty.read(lambda connection: connection.exec_driver_sql(LIMITS).one()) == ("6s", "2s")
    steps = []

    def lock(connection):
        connection.exec_driver_sql("SELECT pg_advisory_xact_lock(1)")
        steps.append("locked")

    def freeze(connection):
        lock(connection)
        while "released" not in steps:
            time.sleep(0.02)

    frozen = asyncio.create_task(hasty.write(freeze))
    try:
        await eventually(lambda: steps, "it has the lock")
        await other.write(lock)
    finally:
        steps.append("released")
    with pytest.raises(Unavailable):
        await frozen


@pytest.mark.parametrize("database", ["pgbouncer-transaction"])
async def test_nothing_stays_in_the_sessions_that_other_clients_share(plane, scheduler, node):
    await asyncio.gather(*(scheduler.create() for _ in range(12)))
    left = f"{LIMITS}, (SELECT count(*) FROM pg_prepared_statements)"
    with psycopg.connect(plane.variables["AENV_SCHEDULER_DATABASE"], autocommit=True) as neighbour:
        assert {neighbour.execute(left, prepare=False).fetchone() for _ in range(8)} == {("0", "0", 0)}
