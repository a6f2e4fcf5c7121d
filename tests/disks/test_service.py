"""Memory files, packing, limits and mistakes: all that does not depend on the disks' transport."""

import asyncio
import errno
import mmap
import os
import random
import signal
import subprocess

import pytest

from aenv_core.errors import AenvError, AlreadyExists, InvalidArgument, NotFound
from aenv_nodelet.linux import mounts
from overlaybd import FileSource, tar, zfile
from tests.disks.node import KIB, MIB, Node, new_id, read, write
from tests.framework.waiting import eventually

JAILED_UID = 0x71000000


@pytest.fixture(scope="module")
def transport():
    return "fuse"


def mapped(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE) as memory:
        content = memory[:]
        memory[:5] = b"dirty"
        return content


async def test_all_users_of_a_memory_file_share_one_page_cache(node, tmp_path):
    data = random.Random(0).randbytes(4 * MIB)
    stack = [await node.layer(4 * MIB, {0: data}), await node.layer(4 * MIB, {4096: bytes(4096)})]
    expected = data[:4096] + bytes(4096) + data[8192:]
    memory = await node.service.open_memory("memory", stack, 4 * MIB)
    assert mapped(memory) == expected

    before = node.bytes_moved()
    assert await node.service.open_memory("memory", stack, 4 * MIB) == memory
    (bound := tmp_path / "bound").touch()
    mounts.bind(memory, bound)
    try:
        assert mapped(bound) == mapped(memory) == expected
    finally:
        mounts.unmount(bound)
    assert node.bytes_moved() - before < 16 * KIB
    with pytest.raises(OSError, match=os.strerror(errno.EROFS)):
        write(memory, 0, b"x")


async def test_a_name_that_is_used_again_shows_none_of_its_old_pages(node):
    old, new = [await node.layer(MIB, {0: letter * MIB}) for letter in (b"o", b"n")]
    first = await node.service.open_memory("memory", [old], MIB)
    assert mapped(first) == b"o" * MIB
    with pytest.raises(AlreadyExists):
        await node.service.open_memory("memory", [new], MIB)
    with first.open("rb"):
        await node.service.close("memory")
        assert mapped(await node.service.open_memory("memory", [new], MIB)) == b"n" * MIB
    assert not first.exists()


async def test_another_uid_reaches_a_file_that_is_bound_for_it_and_no_other(node, tmp_path):
    disk = await node.service.open_disk("disk", [], MIB)
    (jail := tmp_path / "jail").mkdir()
    (jail / "disk").touch()
    jail.chmod(0o755)
    (run := node.folder / "run").chmod(0o711)

    def as_jailed(script, folder):
        done = subprocess.run(
            ["sh", "-c", script], cwd=folder, user=JAILED_UID, group=JAILED_UID, check=False
        )
        return done.returncode == 0

    mounts.bind(disk, jail / "disk")
    try:
        assert as_jailed("printf jailed 1<>disk", jail)
        assert not as_jailed(": >disk", jail)
    finally:
        mounts.unmount(jail / "disk")
    assert read(disk, 0, 6) == b"jailed"
    assert not as_jailed(f"head -c1 {disk.relative_to(run)}", run)


async def test_a_compressed_layer_is_served_and_a_flipped_bit_in_it_is_an_io_error(node, tmp_path):
    data = random.Random(0).randbytes(MIB)
    zfile.compress(FileSource(node.layers / await node.layer(MIB, {0: data})), tmp_path / "z")
    tar.wrap(FileSource(tmp_path / "z"), path := node.layers / new_id())
    disk = await node.service.open_disk("disk", [path.name], MIB)
    assert read(disk, 0, MIB) == data
    place = path.read_bytes().index(data[:64])
    write(path, place, bytes([data[0] ^ 1]))
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        read(disk, 0, 4096)


async def test_400_devices_share_a_stack_of_255_layers(node):
    service = node.service
    disk = await service.open_disk("builder", [], MIB)
    for number in range(255):
        write(disk, number * 512, bytes([number]) * 1024)
        await node.seal("builder")
    stack, expected = await service.stack("builder"), read(disk, 0, MIB)
    assert expected[: 255 * 512 : 512] == bytes(range(255))
    await service.close("builder")

    disks = await asyncio.gather(*(service.open_disk(f"disk-{n}", stack, MIB) for n in range(400)))
    sealed = [path.name for path in node.open_files() if path.parent == node.layers]
    assert (sorted(sealed), len(node.mounts())) == (sorted(stack), 1)
    for number, disk in enumerate(disks):
        write(disk, MIB - 4, b"%4d" % number)
    assert [int(read(disk, MIB - 4, 4)) for disk in disks] == list(range(400))
    assert all(read(disk, 0, MIB - 4) == expected[:-4] for disk in disks[::40])


async def test_mistakes_are_named_and_change_nothing(node, tmp_path):
    service = node.service
    layer, missing = await node.layer(MIB, {0: b"data"}), new_id()
    disk = await service.open_disk("disk", [layer], MIB)
    write(disk, 0, b"D")
    mistakes = [
        (NotFound, missing, service.open_disk("new", [missing], MIB)),
        (NotFound, missing, node.packers.merge([missing], MIB, new_id(), bottom=True)),
        (NotFound, missing, service.replace("disk", [layer], missing)),
        (NotFound, "nothing", node.packers.pack(tmp_path / "nothing", new_id())),
        (NotFound, "no such device", service.stack("new")),
        (InvalidArgument, "lower-case UUID", service.open_disk("new", ["../../etc/passwd"], MIB)),
        (InvalidArgument, "lower-case UUID", service.seal("disk", "tops")),
        (InvalidArgument, "at most 4096", service.open_disk("new", [layer] * 4097, MIB)),
        (InvalidArgument, "multiple of 512", service.open_disk("new", [], 1000)),
        (InvalidArgument, "its size is 0", service.open_memory("new", [], 0)),
        (InvalidArgument, "more than 4096", service.open_disk("new", [layer], 4096)),
        (InvalidArgument, "not a run", service.replace("disk", [layer, missing], layer)),
        (AlreadyExists, "is open", service.open_disk("disk", [], MIB)),
        (AlreadyExists, layer, service.seal("disk", layer)),
        (AlreadyExists, layer, node.packers.merge([layer], MIB, layer, bottom=True)),
    ]
    for kind, words, call in mistakes:
        with pytest.raises(kind, match=words):
            await call
    assert (await service.devices(), await service.stack("disk")) == ({"disk": disk}, [layer])
    assert (read(disk, 0, 4), sorted(os.listdir(node.layers))) == (b"Data", sorted([layer, "drafts", "tops"]))


async def test_a_file_of_holes_makes_no_layer(node, tmp_path):
    with (tmp_path / "holes").open("wb") as file:
        file.truncate(1 << 30)
    assert not await node.packers.pack(tmp_path / "holes", layer := new_id())
    assert not (node.layers / layer).exists()


async def test_a_pack_that_is_stuck_stalls_no_disk_and_leaves_nothing_when_it_ends(node, tmp_path):
    os.mkfifo(never_opens := tmp_path / "fifo")
    cancelled, killed = (asyncio.create_task(node.packers.pack(never_opens, new_id())) for _ in range(2))
    first = await eventually(lambda: node.processes("layers.packers"), "a packer runs")
    write(await node.service.open_disk("disk", [], MIB), 0, b"x")
    layer = await node.seal("disk")
    await node.packers.merge([layer], MIB, merged := new_id(), bottom=True)
    others = {*node.processes("layers.packers")}

    cancelled.cancel()
    second = await eventually(
        lambda: {*node.processes("layers.packers")} - others, "the next pack has its turn"
    )
    assert first[0] not in node.processes("layers.packers")
    os.kill(second.pop(), signal.SIGKILL)
    with pytest.raises(AenvError, match="died"):
        await killed
    packed = await node.layer(MIB, {0: b"x"})
    assert {path.name for path in node.layers.iterdir() if path.is_file()} == {layer, merged, packed}
    assert not os.listdir(node.layers / "drafts")


async def test_a_start_that_is_cut_short_leaves_no_server(tmp_path):
    node = Node(tmp_path, "fuse", servers=2)
    starting = asyncio.create_task(node.start())
    while not (tmp_path / "run/disks/1/control").exists():
        await asyncio.sleep(0)
    starting.cancel()
    await asyncio.wait([starting])
    assert (starting.cancelled(), node.processes(), node.mounts()) == (True, [], [])


async def test_calls_that_are_cancelled_still_happen_in_order(node):
    async def cancel(call):
        task = asyncio.create_task(call)
        await asyncio.sleep(0)
        assert task.cancel()

    await cancel(node.service.open_disk("disk", [], MIB))
    await node.service.close("disk")
    write(await node.service.open_disk("disk", [], MIB), 0, b"x")
    await cancel(node.service.seal("disk", layer := new_id()))
    assert await node.service.stack("disk") == [layer]
