"""The one mechanism for helper processes, with a real packer and a real block server as the helpers."""

import asyncio
import contextlib
import os
import signal
import subprocess

import pytest

from aenv_core.errors import AenvError, TimedOut
from aenv_nodelet.children import effort, helpers, process
from aenv_nodelet.children.process import Process, Spares
from aenv_nodelet.devices import server_link, service
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.processes import status_of
from tests.disks.node import MIB, Node, new_id, read
from tests.framework import faults
from tests.framework.waiting import eventually


@pytest.fixture
async def node(tmp_path):
    node = Node(tmp_path, "fuse")
    await node.start()
    yield node
    await node.shutdown()


@pytest.fixture(autouse=True)
def hasty(monkeypatch):
    monkeypatch.setattr(helpers, "PING_SECONDS", 0.05)
    monkeypatch.setattr(effort, "ASLEEP_SECONDS", 1)
    monkeypatch.setattr(effort, "BLOCKED_SECONDS", 2)


@contextlib.asynccontextmanager
async def cgroup_around(pid):
    group = Cgroup.subtree(f"aenv-test-{new_id()}")
    group.create()
    try:
        for folder in group.folders:
            (folder / "cgroup.procs").write_text(str(pid))
        yield group
    finally:
        await group.remove()


@pytest.mark.parametrize("adopted", [False, True])
async def test_a_block_server_that_is_stopped_is_continued_with_its_devices(node, adopted):
    path = await node.service.open_disk("disk", [], MIB)
    [server] = node.processes()

    os.kill(server, signal.SIGSTOP)
    try:
        if adopted:
            await node.detach()
            await node.start()
        assert await node.service.stack("disk") == []
    finally:
        os.kill(server, signal.SIGCONT)

    assert read(path, 0, 512) == bytes(512)


async def test_a_block_server_that_hangs_is_replaced_and_its_calls_fail(node):
    await node.service.open_disk("disk", [], MIB)
    [hung], [gate] = node.processes(), node.service.gates(["disk"])

    with faults.hung(hung), pytest.raises(AenvError, match="its block server is gone"):
        await node.service.stack("disk")

    assert await node.service.lost() == ["disk"]
    assert read(await node.service.open_disk("disk", [], MIB), 0, 512) == bytes(512)
    assert gate() == "the server of its disk or memory died"
    await eventually(lambda: not status_of(hung), "it is reaped")


async def test_a_child_that_dies_while_it_is_traced_is_reaped_once_its_tracer_lets_go():
    child = Process.spawn(["sleep", "999"], output=subprocess.DEVNULL)

    with faults.hung(child.pid):
        await child.kill()

    assert child.returncode == -signal.SIGKILL
    await eventually(lambda: not status_of(child.pid), "it is reaped")


async def test_a_block_server_that_outlives_sigkill_holds_up_neither_its_readers_nor_the_node(
    node, monkeypatch
):
    monkeypatch.setattr(server_link, "KILL_SECONDS", 0.1)
    path = await node.service.open_disk("disk", [], MIB)

    # Under cgroup v1 a frozen process is as deaf to signals as one that waits in the kernel.
    async with cgroup_around(*node.processes()) as group:
        group.set_frozen(True)
        with pytest.raises(OSError, match=r"abort|not connected"):
            await asyncio.to_thread(read, path, 0, 512)

        assert await node.service.lost() == ["disk"]
        assert read(await node.service.open_disk("disk", [], MIB), 0, 512) == bytes(512)


async def test_the_gate_knows_of_a_death_before_the_event_loop_or_any_reader_does(node):
    path = await node.service.open_disk("disk", [], MIB)
    [gate] = node.service.gates(["disk"])
    assert not gate()

    os.kill(*node.processes(), signal.SIGKILL)

    assert gate()
    with pytest.raises(OSError, match=r"abort|not connected"):
        read(path, 0, 512)


async def test_a_process_that_only_lacks_a_cpu_uses_up_no_patience():
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as starved:
        async with cgroup_around(starved.pid) as group:
            group.limit(0.01, 64 * MIB, 8)
            await eventually(group.busy_periods, "it runs")
            patience = effort.Patience(starved.pid, 1)

            assert not any(patience.has_run_out(10) for _ in range(100))


async def test_a_long_job_is_healthy_and_a_stopped_one_is_not(node, tmp_path, monkeypatch):
    """It is the job that has to stop moving: a process that a signal stops is continued."""
    pings, send = [], helpers.Helper.send

    def counting(helper, verb, **arguments):
        pings.extend([helper.process.pid] * (verb == "ping"))
        return send(helper, verb, **arguments)

    monkeypatch.setattr(helpers.Helper, "send", counting)
    os.mkfifo(never_opens := tmp_path / "fifo")
    job = asyncio.create_task(node.packers.pack(never_opens, new_id()))
    [packer] = await eventually(lambda: node.processes("layers.packers"), "a packer runs")
    os.kill(packer, signal.SIGSTOP)
    await eventually(lambda: pings.count(packer) > 5, "it has answered checks during its job")
    assert not job.done()

    monkeypatch.setattr(helpers, "STALL_SECONDS", 1)

    with pytest.raises(AenvError, match="died"):
        await job
    assert await node.layer(MIB, {0: b"the next packer works"})


async def test_a_command_that_is_stopped_is_continued_and_one_that_hangs_is_killed(monkeypatch):
    assert await process.run("sh", "-c", "kill -STOP $$; echo on") == "on\n"

    monkeypatch.setattr(process, "COMMAND_PATIENCE", 1)
    with pytest.raises(TimedOut, match="sleep hung"):
        await process.run("sleep", "600")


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
