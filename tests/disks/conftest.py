import asyncio
import os

import pytest

from tests.disks.node import Node

# Most development machines have no ublk, so it is asked for by name.
TRANSPORTS = os.environ.get("AENV_TEST_DISK_TRANSPORTS", "fuse").split(",")


@pytest.fixture(scope="module", params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory, transport):
    """Its block server runs on from one test to the next, as starting one is slow under emulation."""

    async def shut_down():
        await node.start()
        await node.shutdown()

    node = Node(tmp_path_factory.mktemp("node"), transport)
    yield node
    if node.processes():
        asyncio.run(shut_down())
    assert (node.processes(), node.processes("layers.packers"), node.mounts()) == ([], [], [])


@pytest.fixture
async def node(shared_node):
    service = await shared_node.start()
    yield shared_node
    for name in await service.devices():
        await service.close(name)
    await shared_node.detach()
    for layer in shared_node.layers.glob("*-*"):
        layer.unlink()
