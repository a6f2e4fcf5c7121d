"""Collection, with a collector of the test's own whose clock the test moves."""

import asyncio
import contextlib
import random
import subprocess
import time

import pytest
from google.protobuf.empty_pb2 import Empty

from aenv_core.config import load_settings
from aenv_core.errors import Corrupt, InvalidArgument, NoCapacity, NotFound, WrongState
from aenv_core.v1 import store_pb2 as pb
from aenv_core.v1.collection_pb2 import CheckRequest, NodeLease
from aenv_store import layout
from aenv_store.collection import collector
from aenv_store.rounds import Rounds
from aenv_store.server import open_backend
from tests.framework.waiting import eventually
from tests.scheduler.fake_nodelet import Gate
from tests.store.storages import Folder
from tests.store.stores import MIB, content, describe, has, put, put_ref, read

GRACE, DAY = 600, 86400
on_files = pytest.mark.parametrize("storage", ["posix_fs"], indirect=True)


class Collector:
    def __init__(self, backend):
        self.backend, self.ahead = backend, 0
        self.rounds = Rounds(backend, GRACE, lambda: time.time() + self.ahead)

    async def run(self, times=1, after=GRACE + 2):
        for _ in range(times):
            self.ahead += after
            await collector.collect(self.rounds)

    def hold(self, method, when):
        """Stops it before its first call of the backend's method whose key is wanted."""
        gate, original = Gate(), getattr(self.backend, method)

        async def held(key, *arguments, **options):
            if when(key):
                await gate()
            return await original(key, *arguments, **options)

        setattr(self.backend, method, held)
        return gate


@pytest.fixture
async def collectors(stores):
    async def make(storage):
        opening = open_backend(load_settings(stores.variables(storage)))
        return Collector(await stores.stack.enter_async_context(opening))

    return make


@pytest.fixture
async def gc(collectors, storage):
    return await collectors(storage)


async def publish(store, name, *contents):
    """As a node does it: sends what the repository lacks, and starts over if some of it has gone."""
    while True:
        for data in contents:
            if not await has(store, describe(data)):
                await put(store, data)
        layers = [pb.Layer(id="a", blob=describe(data)) for data in contents]
        with contextlib.suppress(WrongState):
            manifest = await store.PutManifest(
                pb.Manifest(format_version=1, disk=pb.LayerStack(layers=layers))
            )
            await put_ref(store, name, manifest.digest)
            return manifest.digest


async def delete(store, *names):
    for name in names:
        await store.DeleteRef(pb.RefName(name=name))


def under(storage, folder):
    keys = storage.keys()
    return [key for key in keys if key.startswith(folder)]


def kept(storage):
    """What the blobs hold. Looking through the store would protect them."""
    return {storage.read(key) for key in under(storage, "blobs/")}


async def refs(store):
    return [ref.name for ref in (await store.ListRefs(pb.ListRefsRequest())).refs]


async def damage(store, **options):
    found = await store.collection.Check(CheckRequest(**options))
    return {one.key: list(one.refs) for one in found.damage}


async def test_deleting_frees_what_nothing_else_needs_once_the_grace_is_over(store, storage, gc):
    template = await publish(store, "templates/a:default", b"base", b"a")
    await publish(store, f"warm/{template.removeprefix('sha256:')}/k", b"base", b"a", b"booted")
    await publish(store, "snapshots/s", b"base", b"s")
    await put(store, b"never named")
    await gc.run(2)
    assert kept(storage) == {b"base", b"a", b"booted", b"s"}

    await delete(store, "templates/a:default")
    await gc.run()
    await gc.run(after=GRACE / 2)
    assert await store.GetManifest(pb.Digest(digest=template))
    await gc.run(4)
    assert (kept(storage), await refs(store)) == ({b"base", b"s"}, ["snapshots/s"])

    await delete(store, "snapshots/s")
    await gc.run(2)
    assert [key.partition("/")[0] for key in under(storage, "")] == ["ballast", "layout", *["rounds"] * 3]


async def test_a_nodes_lease_keeps_blobs_until_it_is_replaced_or_a_day_old(store, storage, gc):
    await publish(store, "snapshots/s", b"one", b"two", b"three")
    for node, held in (("node-1", b"one"), ("node-2", b"two")):
        await store.collection.PutLease(NodeLease(node_id=node, digests=[describe(held).digest]))
    await delete(store, "snapshots/s")
    await gc.run(2)
    assert kept(storage) == {b"one", b"two"}
    await store.collection.PutLease(NodeLease(node_id="node-1"))
    await gc.run(2)
    assert kept(storage) == {b"two"}
    # After an outage of the store that outlasts the lease, the node still has the grace to renew it.
    await gc.run(after=DAY)
    await gc.run()
    assert kept(storage) == {b"two"}
    await gc.run()
    assert not kept(storage)
    for wrong in (NodeLease(node_id="../x"), NodeLease(), NodeLease(node_id="n", digests=["x"])):
        with pytest.raises(InvalidArgument):
            await store.collection.PutLease(wrong)


@on_files
async def test_cache_entries_go_after_a_week_unless_their_blobs_stay_anyway(store, storage, gc):
    await publish(store, "templates/a:default", b"image", b"built")
    await publish(store, "chains/c/1", b"image")
    await publish(store, "steps/1", b"image", b"step")
    await gc.run(3, after=2 * DAY)
    assert b"step" in kept(storage)
    await gc.run(3, after=2 * DAY)
    assert (kept(storage), await refs(store)) == ({b"image", b"built"}, ["chains/c/1", "templates/a:default"])


@pytest.mark.parametrize("moment", ["before the round is published", "before the leases are read again"])
async def test_garbage_that_is_named_again_behind_a_collectors_back_is_spared(store, storage, gc, moment):
    await publish(store, "a", b"old")
    await delete(store, "a")
    await gc.run()
    if moment == "before the round is published":
        gate = gc.hold("put", lambda key: key.startswith("rounds/"))
    else:
        listings = iter([False, True])
        gate = gc.hold("keys", lambda key: key == "leases/" and next(listings, False))
    collecting = asyncio.create_task(gc.run())
    await gate.reached.wait()

    store.PutBlob = None
    publishing = asyncio.create_task(publish(store, "b", b"old"))
    await eventually(lambda: under(storage, "leases/"), "it has its lease")
    gate.opened.set()
    await asyncio.gather(collecting, publishing)
    await gc.run(2)
    assert (kept(storage), await damage(store)) == ({b"old"}, {})


@pytest.mark.parametrize("folder", ["chunks/", "blobs/"])
async def test_an_upload_waits_for_a_deletion_that_is_under_way(store, storage, gc, folder):
    await put(store, b"old")
    await gc.run()
    gate = gc.hold("delete", lambda key: key.startswith(folder))
    collecting = asyncio.create_task(gc.run())
    await gate.reached.wait()
    writers = asyncio.gather(put(store, b"old"), publish(store, "b", b"old"))
    await eventually(lambda: len(under(storage, "leases/")) == 2, "both wait")
    gate.opened.set()
    await asyncio.gather(collecting, writers)
    assert (await read(store, describe(b"old")), await damage(store)) == (b"old", {})


@on_files
async def test_a_ref_to_a_manifest_that_has_lost_a_blob_is_refused(store, storage):
    manifest = await publish(store, "a", b"data")
    storage.delete(layout.chunks_key(describe(b"data").digest))
    with pytest.raises(WrongState, match="lacks its blob"):
        await put_ref(store, "b", manifest)


@on_files
@pytest.mark.parametrize("held", ["put", "delete"])
async def test_a_collector_that_stood_still_gives_way_to_another(store, storage, collectors, gc, held):
    await put(store, b"old")
    await gc.run()
    other = await collectors(storage)
    gate = gc.hold(held, lambda key: key.startswith(("rounds/", "chunks/")))
    stalled = asyncio.create_task(gc.run())
    await gate.reached.wait()
    other.ahead = gc.ahead
    await other.run(5)
    assert not kept(storage)
    gc.ahead = other.ahead
    if held == "put":
        await publish(store, "a", b"old")
    gate.opened.set()
    await stalled
    assert (kept(storage), await damage(store)) == ({b"old"} if held == "put" else set(), {})
    assert (await gc.rounds.latest()) == (await other.rounds.latest())


@on_files
async def test_replicas_that_collect_during_a_random_mix_never_break_a_ref(stores, storage):
    """Real collectors, at the shortest grace. Few contents, so that garbage is often named again."""
    replicas = [await stores.start(storage, grace_seconds="1") for _ in range(2)]
    contents = [b"%d" % number for number in range(24)]
    collected = set()

    async def work(seed):
        dice, name = random.Random(seed), f"snapshots/{seed}"
        while len(collected) < 5:
            chosen = dice.sample(contents, 2)
            await publish(dice.choice(replicas), name, *chosen)
            await asyncio.sleep(dice.random())
            for data in chosen:
                assert await read(dice.choice(replicas), describe(data)) == data
            await delete(dice.choice(replicas), name)
            before, present[seed] = present.get(seed, set()), set(storage.keys())
            collected.update(key for key in before - present[seed] if key.startswith("blobs/"))

    present = {}
    await asyncio.gather(*map(work, range(3)))
    assert not await damage(replicas[0])


async def test_check_names_each_damaged_object_and_damage_to_a_name_stops_collection(store, storage, gc):
    large = content(MIB)
    for name, data in (("flipped", large), ("cut", b"cut"), ("lost", b"lost"), ("table", b"table")):
        await publish(store, name, b"shared", data)
    manifest = await publish(store, "manifest", b"behind a manifest")
    await publish(store, "ref", b"behind a ref")
    assert not await damage(store)

    flipped, cut, lost, table = (
        layout.blob_key(describe(data).digest) for data in (large, b"cut", b"lost", b"table")
    )
    storage.write(flipped, large[:-1] + bytes([large[-1] ^ 1]))
    storage.write(cut, b"cu")
    storage.delete(lost)
    for key in (table.replace("blobs", "chunks"), layout.manifest_key(manifest), layout.ref_key("ref")):
        storage.write(key, storage.read(key) + b"x")
    expected = {cut: ["cut"], lost: ["lost"], table: ["table"], layout.ref_key("ref"): []}
    expected[layout.manifest_key(manifest)] = ["manifest"]
    assert await damage(store, quick=True) == expected
    assert await damage(store) == expected | {flipped: ["flipped"]}

    for name in ("manifest", "ref"):
        for _ in range(2):
            with pytest.raises(Corrupt, match="nothing is deleted"):
                await gc.run()
        assert {b"behind a manifest", b"behind a ref"} <= kept(storage)
        await delete(store, name)
    await gc.run(2)
    with pytest.raises(NotFound):
        await read(store, describe(b"behind a ref"))


@on_files
async def test_a_damaged_round_stops_neither_writers_nor_collection(store, storage, collectors, gc):
    await put(store, b"garbage")
    await gc.run()
    storage.write(layout.round_key(1), b"damaged")
    await publish(store, "a", b"data")
    await (await collectors(storage)).run(3)
    assert kept(storage) == {b"data"}


async def test_a_repository_that_is_full_to_the_last_block_can_still_be_emptied(stores, collectors, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", disk], check=True)
    stores.stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    store, gc = await stores.start(Folder(disk)), await collectors(Folder(disk))
    await publish(store, "a", content(3 * MIB))
    await gc.run()
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(6 * MIB))
    with pytest.raises(NoCapacity):
        await put(store, b"x")
    await delete(store, "a")
    with contextlib.suppress(OSError):
        (disk / "more").write_bytes(bytes(MIB))
    await gc.run(2)
    await publish(store, "b", content(2 * MIB))


async def test_usage_counts_each_blob_once_and_names_what_a_deletion_would_free(store):
    base, own, paused, leased, garbage = map(content, (1000, 200, 30, 4, 5))
    await publish(store, "templates/base:default", base)
    for name in ("snapshots/s", "taken/x/s", "templates/named:default"):
        await publish(store, name, base, own)
    await publish(store, "paused/x/1", base, paused)
    await put(store, garbage)
    await store.collection.PutLease(NodeLease(node_id="n", digests=[(await put(store, leased)).digest]))

    usage = await store.collection.GetUsage(Empty())

    assert {kind.name: kind.bytes for kind in usage.kinds} == {
        "templates": 1000,
        "snapshots": 200,
        "paused": 30,
        "leases": 4,
        "garbage": 5,
    }
    assert [(one.name, one.bytes) for one in usage.largest] == [("snapshots/s", 200), ("paused/x/1", 30)]


async def test_a_ref_on_any_page_of_a_listing_keeps_its_blobs(store, storage, gc, monkeypatch):
    monkeypatch.setattr("aenv_store.collection.survey._PAGE", 5)
    monkeypatch.setattr("aenv_store.backends.oss._PAGE_KEYS", 2)
    contents = {b"%d" % number for number in range(11)}
    await asyncio.gather(*(publish(store, f"snapshots/{data.decode()}", data) for data in contents))
    await delete(store, "snapshots/9")
    await gc.run(2)
    assert kept(storage) == contents - {b"9"}
