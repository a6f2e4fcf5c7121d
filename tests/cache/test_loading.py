"""Disks whose layers are in the repository, read through a node's block cache."""

import asyncio
import errno
import os
import random
import signal
import subprocess

import pytest

from aenv_core.errors import Corrupt, Unavailable
from aenv_core.v1.store_pb2 import Layer
from aenv_nodelet.layers.cache import new_part_id
from aenv_nodelet.layers.packers import Packers
from tests.cache.nodes import KIB, MIB, content, flip, read
from tests.disks.node import write
from tests.framework.waiting import SCALE, eventually


async def read_all(path, size):
    return b"".join([await read(path, offset, MIB) for offset in range(0, size, MIB)])


async def test_a_disk_opens_and_changes_before_its_layer_is_downloaded(site):
    data = bytearray(content(32 * MIB))
    template, node = await site.template(data), await site.node()
    assert not node.loaders()

    disk = await node.open(template, "disk")
    assert await read(disk, 20 * MIB, 4 * KIB) == data[20 * MIB :][: 4 * KIB]
    # Less than a sector, so the rest of it has to be loaded.
    await asyncio.to_thread(write, disk, 9 * MIB + 1, b"new")
    data[9 * MIB + 1 : 9 * MIB + 4] = b"new"
    assert node.cached_bytes() < 2 * MIB

    sealed, merged = new_part_id(), new_part_id()
    assert await node.blocks.seal("disk", sealed)
    packers = Packers(node.cache.layers, 1, SCALE)
    await packers.merge([template.disk.layers[0].id, sealed], len(data), merged, bottom=True)
    await packers.close()
    assert await read_all(disk, len(data)) == data
    del template.disk.layers[:]
    template.disk.layers.append(Layer(id=merged))
    assert await read_all(await node.open(template), len(data)) == data


async def test_twenty_disks_ten_times_the_caches_size_all_read_right(site):
    limit, size = 16 * MIB, 8 * MIB
    node = await site.node(limit)
    disks = [await node.open(await site.template(content(size, seed))) for seed in range(20)]

    async def check(seed):
        data, offsets = content(size, seed), list(range(0, size, 512 * KIB))
        if seed % 2:
            random.Random(seed).shuffle(offsets)
        for offset in offsets:
            assert await read(disks[seed], offset, 512 * KIB) == data[offset : offset + 512 * KIB]

    await asyncio.gather(*map(check, range(20)))

    assert limit / 2 < node.cached_bytes() < limit + MIB


async def test_reads_wait_out_a_dead_store_and_hold_up_no_other_device(site_on_each_transport):
    site, data = site_on_each_transport, content(4 * MIB)
    node, template = await site.node(), await site.template(data)
    cold, doomed = await node.open(template), await node.open(template, "doomed")
    local = await node.open(node.disk(data[:MIB]))
    unseen = await site.template(content(MIB, 1))
    await site.stop_store()

    waiting = asyncio.create_task(read(cold, 2 * MIB, 4 * KIB))
    given_up = asyncio.create_task(read(doomed, 3 * MIB, 4 * KIB))
    with pytest.raises(Unavailable, match="cannot reach the store"):
        await node.open(unseen)
    assert await read(local, 0, MIB) == data[:MIB]
    assert await read(cold, 0, 4 * KIB) == data[: 4 * KIB]
    assert not waiting.done()
    assert not given_up.done()

    await node.blocks.abandon("doomed")
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        await given_up
    await site.start_store()
    assert await waiting == data[2 * MIB :][: 4 * KIB]


async def test_one_memory_files_misses_leave_room_for_anothers_faults(site):
    data = content(MIB)
    node = await site.node()
    cold = await node.open(await site.template(data * 16), memory=True)
    local = await node.open(node.disk(data), memory=True)
    await site.stop_store()

    def ask_for_many_pages():
        with cold.open("rb") as file:
            for offset in range(MIB, 15 * MIB, 8 * KIB):
                os.posix_fadvise(file.fileno(), offset, 4 * KIB, os.POSIX_FADV_WILLNEED)

    await asyncio.to_thread(ask_for_many_pages)

    assert await asyncio.to_thread(local.read_bytes) == data
    await site.start_store()
    assert await asyncio.to_thread(cold.read_bytes) == data * 16


async def test_reads_and_the_cache_outlive_the_loader_and_the_nodelet(site):
    data = content(8 * MIB)
    node = await site.node()
    disk = await node.open(await site.template(data))

    os.kill(*node.loaders(), signal.SIGKILL)
    assert await read(disk, 2 * MIB, MIB) == data[2 * MIB : 3 * MIB]

    await node.detach()
    assert not node.loaders()
    waiting = asyncio.create_task(read(disk, 5 * MIB, MIB))
    assert await read(disk, 2 * MIB, MIB) == data[2 * MIB : 3 * MIB]
    assert not waiting.done()
    await node.start()
    assert await waiting == data[5 * MIB : 6 * MIB]

    await eventually(lambda: node.loader.figures["fetched"], "the new loader has reported")
    assert node.loader.figures["cached"] > 2 * MIB > node.loader.figures["fetched"]["store"]


async def test_a_flipped_bit_is_mended_in_the_cache_and_an_error_in_the_repository(site):
    data = content(4 * MIB)
    template, node = await site.template(data), await site.node()
    disk = await node.open(template)
    assert await read(disk, 0, MIB) == data[:MIB]

    [cached] = node.block_files()
    for offset in (4, 16 + 5, 500 * KIB):  # two checksums, and data
        flip(cached, offset)
    assert await read(disk, 0, MIB) == data[:MIB]

    flip(site.blob_file(template.disk.layers[0].blob), 3 * MIB + 128 * KIB)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        await read(disk, 3 * MIB + 64 * KIB, 4 * KIB)
    for offset in range(MIB, 3 * MIB - 256 * KIB, 128 * KIB):
        assert await read(disk, offset, 128 * KIB) == data[offset:][: 128 * KIB]

    other = await site.template(content(MIB, 1))
    flip(site.blob_file(other.disk.layers[0].blob), 0)
    with pytest.raises(Corrupt, match="damaged in the repository"):
        await node.open(other)


async def test_on_a_full_disk_blocks_make_way_and_layers_are_still_published(site, tmp_path):
    data, small = content(16 * MIB), tmp_path / "small"
    small.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "small", small], check=True)
    site.stack.callback(subprocess.run, ["umount", "-l", small], check=True)
    node = await site.node(folder=small)
    own = node.disk(data[: 2 * MIB])

    assert await read_all(await node.open(await site.template(data)), len(data)) == data

    with pytest.raises(OSError, match="No space"):
        (small / "filler").write_bytes(bytes(12 * MIB))
    await node.repository.publish(own)
    assert await read_all(await (await site.node()).open(own), 2 * MIB) == data[: 2 * MIB]
