"""What a node sends to the repository, and what it does while that cannot take it."""

import asyncio
import random

import pytest

from aenv_core.errors import AenvError, Corrupt, NoCapacity
from aenv_core.v1.store_pb2 import MachineState, Manifest
from aenv_nodelet.layers import backlog, pages, state_checksum
from aenv_nodelet.layers.cache import Cache, new_part_id
from aenv_nodelet.layers.merging import MERGE_ABOVE
from aenv_nodelet.layers.states import descend
from overlaybd import FileSource, zfile
from tests.cache.nodes import KIB, MIB, content
from tests.framework.waiting import eventually

PAGE = pages.PAGE


def save(folder, files):
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)


def load(folder):
    paths = (path for path in folder.iterdir() if not path.name.startswith(state_checksum.PREFIX))
    return {path.name: path.read_bytes() for path in paths}


def capture(node, guest, files):
    """`guest` is the machine as it runs, and comes to descend from the capture."""
    manifest = Manifest(format_version=1, machine=guest)
    manifest.machine.id = new_part_id()
    save(node.cache.state(manifest.machine.id), files)
    descend(guest, manifest.machine.id)
    return manifest


async def cost(site, node, manifest):
    before = site.stored_bytes()
    await node.repository.publish(manifest)
    return site.stored_bytes() - before


async def test_a_layer_is_stored_compressed_and_once(site):
    manifest = site.maker.disk(b"".join(b"line %9d of a log\n" % n for n in range(200_000))[: 4 * MIB])
    unnamed = Manifest.FromString(manifest.SerializeToString())

    assert await cost(site, site.maker, manifest) < 2 * MIB
    await site.maker.detach()
    await site.maker.start()
    assert await cost(site, site.maker, unnamed) == 0


async def test_a_state_costs_its_changed_pages_wherever_they_moved_and_on_any_node(site):
    guest, heap = MachineState(), content(8 * MIB)
    await cost(site, site.maker, capture(site.maker, guest, {"pages-1.img": heap}))
    files = {"pages-2.img": content(3 * PAGE, 1) + heap[MIB:] + heap[:MIB], "core.img": b"registers"}
    second = capture(site.maker, guest, files)
    assert await cost(site, site.maker, second) < 32 * KIB

    node = await site.node(disks=False)
    await node.repository.fetch(second)
    assert load(node.cache.state(second.machine.id)) == files
    assert await cost(site, node, capture(node, guest, files | {"core.img": b"others"})) < 32 * KIB


async def test_a_forks_children_share_their_pages_though_their_origin_was_never_published(site):
    parent, heap = MachineState(), content(MIB)
    capture(site.maker, parent, {"pages": heap})
    children = [MachineState(ancestors=parent.ancestors) for _ in range(2)]

    first, second = [
        await cost(site, site.maker, capture(site.maker, child, {"pages": heap, "id": bytes([n])}))
        for n, child in enumerate(children)
    ]

    assert first > MIB > 32 * KIB > second


async def test_what_the_repository_has_lost_is_sent_again_or_named(site):
    guest, files = MachineState(), {"pages": content(MIB)}
    first, second = (capture(site.maker, guest, files | {"n": bytes([n])}) for n in range(2))
    for manifest in (first, second):
        await site.maker.repository.publish(manifest)
    template, node = await site.template(content(MIB, 1)), await site.node(disks=False)
    await node.repository.fetch(template)
    for blob in (first.machine.state, template.disk.layers[0].blob):
        site.blob_file(blob).unlink()

    await site.maker.repository.publish(second)
    await node.repository.fetch(second)

    assert load(node.cache.state(second.machine.id)) == files | {"n": b"\1"}
    with pytest.raises(Corrupt, match="this node has no whole copy"):
        await node.repository.publish(template)


@pytest.mark.parametrize("compressible", [True, False])
async def test_a_large_layer_is_compressed_only_if_that_makes_it_smaller(site, compressible):
    data = content(16 * MIB) + (b"text " * MIB if compressible else content(5 * MIB, 1))
    template = await site.template(data)
    blob = site.blob_file(template.disk.layers[0].blob)

    assert zfile.is_zfile(FileSource(blob)) == compressible
    assert (blob.stat().st_size < 17 * MIB) == compressible
    disk = await (await site.node()).open(template)
    assert await asyncio.to_thread(disk.read_bytes) == data


async def test_after_an_outage_only_what_did_not_arrive_is_sent(site):
    manifest = await site.template(content(MIB))
    sent = site.blob_file(manifest.disk.layers[0].blob).stat()
    manifest.disk.layers.extend(site.maker.disk(content(MIB, 1)).disk.layers)
    await site.stop_store()
    with pytest.raises(AenvError):
        await site.maker.repository.publish(manifest)
    assert site.maker.repository.unpublished(manifest) == [site.maker.cache.layer(manifest.disk.layers[1].id)]
    await site.start_store()

    async def published():
        [result] = await asyncio.gather(site.maker.repository.publish(manifest), return_exceptions=True)
        return isinstance(result, str)

    await eventually(published, "the store takes it")
    assert site.blob_file(manifest.disk.layers[0].blob).stat().st_ino == sent.st_ino
    assert site.maker.repository.unpublished(manifest) == []


@pytest.mark.parametrize("seed", range(3))
def test_generations_of_states_come_back_the_same_from_few_blobs(tmp_path, seed):
    chance, chain, heap = random.Random(seed), [], []
    for generation in range(40):
        for _ in range(chance.randrange(30)):
            page = chance.choice([chance.randbytes(PAGE)] * 8 + [bytes(PAGE), *heap[:1]])
            heap.insert(chance.randint(0, len(heap)), page)
        del heap[: chance.choice([0, 0, 0, 5, len(heap) * (generation == 30)])]
        cut = chance.randint(0, len(heap))
        files = {"a": b"".join(heap[:cut]), "b": b"".join(heap[cut:]) + b"tail\0" * generation, "empty": b""}
        folder, blob = tmp_path / f"{generation}", tmp_path / f"{generation}.blob"
        save(folder, files)

        used, hashes = pages.pack(folder, [pages.read_hashes(FileSource(path)) for path in chain], blob)
        chain = [*(chain[number] for number in used), blob]
        pages.unpack([FileSource(path) for path in chain], tmp_path / f"{generation}.out")

        assert load(tmp_path / f"{generation}.out") == files
        assert hashes == pages.read_hashes(FileSource(blob))
        assert len(chain) <= MERGE_ABOVE
    with pytest.raises(Corrupt, match="does not fit the blobs"):
        pages.unpack([FileSource(blob)], tmp_path / "short")


async def test_a_backlog_holds_pauses_back_and_then_refuses_them(tmp_path, monkeypatch):
    cache = Cache(tmp_path, limit=3 * MIB)
    waiting = backlog.Backlog(cache, 1)
    shared, own = (cache.layer(new_part_id()) for _ in range(2))
    for part in (shared, own):
        part.write_bytes(content(2 * MIB))

    async def pause(through=waiting):
        async with through.room("pause"):
            return True

    async with waiting.counting([shared]), waiting.counting([shared]):
        assert await pause()
        async with waiting.counting([shared, own]):
            held = asyncio.create_task(pause())
            await asyncio.sleep(0)
            assert not held.done()
        assert await held
    assert waiting.size == 0

    monkeypatch.setattr(backlog, "WAIT_SECONDS", 0)
    impatient = backlog.Backlog(cache, 1)
    async with impatient.counting([shared, own]):
        with pytest.raises(NoCapacity, match=r"4 MiB .* still waiting for the store"):
            await pause(impatient)
