"""Crashes and cancellations leave a guest that runs, or nothing."""

import asyncio
import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest

from aenv_core.assets import Assets
from aenv_core.config import load_settings
from aenv_core.errors import AenvError
from aenv_core.v1.sandbox_pb2 import END_REASON_NODE_FAULT
from aenv_nodelet.linux import mounts
from aenv_nodelet.runtimes.container.runtime import probe
from aenv_nodelet.runtimes.interface import Hardware
from tests.container.node import Guest, Node
from tests.framework.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


def loop_devices(folder):
    found = []
    for backing in Path("/sys/block").glob("loop*/loop/backing_file"):
        with contextlib.suppress(OSError):
            if str(folder) in (name := backing.read_text()):
                found.append(name)
    return found


def children():
    tasks = Path("/proc/self/task").glob("*/children")
    return [int(pid) for task in tasks for pid in task.read_text().split()]


@pytest.mark.parametrize("stage", ["post-dump", "while it is frozen"])
async def test_a_guest_outlives_a_nodelet_that_is_killed_in_a_capture(tmp_path, fake_tools, stage):
    program = [sys.executable, "-m", "tests.container.crashing_nodelet", tmp_path, fake_tools, stage]
    nodelet = await asyncio.create_subprocess_exec(*program, cwd=Path(__file__).parents[2])
    status = await nodelet.wait()
    async with Node.running(load_settings().model_copy(update={"home": tmp_path}), fake_tools) as node:
        assert status == -signal.SIGKILL
        (cell_id,) = node.cells.ids()
        cell = await node.cells.adopt(cell_id)
        guest = Guest(node, cell, await node.runtime.adopt(cell), Hardware(node.base().resources, None, None))
        node.guests.append(guest)
        assert await guest.value("check('adopted')") == ["boot", "adopted"]
        clone = await node.start(await guest.snapshot())
        assert await clone.value("check('clone')") == ["boot", "adopted", "clone"]

        os.kill(guest.pid, signal.SIGKILL)
        assert (await guest.machine.wait()).reason == END_REASON_NODE_FAULT
        assert await node.runtime.adopt(cell) is None


async def test_a_cell_that_never_had_a_guest_is_not_adopted(node):
    assert await node.runtime.adopt((await node.prepare(node.base())).cell) is None


async def test_nothing_is_left_of_guests_however_they_end(node):
    guest = await node.boot()
    await guest.sh("echo >/dev/shm/file")
    capture = await guest.pause()

    def holdings():
        return len(os.listdir("/proc/self/fd")), len(children()), len(loop_devices(node.folders.run))

    await (await node.start(capture)).remove()
    before = holdings()
    for delay in (0, 0.002, 0.006, 0.012, 0.025, 0.05, None):
        for work in ("boot", "restore", "save", "freeze"):
            guest = await (node.start if work in ("save", "freeze") else node.prepare)(capture)
            arguments = {
                "boot": [guest.hardware],
                "restore": [guest.hardware, capture.state, None],
                "save": [node.new_folder()],
                "freeze": [],
            }
            task = asyncio.create_task(getattr(guest.machine, work)(*arguments[work]))
            await asyncio.wait([task], timeout=delay)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task
            await guest.machine.stop()
            assert not guest.cell.cgroup.processes()
            await guest.remove()
    await eventually(
        lambda: all(now <= then for now, then in zip(holdings(), before, strict=True)), "all is given back"
    )
    assert not loop_devices(node.folders.run)


async def test_an_idle_guest_costs_no_mount_and_no_process_but_its_own(node):
    capture = await (await node.boot()).pause()
    table = mounts.mount_points()
    guest = await node.start(capture)
    await eventually(lambda: guest.cell.cgroup.processes() == {guest.pid}, "CRIU has left")
    assert sorted(mounts.mount_points()) == sorted([*table, guest.cell.network.namespace])


async def test_a_guest_whose_block_server_has_died_can_be_stopped(tmp_path, fake_tools):
    others = children()
    async with Node.running(load_settings().model_copy(update={"home": tmp_path}), fake_tools) as node:
        guest = await node.boot()
        await guest.sh("head -c 4M /dev/urandom >/srv/unsynced")
        for pid in set(children()) - set(others):
            if b"devices.server" in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, signal.SIGKILL)
        while guest.cell.id not in await node.disks.lost():
            pass
        with pytest.raises(AenvError, match="cannot flush the sandbox's disk"):
            await guest.machine.flush()
        await guest.machine.stop()
        assert not guest.cell.cgroup.processes()


async def test_the_probe_names_what_is_missing():
    settings = load_settings()
    assets = Assets.load(settings.cache)
    assert await probe(settings, assets) is None
    assert "aenv setup" in await probe(settings, assets.model_copy(update={"criu": None}))
    broken = assets.criu.model_copy(update={"command": ["/nowhere/criu"]})
    assert "/nowhere/criu" in await probe(settings, assets.model_copy(update={"criu": broken}))
