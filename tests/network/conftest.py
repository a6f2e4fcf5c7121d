import asyncio
import itertools

import pytest
import uvloop

from aenv_core.config import Settings
from aenv_core.tables import NetworkSettings
from aenv_nodelet.network.node import Network
from tests.framework.internet import Internet, Namespace, ip
from tests.framework.waiting import SCALE
from tests.network.guests import FakeGuest


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
def host():
    """A fresh namespace is each test's host, so that it shares no rule or link with any other."""
    namespace = Namespace()
    with namespace.entered():
        ip("link set lo up")
        yield
    namespace.close()


@pytest.fixture
def internet(host):
    with Internet() as internet:
        yield internet


class Node:
    """A nodelet's network, with guests in it."""

    def __init__(self, run, **table):
        self.run = run
        self.settings = Settings(network=NetworkSettings(**table), deadline_scale=SCALE)
        self.guests = []
        self._numbers = itertools.count()

    async def start(self):
        self.network = await Network.start(self.settings, self.run)

    async def guest(self, *, unset=False, **policy):
        slot_id = f"slot{next(self._numbers)}"
        guest = FakeGuest(await self.network.acquire(slot_id), slot_id)
        self.guests.append(guest)
        await guest.slot.attach_container(guest.pid)
        if not unset:
            await guest.set_policy(**policy)
        return guest


@pytest.fixture
async def start_node(host, tmp_path):
    nodes = []

    async def start(**table):
        run = tmp_path / f"run{len(nodes)}"
        run.mkdir()
        node = Node(run, **table)
        await node.start()
        nodes.append(node)
        return node

    yield start
    for node in nodes:
        for guest in node.guests:
            guest.close()
    await asyncio.gather(*(node.network.close() for node in nodes if node.network))


@pytest.fixture
async def node(start_node):
    return await start_node()
