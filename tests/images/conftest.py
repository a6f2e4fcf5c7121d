import pytest

from tests.framework.fixtures import running_cluster
from tests.images import trees
from tests.images.front import Front


@pytest.fixture(scope="package")
def services(shared_cluster):
    if not shared_cluster.running:
        shared_cluster.up()
    return shared_cluster.services()


@pytest.fixture
async def node(shared_cluster, services, tmp_path):
    async with trees.converter(services, shared_cluster.token, tmp_path) as converter:
        yield converter


@pytest.fixture(scope="package")
def tuned(tmp_path_factory, registry):
    """A cluster of two nodes, to which `debian` is the file `archive`."""
    archive = tmp_path_factory.mktemp("archive") / "saved image.tar"
    with running_cluster(
        nodes=2,
        AENV_IMAGES_ALIASES=f"debian=archive:{archive},moved:1={registry.tiny},gone=template:gone",
        AENV_IMAGES_METADATA_KEY="task/image",
        AENV_IMAGES_REFRESH_SECONDS="0",
    ) as cluster:
        cluster.archive, cluster.found = archive, cluster.services()
        yield cluster


@pytest.fixture
def fronts(registry):
    """Makes fakes that stand before the registry."""
    made = []
    yield lambda **options: made.append(Front(registry, **options)) or made[-1]
    for front in made:
        front.close()


@pytest.fixture
def front(fronts):
    return fronts()
