import pytest

from tests.images import trees


@pytest.fixture(scope="package")
def services(shared_cluster):
    if not shared_cluster.running:
        shared_cluster.up()
    return shared_cluster.services()


@pytest.fixture
async def node(shared_cluster, services, tmp_path):
    async with trees.converter(services, shared_cluster.token, tmp_path) as converter:
        yield converter
