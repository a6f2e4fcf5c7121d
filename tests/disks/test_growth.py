"""Growing a file system that a hostile guest may have written, and the jail in which that happens."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from aenv_cli.setup.ext4 import make_root_disk
from aenv_core.errors import AenvError, InvalidArgument, TimedOut
from aenv_nodelet.devices import growth
from aenv_nodelet.devices.growth import grow_file_system, run_jailed
from aenv_nodelet.linux import loop
from tests.framework.waiting import SCALE, eventually

SECONDS = 60 * SCALE
CONTENT = os.urandom(3 << 20)


def output(*command):
    return subprocess.run(command, capture_output=True, check=True).stdout


def fact(disk, name):
    return int(re.search(rf"^{name}: +(\d+)", output("dumpe2fs", "-h", disk).decode(), re.MULTILINE)[1])


@pytest.fixture
def disk(tmp_path):
    """Of 64 MiB, and open to everyone, as a block server's file is."""
    (tree := tmp_path / "tree").mkdir()
    (tree / "data").write_bytes(CONTENT)
    make_root_disk(tree, path := tmp_path / "disk", 64 << 20)
    path.chmod(0o666)
    return path


# The largest needs more group descriptors than mke2fs set room aside for, so files have to move.
@pytest.mark.parametrize(("mib", "as_device"), [(65, False), (10_000, True), (1 << 20, False)])
async def test_a_grown_file_system_is_whole_and_takes_little_room(disk, mib, as_device):
    os.truncate(disk, mib << 20)

    with loop.block_device(disk, writable=True) if as_device else contextlib.nullcontext(disk) as path:
        await grow_file_system(path, SECONDS, lambda: "")

    output("e2fsck", "-fn", disk)
    assert output("debugfs", "-R", "cat data", disk) == CONTENT
    assert fact(disk, "Block count") == mib << 8
    assert fact(disk, "Inode count") >= (mib << 20) // (32 << 10)
    assert disk.stat().st_blocks * 512 < 64 << 20


async def test_a_disk_that_was_captured_while_mounted_keeps_what_only_its_journal_held(disk, tmp_path):
    (point := tmp_path / "point").mkdir()
    output("mount", "-o", "loop", disk, point)
    try:
        with (point / "deleted").open("wb") as deleted, (point / "new").open("wb") as new:
            (point / "deleted").unlink()
            for file in (deleted, new):
                file.write(CONTENT)
                os.fsync(file.fileno())
            captured = Path(shutil.copy(disk, tmp_path / "captured"))
    finally:
        output("umount", point)
    assert b"needs_recovery" in output("dumpe2fs", "-h", captured)
    os.truncate(captured, 1 << 30)

    await grow_file_system(captured, SECONDS, lambda: "")

    output("e2fsck", "-fn", captured)
    assert output("debugfs", "-R", "cat new", captured) == CONTENT
    assert fact(captured, "Block count") == 1 << 18


async def test_a_file_system_that_others_made_grows_with_no_journal_and_no_room_set_aside(disk):
    output("mke2fs", "-qF", "-b", "4096", "-O", "none,sparse_super,filetype,extent,flex_bg", disk)
    os.truncate(disk, 20 << 30)

    await grow_file_system(disk, SECONDS, lambda: "")

    output("e2fsck", "-fn", disk)
    assert fact(disk, "Block count") == 20 << 18


async def test_a_ruined_file_system_is_the_guests_fault_and_a_failed_disk_the_nodes(disk):
    disk.write_bytes(bytes(64 << 20))

    with pytest.raises(InvalidArgument, match=r"e2fsck ended with status 8: .*superblock"):
        await grow_file_system(disk, SECONDS, lambda: "")
    for path, failure, cause in (
        (disk, "its disk failed", "its disk failed"),
        (disk / "x", "", "status 125"),
    ):
        with pytest.raises(AenvError, match=cause) as raised:
            await grow_file_system(path, SECONDS, lambda failure=failure: failure)
        assert raised.type is AenvError


async def test_a_jailed_program_has_the_disk_and_nothing_else(disk):
    async def sh(script):
        return await run_jailed(disk, ["sh", "-c", f"PATH=/usr/bin:/usr/sbin; {script}"], SECONDS)

    assert await sh("printf mine | dd of=/disk conv=notrunc status=none") == (0, "")
    assert disk.read_bytes()[:4] == b"mine"
    assert set((await sh("ls -A /"))[1].split()) <= {"bin", "disk", "lib", "lib64", "sbin", "usr"}
    assert await sh("echo $$; ip -brief link | cut -d' ' -f1 | grep -v @NONE") == (0, "2 lo")
    assert int((await sh("id -u"))[1]) > 1 << 30
    for forbidden in ("touch /new", "touch /usr/new", "unshare --user true", "chroot / true"):
        assert (await sh(forbidden))[0] in (1, 125), forbidden


async def test_a_jailed_program_that_spins_ends_by_a_signal_that_counts_as_its_own_fault(disk, monkeypatch):
    monkeypatch.setattr(growth, "CPU_SHARE", 1 / SECONDS)
    monkeypatch.setattr(growth, "RECOVER", ["sh", "-c", "while :; do :; done"])

    with pytest.raises(InvalidArgument, match=f"status {128 + signal.SIGXCPU}"):
        await grow_file_system(disk, SECONDS, lambda: "")


async def test_a_jailed_program_that_does_not_end_is_killed_with_all_that_it_started(disk):
    def sleepers():
        found = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                found += [path] * (path.read_bytes() == f"sleep\0{seconds}\0".encode())
        return found

    seconds = 10**8 + os.getpid()
    command = ["sh", "-c", f"PATH=/usr/bin; setsid --fork sleep {seconds}; sleep {seconds}"]
    running = asyncio.create_task(run_jailed(disk, command, SECONDS))
    await eventually(lambda: len(sleepers()) == 2, "both run")
    running.cancel()
    await eventually(lambda: not sleepers(), "both have ended")

    with pytest.raises(TimedOut, match="sh did not end"):
        await run_jailed(disk, command, 0.5)
