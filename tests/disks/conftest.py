import os

import pytest

from tests.disks.node import Node

# Most development machines have no ublk, so it is asked for by name: `make test-firecracker` does.
TRANSPORTS = os.environ.get("AENV_TEST_DISK_TRANSPORTS", "fuse").split(",")


@pytest.fixture(params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture
async def node(tmp_path, transport):
    node = Node(tmp_path, transport)
    await node.start()
    yield node
    await node.service.shutdown()
    assert (node.processes(), node.processes("packer"), node.mounts()) == ([], [], [])
