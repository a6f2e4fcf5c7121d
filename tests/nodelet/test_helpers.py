"""The one mechanism for helper processes, with a real packer and a real block server as the helpers."""

import asyncio
import os
import signal

import pytest

from aenv_core.errors import AenvError
from aenv_nodelet.children import helpers
from aenv_nodelet.children.process import Process, Spares
from aenv_nodelet.devices import service
from aenv_nodelet.linux.processes import status_of
from tests.disks.node import MIB, Node, new_id, read
from tests.framework.waiting import eventually


@pytest.fixture
async def node(tmp_path):
    node = Node(tmp_path, "fuse")
    await node.start()
    yield node
    await node.shutdown()


def hasten_checks(monkeypatch):
    """For helpers that start from now on. Each still gets some seconds to answer."""
    monkeypatch.setattr(helpers, "PING_SECONDS", 0.05)
    monkeypatch.setattr(helpers, "MAX_WAITS", 100)


async def test_a_block_server_that_hangs_is_replaced_and_its_calls_fail(node, monkeypatch):
    await node.service.open_disk("disk", [], MIB)
    await node.detach()
    hasten_checks(monkeypatch)
    await node.start()
    [hung] = node.processes()
    os.kill(hung, signal.SIGSTOP)

    with pytest.raises(AenvError, match="its block server is gone"):
        await node.service.stack("disk")

    assert await node.service.lost() == ["disk"]
    assert read(await node.service.open_disk("disk", [], MIB), 0, 512) == bytes(512)
    assert not status_of(hung)


async def test_a_long_job_is_healthy_and_a_stopped_one_is_not(node, tmp_path, monkeypatch):
    hasten_checks(monkeypatch)
    pings, send = [], helpers.Helper.send

    def counting(helper, verb, **arguments):
        pings.extend([helper.process.pid] * (verb == "ping"))
        return send(helper, verb, **arguments)

    monkeypatch.setattr(helpers.Helper, "send", counting)
    os.mkfifo(never_opens := tmp_path / "fifo")
    job = asyncio.create_task(node.packers.pack(never_opens, new_id()))
    [packer] = await eventually(lambda: node.processes("layers.packers"), "a packer runs")
    await eventually(lambda: pings.count(packer) > 5, "it has answered checks during its job")

    os.kill(packer, signal.SIGSTOP)

    with pytest.raises(AenvError, match="died"):
        await job
    assert await node.layer(MIB, {0: b"the next packer works"})


class Sleeper:
    def __init__(self):
        self.process = Process.spawn(["sleep", "600"], output=helpers.STDERR)

    async def close(self):
        await self.process.kill()


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_spare_that_has_died_or_stopped_is_never_handed_out(blow):
    spares = Spares(Sleeper)
    spares.give_back(sound := Sleeper())
    spares.give_back(hit := Sleeper())
    os.kill(hit.process.pid, blow)
    await eventually(lambda: not hit.process.usable, "the signal has arrived")

    assert spares.take() is sound

    spares.give_back(sound)
    await spares.close()
    assert (sound.process.ended, hit.process.ended) == (True, True)


@pytest.mark.parametrize(("cores", "servers"), [(1, 2), (8, 2), (32, 8), (128, 32), (1024, 64)])
def test_block_servers_follow_the_cores_unless_their_number_is_set(tmp_path, monkeypatch, cores, servers):
    monkeypatch.setattr(service, "cores", lambda: cores)
    assert service.server_count(Node(tmp_path, "fuse", servers=0).settings) == servers
    assert service.server_count(Node(tmp_path, "fuse", servers=3).settings) == 3
