"""Parts that are damaged on the node's disk: mended from the repository, or refused, and never passed on."""

import asyncio
import errno
import os
import shutil
import subprocess

import pytest

from aenv_core import blobs
from aenv_core.assets import Assets
from aenv_core.errors import Corrupt
from aenv_core.v1.store_pb2 import Layer, LayerStack, MachineState, Manifest
from aenv_nodelet.layers.cache import Damaged, new_part_id
from aenv_nodelet.layers.packers import Packers
from aenv_nodelet.layers.repository import Repository
from overlaybd import zfile
from tests.cache.nodes import KIB, MIB, content, flip, read
from tests.cache.test_publishing import capture, load
from tests.disks.node import write
from tests.framework.waiting import SCALE

DATA = content(MIB)
HARMS = {
    "data": lambda path: flip(path, 500 * KIB),
    "header": lambda path: flip(path, 0),
    "checksums": lambda path: flip(path, 4 * KIB + MIB + 100),
    "index": lambda path: flip(path, path.stat().st_size - 8 * KIB),
    "end": lambda path: os.truncate(path, 300 * KIB),
}


def file_of(node, manifest):
    return node.cache.layer(manifest.disk.layers[-1].id)


async def test_a_published_layer_reads_and_merges_right_whatever_befalls_its_file(site):
    node = await site.node()
    packers = Packers(node.cache.layers, 1, SCALE)
    site.stack.push_async_callback(packers.close)
    for what, harm in HARMS.items():
        manifest = node.disk(DATA)
        await node.repository.publish(manifest)
        harm(file_of(node, manifest))

        assert await read(await node.open(manifest), 0, MIB) == DATA, what
        memory = await node.open(manifest, memory=True)
        assert await asyncio.to_thread(memory.read_bytes) == DATA, what
        await packers.merge([manifest.disk.layers[0].id], MIB, merged := new_part_id(), bottom=True)
        assert await read(await node.blocks.open_disk(merged, [merged], MIB), 0, MIB) == DATA, what


async def test_a_layer_in_use_is_an_error_until_it_is_published_and_is_mended_afterwards(site):
    node = await site.node()
    disk, layer = await node.blocks.open_disk("disk", [], MIB), Layer(id=new_part_id())
    await asyncio.to_thread(write, disk, 0, DATA)
    assert await node.blocks.seal("disk", layer.id)
    manifest = Manifest(format_version=1, disk=LayerStack(size=MIB, layers=[layer]))
    [gate] = node.blocks.gates(["disk"])

    flip(file_of(node, manifest), 500 * KIB)
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        await read(await node.open(manifest, "other"), 0, MIB)
    assert "do not match their checksums" in node.blocks.gates(["other"])[0]()

    flip(file_of(node, manifest), 500 * KIB)
    await node.repository.publish(manifest)
    flip(file_of(node, manifest), 500 * KIB)
    assert await read(disk, 0, MIB) == DATA
    assert not gate()


async def test_a_stand_in_that_names_another_blob_still_finds_its_own(site):
    template, node = await site.template(DATA), await site.node()
    await node.repository.fetch(template)
    flip(file_of(node, template), 50)
    assert await read(await node.open(template), 0, MIB) == DATA


async def test_a_damaged_layer_never_reaches_the_store(site):
    before = site.stored_bytes()
    for what in ("data", "header", "checksums", "index", "end"):
        manifest = site.maker.disk(DATA)
        assert not await site.maker.repository.find_damage(manifest)
        HARMS[what](file_of(site.maker, manifest))

        with pytest.raises(Damaged, match="is damaged on its node's disk"):
            await site.maker.repository.publish_as("snapshots/damaged", manifest)
        assert (await site.maker.repository.find_damage(manifest)).part == file_of(site.maker, manifest)
    assert site.stored_bytes() == before


async def test_nor_is_it_named_when_a_full_disk_has_it_sent_as_it_is(site, tmp_path):
    (small := tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=3m", "small", small], check=True)
    site.stack.callback(subprocess.run, ["umount", "-l", small], check=True)
    node = await site.node(folder=small, disks=False)
    manifest = node.disk(DATA)
    with pytest.raises(OSError, match="No space"):
        (small / "filler").write_bytes(bytes(3 * MIB))
    HARMS["data"](file_of(node, manifest))

    with pytest.raises(Damaged, match="do not match their checksums"):
        await node.repository.publish(manifest)
    assert not manifest.disk.layers[0].blob.digest


async def test_a_compressed_copy_that_is_damaged_on_its_way_is_made_again(site, monkeypatch):
    manifest, compress = site.maker.disk(DATA), zfile.compress
    with monkeypatch.context() as patch:
        patch.setattr(zfile, "compress", lambda *given: (compress(*given), flip(given[1], 500 * KIB)))
        with pytest.raises(Corrupt, match="damaged a compressed copy"):
            await site.maker.repository.publish(manifest)

    await site.maker.repository.publish(manifest)
    assert await read(await (await site.node()).open(manifest), 0, MIB) == DATA


@pytest.mark.parametrize("harm", [HARMS["data"], HARMS["end"], os.unlink], ids=["flipped", "cut", "gone"])
async def test_a_damaged_state_is_fetched_again_if_it_was_published_and_refused_if_not(site, harm):
    node, files = site.maker, {"pages-1.img": DATA, "core-1.img": b"registers"}
    published, unpublished = (capture(node, MachineState(), files) for _ in range(2))
    await node.repository.publish(published)
    for manifest in (published, unpublished):
        await node.cache.verify_state(state := node.cache.state(manifest.machine.id))
        harm(state / "pages-1.img")
    before = site.stored_bytes()

    await node.repository.fetch(published)
    assert load(node.cache.state(published.machine.id)) == files
    for use in (node.repository.fetch, node.repository.publish):
        with pytest.raises(Damaged, match="its files do not match their checksum"):
            await use(unpublished)
    assert site.stored_bytes() == before


async def test_a_damaged_tools_drive_is_not_published_and_gives_way_to_the_stores(site, tmp_path):
    assets, cache = Assets.load(site.settings.cache), site.maker.cache
    assets.tools.path = tmp_path / "tools"
    assets.tools.path.write_bytes(DATA)
    assets.tools.digest = blobs.describe(assets.tools.path).digest
    good = shutil.copy(assets.tools.path, tmp_path / "good")
    repository = Repository(site.store, cache, assets, SCALE)
    manifest = Manifest(format_version=1, machine=MachineState(tools=repository.tools))
    await repository.fetch(manifest)
    flip(cache.tools(repository.tools), 500 * KIB)

    with pytest.raises(Corrupt, match="no longer has the digest"):
        await repository.publish(manifest)
    await blobs.upload(site.store, good)
    await Repository(site.store, cache, assets, SCALE).fetch(manifest)
    assert cache.tools(repository.tools).read_bytes() == DATA
