"""What a disk does, whether it is a FUSE file or a ublk device."""

import asyncio
import contextlib
import errno
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from aenv_core.errors import Corrupt, InvalidArgument, NoCapacity, NotFound
from aenv_envd.system.free_space import free_extents
from aenv_nodelet.linux import mounts, ublk
from tests.disks.node import KIB, MIB, Node, block_device, mounted, new_id, read, run, write
from tests.framework.waiting import eventually, until

EIO = os.strerror(errno.EIO)


def fio(target, *options):
    checks = ["--verify=crc32c", "--verify_fatal=1", "--verify_state_save=0", "--randseed=7"]
    return ["fio", "--name=job", f"--filename={target}", "--thread", *checks, *options]


def gives_data(file):
    """A ublk device that is gone has the size 0, and a FUSE file gives an error."""
    try:
        return bool(file.read(512))
    except OSError:
        return False


@pytest.mark.smoke
async def test_clones_start_from_a_seal_and_then_go_their_own_ways(node, transport):
    service = node.service
    parent = await service.open_disk("parent", [], 8 * MIB)
    assert (service.transport, parent.is_block_device()) == (transport, transport == "ublk")
    assert not await service.seal("parent", new_id())
    write(parent, 4096, b"P" * 8192)
    layer = await node.seal("parent")
    one, two = await asyncio.gather(*(service.open_disk(name, [layer], 16 * MIB) for name in "12"))

    write(one, 4096, b"1" * 512)
    write(two, 16 * MIB - 512, b"2" * 512)
    with block_device(parent) as device:
        run("blkdiscard", "--force", "--offset=8192", "--length=4096", device)
    assert read(parent, 4096, 8192) == b"P" * 4096 + bytes(4096)
    assert read(one, 4096, 8192) == b"1" * 512 + b"P" * 7680
    assert read(two, 4096, 8192) == b"P" * 8192
    assert (read(one, 16 * MIB - 512, 512), read(two, 16 * MIB - 512, 1024)) == (bytes(512), b"2" * 512)
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        write(two, 16 * MIB, b"beyond the end")

    with one.open("rb", buffering=0) as held:
        await service.close("1")
        await service.close("1")
        again = await service.open_disk("1", [layer], 16 * MIB)
        assert read(again, 4096, 512) == b"P" * 512
        assert not gives_data(held)


async def test_fio_verifies_a_disk_that_is_sealed_and_merged_under_it(node):
    service, size = node.service, 32 * MIB
    load = ["--rw=randwrite", "--bsrange=512-64k", "--direct=1", "--ioengine=libaio", "--iodepth=16"]
    seed = merges = 0
    with block_device(await service.open_disk("disk", [], size)) as device:
        while merges < 3:
            seed += 1
            with subprocess.Popen(fio(device, *load, f"--randseed={seed}"), stdout=subprocess.PIPE) as writer:
                while writer.poll() is None:
                    await service.seal("disk", new_id())
                    if len(stack := await service.stack("disk")) > 4:
                        await node.packers.merge(stack[1:4], size, merged := new_id(), bottom=False)
                        await service.replace("disk", stack[1:4], merged)
                        merges += 1
                        for old in stack[1:4]:
                            (node.layers / old).unlink()
                assert writer.returncode == 0, writer.stdout.read()
    await service.seal("disk", new_id())
    stack = await service.stack("disk")
    await node.packers.merge(stack, size, flat := new_id(), bottom=True)
    original = read((await service.devices())["disk"], 0, size)
    assert read(await service.open_disk("clone", stack, size), 0, size) == original
    assert read(await service.open_disk("flat", [flat], size), 0, size) == original


async def test_ext4_is_whole_in_every_seal_taken_under_heavy_writes(node, tmp_path):
    service, size = node.service, 256 * MIB
    disk = await service.open_disk("disk", [], size)
    run("mkfs.ext4", "-q", "-b", "4096", disk)
    settled = ["--rw=randwrite", "--bs=16k", "--size=4m"]
    churn = """i=0; while [ ! -e ../stop ]; do
        i=$((i + 1)); mkdir d$i; head -c 2000000 /dev/zero > d$i/a; cp d$i/a d$i/b; ln d$i/b d$i/c
        sync d$i/a; rm -rf d$((i - 3)); echo $i > ../next; mv ../next ../round
    done"""

    def rounds():
        return int((tmp_path / "round").read_text()) if (tmp_path / "round").exists() else 0

    captures = []
    with mounted(disk, tmp_path / "root") as root:
        run(*fio(root / "settled", *settled, "--end_fsync=1"))
        with subprocess.Popen(["sh", "-ec", churn], cwd=root) as writer:
            try:
                for frozen in (False, True, False, True):
                    goal = rounds() + 2
                    until(lambda goal=goal: rounds() >= goal, "the writer has gone on")
                    if frozen:
                        run("fsfreeze", "--freeze", root)
                    try:
                        await node.seal("disk")
                    finally:
                        if frozen:
                            run("fsfreeze", "--unfreeze", root)
                    captures.append((frozen, await service.stack("disk")))
            finally:
                (tmp_path / "stop").touch()
        assert writer.returncode == 0

    for frozen, stack in captures:
        clone = await service.open_disk("clone", stack, size)
        if frozen:
            run("e2fsck", "-fn", clone)
        # Unfrozen, a seal is a power cut, and mounting replays the journal.
        with mounted(clone, tmp_path / "clone") as root:
            run(*fio(root / "settled", *settled, "--verify_only"))
        run("e2fsck", "-fn", clone)
        await service.close("clone")


async def test_a_trim_spares_what_was_written_since_it_began_whatever_it_is_told(node):
    service, size = node.service, 256 * MIB
    disk = await service.open_disk("disk", [], size)
    write(disk, 0, b"o" * 64 * KIB)
    await node.seal("disk")
    assert await service.begin_trim("disk", 0) == []
    write(disk, 200 * MIB, b"t" * MIB)
    with pytest.raises(InvalidArgument, match="no trim of it has begun"):
        await service.trim("disk", [(0, size)])

    assert await service.begin_trim("disk", 1) == [(128 * MIB, 256 * MIB)]
    assert await service.begin_trim("disk", 0) == [(0, 256 * MIB)]
    write(disk, 16 * KIB, b"n" * 4 * KIB)
    # Not whole pages, backwards, out of order, and beyond the disk.
    await service.trim("disk", [(1, 32 * KIB + 1), (60 * KIB, 40 * KIB), (0, 4 * KIB), (MIB, 1 << 62)])

    pages = b"o\0\0\0n\0\0\0oooooooo"
    assert read(disk, 0, 64 * KIB) == b"".join(bytes([page]) * 4 * KIB for page in pages)
    assert read(disk, 200 * MIB, MIB) == bytes(MIB)


@pytest.mark.parametrize("block", [KIB, 4 * KIB])
async def test_a_trim_drops_exactly_what_ext4_holds_free(node, tmp_path, block):
    service, size, rng = node.service, 256 * MIB, random.Random(block)
    disk = await service.open_disk("disk", [], size)
    run("mkfs.ext4", "-q", "-b", block, "-E", "assume_storage_prezeroed=1", disk)
    # More gaps than one question to the kernel returns.
    files = {f"{n}": (b"gone" if n % 2 else b"kept") * 3 * KIB + rng.randbytes(8) for n in range(1400)}
    with mounted(disk, tmp_path / "root", options="") as root, contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := os.open(root, os.O_RDONLY))
        for name, data in files.items():
            (root / name).write_bytes(data)
        mounts.syncfs(root)
        for name in [name for name in files if int(name) % 2]:
            (root / name).unlink()
            del files[name]
        mounts.syncfs(root)

        spans, device = await service.begin_trim("disk", 0), os.fstat(fd).st_dev
        assert free_extents(fd, device + 1, spans) == []
        free = free_extents(fd, device, spans)
        assert len(free) > 512
        # Into the blocks that were just listed as free.
        for name in ("late", "later"):
            (root / name).write_bytes(files.setdefault(name, rng.randbytes(12 * KIB)))
        mounts.syncfs(root)
        await service.trim("disk", free)
    layer = await node.seal("disk")

    # What is left shares a page with a block that is in use.
    left = (node.layers / layer).read_bytes().count(b"gone") * 4
    assert left <= (24 * KIB if block == 4 * KIB else 700 * 6 * KIB)
    clone = await service.open_disk("clone", [layer], size)
    run("e2fsck", "-fn", clone)
    with mounted(clone, tmp_path / "clone") as root:
        assert all((root / name).read_bytes() == data for name, data in files.items())


@pytest.mark.smoke
async def test_a_seal_and_a_flush_move_no_data(node):
    disk = await node.service.open_disk("disk", [], 256 * MIB)
    idle = node.bytes_moved()
    with disk.open("r+b", buffering=0) as file:
        for _ in range(64):
            file.write(b"x" * MIB)
        # However fast it is written, little waits in the host's cache for a capture to flush.
        assert node.bytes_moved() - idle > 2 * 40 * MIB  # once from the kernel, once to the top
        os.fsync(file.fileno())
        before = node.bytes_moved()
        for _ in range(1000):
            os.fsync(file.fileno())
        layer = await node.seal("disk")
    checksums = 64 * KIB
    assert node.bytes_moved() - before < checksums + 32 * KIB
    assert (node.layers / layer).stat().st_size < 64 * MIB + checksums + 32 * KIB


@pytest.mark.smoke
async def test_a_damaged_layer_is_an_error_for_its_own_users_alone(node):
    service = node.service
    disk = await service.open_disk("disk", [], MIB)
    write(disk, 0, b"d" * 65536)
    layer = await node.seal("disk")
    neighbour = await service.open_disk("neighbour", [], MIB)
    write(node.layers / layer, 40000, b"e")

    with pytest.raises(OSError, match=EIO):
        read(disk, 32768, 4096)
    assert read(disk, 0, 4096) == b"d" * 4096
    write(neighbour, 0, b"n" * 512)
    assert read(neighbour, 0, 512) == b"n" * 512
    await service.close("disk")
    os.truncate(node.layers / layer, 8192)
    with pytest.raises(Corrupt, match=f"cannot open again: the layer {layer} is damaged"):
        await service.open_disk("again", [layer], MIB)


async def test_a_full_host_disk_holds_a_write_up_or_fails_a_seal_and_loses_nothing(tmp_path, transport):
    node = Node(tmp_path, transport)
    node.layers.mkdir()
    mounts.mount("small", node.layers, "tmpfs", options="size=2m")
    service = await node.start()
    try:
        disk = await service.open_disk("disk", [], 64 * MIB)
        data = random.Random(0).randbytes(256 * KIB)
        write(disk, 0, data)
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
            (node.layers / "ballast").write_bytes(bytes(2 * MIB))

        waiting = asyncio.ensure_future(asyncio.to_thread(write, disk, MIB, b"new" * 4096))

        async def waits():
            return (await service.load("disk"))[1]

        await eventually(waits, "the write waits for room")
        with pytest.raises(NoCapacity, match="cannot seal disk: the node's disk is full"):
            await service.seal("disk", layer := new_id())
        with pytest.raises(NoCapacity, match="disk is full"):
            await node.layer(MIB, {0: b"x"})
        assert sorted(os.listdir(node.layers)) == ["ballast", "drafts", "tops"]
        assert (await service.stack("disk"), os.listdir(node.layers / "drafts")) == ([], [])
        assert read(await service.open_disk("other", [], MIB), 0, 512) == bytes(512)

        (node.layers / "ballast").unlink()
        await waiting
        write(disk, 0, b"o" * 4096)
        write(disk, 2 * MIB, b"later" * 4096)
        assert await service.seal("disk", layer)
        clone = await service.open_disk("clone", [layer], 64 * MIB)
        assert read(clone, 0, len(data)) == b"o" * 4096 + data[4096:]
        assert read(clone, 2 * MIB, 20480) == b"later" * 4096
        assert read(clone, MIB, 12288) == b"new" * 4096
    finally:
        await node.shutdown()
        mounts.unmount(node.layers)


FAKE_NODELET = """
import asyncio, pathlib, sys
from tests.disks.node import Node

async def main():
    service = await Node(pathlib.Path(sys.argv[1]), sys.argv[2]).start()
    print(await service.open_disk("disk", [], 1 << 20), flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


async def test_disks_outlive_a_killed_nodelet_and_the_next_one_finds_them(tmp_path, transport):
    node = Node(tmp_path, transport)
    command = [sys.executable, "-c", FAKE_NODELET, tmp_path, transport]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as nodelet:
        disk = Path(nodelet.stdout.readline().strip())
        os.killpg(nodelet.pid, signal.SIGKILL)
    try:
        write(disk, 0, b"while nobody looked".ljust(512))
    finally:
        service = await node.start()
    try:
        assert await service.devices() == {"disk": disk}
        layer = await node.seal("disk")
        await node.detach()
        service = await node.start()
        assert await service.stack("disk") == [layer]
        assert read(disk, 0, 512) == b"while nobody looked".ljust(512)
    finally:
        await node.shutdown()
    assert (node.processes(), node.mounts(), os.listdir(node.layers)) == ([], [], [layer])
    assert not disk.exists()


async def test_a_block_server_that_dies_takes_only_its_own_disks_and_is_replaced(tmp_path, transport):
    node = Node(tmp_path, transport, servers=2)
    service = await node.start()
    try:
        disks = {name: await service.open_disk(name, [], MIB) for name in "abcd"}
        for name, disk in disks.items():
            write(disk, 0, name.encode() * 512)
        held = {name: disk.open("rb", buffering=0) for name, disk in disks.items()}
        marks = node.ublk_marks()
        os.kill(node.processes()[0], signal.SIGKILL)

        lost = await service.lost()
        assert len(lost) == 2
        assert await service.devices() == {name: disks[name] for name in disks if name not in lost}
        for name, file in held.items():
            if name in lost:
                assert not gives_data(file)
                with pytest.raises(NotFound):
                    await service.seal(name, new_id())
                await service.close(name)
            else:
                assert file.read(512) == name.encode() * 512
            with contextlib.suppress(OSError):
                file.close()
        for name in lost:
            assert read(await service.open_disk(name, [], MIB), 0, 512) == bytes(512)
        assert (len(node.processes()), len(list(node.layers.glob("tops/*/*")))) == (2, 2)
    finally:
        await node.shutdown()
    assert not any(map(ublk.marked, marks))


async def test_more_disks_than_some_kernels_allow_ublk_devices(tmp_path, transport):
    node = Node(tmp_path, "auto" if transport == "ublk" else transport)
    service = await node.start()
    try:
        disks = await asyncio.gather(*(service.open_disk(str(number), [], MIB) for number in range(70)))
        assert sum(disk.is_block_device() == (transport == "ublk") for disk in disks) > 8
        for number, disk in enumerate(disks):
            write(disk, 0, b"%4096d" % number)
        assert [int(read(disk, 0, 4096)) for disk in disks] == list(range(70))
    finally:
        await node.shutdown()


@pytest.mark.smoke
async def test_closing_gives_everything_back(node):
    service, stack = node.service, []
    for number in range(12):
        disk = await service.open_disk("disk", stack, MIB)
        write(disk, number * 512, b"s" * 512)
        stack.append(await node.seal("disk"))
        write(disk, 0, b"dropped")
        await service.close("disk")
    await eventually(lambda: not node.open_files(), "the server has closed every layer")
    await eventually(lambda: not list(node.layers.glob("tops/*/*")), "the tops are gone")
    assert await service.devices() == {}
    marks = node.ublk_marks()
    # All but the spares of ublk.
    await eventually(lambda: sum(len(ublk.marked(mark)) for mark in marks) <= 8, "the devices are gone")
    await node.shutdown()
    assert not any(map(ublk.marked, marks))
