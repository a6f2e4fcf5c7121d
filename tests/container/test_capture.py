import asyncio
import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import structlog

from aenv_core.errors import AenvError, Corrupt, Uncapturable
from aenv_core.v1.sandbox_pb2 import END_REASON_NODE_FAULT
from aenv_nodelet.children.process import run
from aenv_nodelet.linux import mounts
from aenv_nodelet.runtimes.container import dump
from aenv_nodelet.runtimes.interface import GuestFailed
from tests.container.node import BOOT_ID, tracer_of
from tests.framework.waiting import eventually

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def stateful(node):
    guest = await node.boot()
    await guest.py(Path(__file__).with_name("stateful.py").read_text())
    assert await guest.value("check('boot')") == ["boot"]
    return guest


async def test_state_survives_generations_of_pause_and_resume(node):
    guest = await stateful(node)
    boot_id = await guest.sh(f"cat {BOOT_ID}")
    history = ["boot"]
    for name in ("first", "second", "third"):
        guest = await node.start(await guest.pause())
        history.append(name)
        assert await guest.value(f"check({name!r})") == history
    assert await guest.sh(f"cat {BOOT_ID}") == boot_id


async def test_clones_inherit_state_and_are_then_on_their_own(node):
    parent = await stateful(node)
    capture = await parent.snapshot()

    def listing():
        return {path: path.stat().st_ctime_ns for path in [capture.state, *capture.state.iterdir()]}

    before = listing()
    clones = await asyncio.gather(*(node.start(capture) for _ in range(4)))
    for number, guest in enumerate([parent, *clones]):
        assert await guest.value(f"check('n{number}')") == ["boot", f"n{number}"]
    assert listing() == before


async def test_a_capture_restores_from_a_private_copy(node):
    guest = await node.boot()
    await guest.py("kept = 7")
    capture = await guest.pause()
    for path in capture.state.iterdir():
        path.chmod(0o600)
    capture.state.chmod(0o700)
    assert await (await node.start(capture)).value("kept") == 7


async def test_streams_carry_on_across_snapshots(node):
    guest = await node.boot()
    await guest.py("import threading; echo = socket.create_server(('', 7000))")
    connection = await guest.cell.network.connect(7000)
    await guest.py("peer = echo.accept()[0]; subprocess.Popen('cat', stdin=peer, stdout=peer); peer.close()")
    reader, writer = await asyncio.open_connection(sock=connection)

    async def snapshots():
        for _ in range(3):
            await guest.snapshot()

    capturing = asyncio.create_task(snapshots())
    while not capturing.done():
        block = os.urandom(50_000)
        writer.write(block)
        assert await reader.readexactly(len(block)) == block
    await capturing
    writer.close()


async def test_a_disk_captured_under_writes_is_whole(node):
    guest = await node.boot()
    churn = (
        "while :; do mkdir -p d/$((++i % 50)); head -c 70000 /dev/urandom >d/$((i % 50))/$i; rm -rf d/7; done"
    )
    await guest.py(f"subprocess.Popen(['bash', '-c', {churn!r}], cwd='/srv')")
    await guest.sh("until [ -e /srv/d/49 ]; do sleep 0.01; done; echo unsynced >/srv/note")
    capture = await guest.pause()

    disk = await node.disks.open_disk("check", capture.stack, node.assets.base.disk_size)
    try:
        assert await run("debugfs", "-R", "cat /srv/note", disk) == "unsynced\n"
        await run("e2fsck", "-p", "-E", "journal_only", disk)
        await run("e2fsck", "-fn", disk)
    finally:
        await node.disks.close("check")


async def test_a_frozen_guest_never_runs_again_once_stopped(node):
    guest = await node.boot()
    await guest.py("subprocess.Popen(['bash', '-c', 'while :; do echo -n . >>/dev/shm/dots; done'])")
    await guest.sh("until [ -s /dev/shm/dots ]; do sleep 0.01; done")
    with (guest.root / "dev/shm/dots").open("rb") as dots:
        await guest.freeze()
        size = len(dots.read())
        await guest.machine.stop()
        assert size
        assert dots.read() == b""


async def test_a_capture_without_memory_boots_afresh_with_its_files(node):
    guest = await node.boot()
    boot_id = await guest.sh(f"echo kept >/srv/note; cat {BOOT_ID}")
    capture = await guest.snapshot(memory=False)
    await guest.sh("echo later >/srv/note")
    booted = await node.start(capture)
    assert await booted.sh("cat /srv/note") == "kept"
    assert await booted.sh(f"cat {BOOT_ID}") != boot_id


async def test_a_traced_task_fails_the_capture_and_the_guest_runs_on(node):
    guest = await stateful(node)
    await guest.py(
        "traced = subprocess.Popen(['sleep', '600']); assert libc.ptrace(0x4206, traced.pid, 0, 0) == 0"
    )
    with pytest.raises(Uncapturable, match=r"process \d+ \(sleep\) is being traced by process 1 "):
        await guest.freeze()
    await guest.py("traced.kill(); traced.wait()")
    assert await guest.value("check('failed')") == ["boot", "failed"]
    resumed = await node.start(await guest.pause())
    assert await resumed.value("check('resumed')") == ["boot", "failed", "resumed"]


async def test_a_capture_waits_for_a_passing_state_that_cannot_be_saved(node):
    guest = await node.start(await (await node.boot()).pause())
    await guest.py("import ctypes; dumpable = lambda flag: ctypes.CDLL(None).prctl(4, flag); dumpable(0)")
    with structlog.testing.capture_logs() as logged:
        pausing = asyncio.create_task(guest.freeze())
        await eventually(lambda: logged or pausing.done(), "the first attempt has failed")
        _, writer = await guest.connect()
        writer.write(b'"dumpable(1)"\n')
        capture = await pausing
    writer.close()
    assert logged
    assert await (await node.start(capture)).sh("echo whole") == "whole"


async def test_a_full_host_disk_fails_the_capture_and_the_guest_runs_on(node):
    guest = await stateful(node)
    mounts.mount("small", state := node.new_folder(), "tmpfs", options="size=1m")
    try:
        with pytest.raises(AenvError, match=os.strerror(errno.ENOSPC)):
            await guest.machine.save(state)
    finally:
        mounts.unmount(state)
    with pytest.raises(AenvError, match=os.strerror(errno.ENOENT)):
        await guest.machine.save(state / "missing")
    assert await guest.value("check('failed')") == ["boot", "failed"]


async def test_a_capture_can_be_cancelled_at_any_point(node):
    guest = await stateful(node)
    for delay in (0, 0.003, 0.01, 0.03, 0.06):
        freezing = asyncio.create_task(guest.machine.save(node.new_folder()))
        await asyncio.wait([freezing], timeout=delay)
        freezing.cancel()
        await asyncio.wait([freezing])
        await guest.machine.thaw()
        assert (await guest.value(f"check('after-{delay}')"))[-1] == f"after-{delay}"


async def test_a_guest_whose_dumper_is_killed_is_reported_ended(node):
    guest = await node.boot()
    await guest.sh("true")
    await guest.freeze()
    os.kill(tracer_of(guest.pid), signal.SIGKILL)
    await eventually(lambda: not tracer_of(guest.pid), "the dumper is gone")
    await guest.machine.thaw()
    ending = await guest.machine.wait()
    assert ending.reason == END_REASON_NODE_FAULT
    assert "a capture broke off" in ending.detail


async def test_a_dumper_that_is_stopped_is_continued(node):
    guest = await node.boot()
    await guest.sh("true")
    await guest.freeze()

    os.kill(tracer_of(guest.pid), signal.SIGSTOP)

    await guest.machine.thaw()
    assert await guest.sh("echo fine") == "fine"


async def test_a_guest_that_would_not_restore_is_refused_a_capture_or_else_is_to_blame(node, monkeypatch):
    guest = await node.boot()
    # A process that is in neither its parent's session nor its own.
    await guest.py(
        "import ctypes, time\n"
        "ready, done = os.pipe()\n"
        "if not os.fork():\n"
        "    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)\n"
        "    os.setsid()\n"
        "    subprocess.run(['setsid', 'sh', '-c', 'sleep 600 &'])\n"
        "    os.write(done, b'.')\n"
        "    time.sleep(600)\n"
        "os.read(ready, 1)"
    )
    with pytest.raises(Uncapturable, match=r"\(s\w+\) cannot be saved: a subreaper has adopted it"):
        await guest.pause()

    monkeypatch.setattr(dump, "stray_process", lambda *_: 0)
    capture = await guest.pause()

    with pytest.raises(GuestFailed, match="cannot restore the container"):
        await node.start(capture)


@pytest.mark.parametrize(
    "script",
    ["setsid sh -c 'sleep 600 &'", "sh -c 'sleep 600 & exec setsid sleep 600' &"],
    ids=["orphan", "left"],
)
async def test_a_process_outside_its_parents_session_is_restored(node, script):
    guest = await node.boot()
    await guest.sh(f"exec >/dev/null 2>&1; {script}")

    assert await (await node.start(await guest.pause())).sh("echo fine") == "fine"


async def test_a_damaged_capture_is_refused_with_its_cause(node):
    guest = await node.boot()
    await guest.sh("true")
    capture = await guest.pause()
    files = capture.state / "files.img"
    files.write_bytes(bytes(files.stat().st_size))
    with pytest.raises(AenvError, match=r"cannot restore the container: CRIU failed: .*[Mm]agic") as refusal:
        await node.start(capture)
    assert not isinstance(refusal.value, GuestFailed)
    os.truncate(files, 10)
    with pytest.raises(Corrupt, match=r"files\.img is missing or has the wrong size"):
        await node.start(capture)
    shutil.rmtree(capture.state)
    with pytest.raises(Corrupt, match="holds no capture"):
        await node.start(capture)
