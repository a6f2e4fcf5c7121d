import pytest

from tests.cache.nodes import Site
from tests.disks.conftest import TRANSPORTS


@pytest.fixture
async def site(tmp_path):
    async with Site(tmp_path) as site:
        yield site


@pytest.fixture(params=TRANSPORTS)
async def site_on_each_transport(tmp_path, request):
    async with Site(tmp_path, request.param) as site:
        yield site
