import pytest

from tests.scheduler.plane import Plane
from tests.scheduler.postgres import Postgres


@pytest.fixture(scope="package")
def postgres():
    server = Postgres()
    yield server
    server.destroy()


@pytest.fixture
def database():
    """A test runs on SQLite unless it overrides this, as `on_both` does."""
    return "sqlite"


@pytest.fixture
def database_url(database, request):
    if database.startswith("pgbouncer-"):
        with request.getfixturevalue("postgres").pooled_database(database.removeprefix("pgbouncer-")) as url:
            yield url
    else:
        yield request.getfixturevalue("postgres").new_database() if database == "postgresql" else ""


@pytest.fixture
async def plane(database_url, tmp_path):
    plane = Plane(tmp_path, database_url)
    async with plane.stack:
        await plane.open()
        yield plane


@pytest.fixture
async def scheduler(plane):
    return await plane.scheduler()


@pytest.fixture
async def node(plane, scheduler):
    return await plane.node()
