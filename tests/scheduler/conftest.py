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
async def plane(database, request, tmp_path):
    url = request.getfixturevalue("postgres").new_database() if database == "postgresql" else ""
    plane = Plane(tmp_path, url)
    async with plane.stack:
        await plane.open()
        yield plane


@pytest.fixture
async def scheduler(plane):
    return await plane.scheduler()


@pytest.fixture
async def node(plane, scheduler):
    return await plane.node()
