"""store.proto, on both backends."""

import asyncio
import hashlib
import random

import pytest

from aenv_core import blobs
from aenv_core.errors import AlreadyExists, Corrupt, InvalidArgument, NotFound, Unsupported, WrongState
from aenv_core.v1 import store_pb2 as pb
from aenv_store import layout
from aenv_store.blobs import CHUNK_BYTES
from tests.store.stores import MIB, content, describe, has, put, put_manifest, put_ref, read


async def names(store, prefix="", limit=0):
    request, found = pb.ListRefsRequest(prefix=prefix, limit=limit), []
    while True:
        page = await store.ListRefs(request)
        found += [ref.name for ref in page.refs]
        if not page.more:
            return found
        request.after = found[-1]


async def test_a_file_goes_up_once_and_comes_down_whole(store, storage, tmp_path):
    for size in (0, 1, CHUNK_BYTES, 17 * MIB + 3):
        (source := tmp_path / "source").write_bytes(data := content(size))
        assert not await has(store, describe(data))
        blob = await blobs.upload(store, source)
        await blobs.download(store, blob, tmp_path / "copy")
        assert (blob, describe((tmp_path / "copy").read_bytes())) == (describe(data), describe(data))
    store.PutBlob = None
    assert await blobs.upload(store, source) == blob
    assert not storage.unfinished()


async def test_any_range_reads_back_and_the_table_hashes_each_chunk(store):
    data = content(2 * MIB + 1234)
    blob = await put(store, data, step=300_007)
    table = await store.GetChunkTable(pb.Digest(digest=blob.digest))
    chunks = [data[start : start + table.chunk_size] for start in range(0, len(data), table.chunk_size)]
    assert (table.blob_size, table.hashes) == (
        len(data),
        b"".join(hashlib.sha256(c).digest() for c in chunks),
    )
    dice = random.Random(1)
    edges = [0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, MIB, MIB + 1, len(data) - 1, len(data)]
    for _ in range(20):
        start, stop = sorted(dice.sample([*edges, dice.randrange(2, CHUNK_BYTES - 1)], 2))
        assert describe(await read(store, blob, start, stop - start)) == describe(data[start:stop])
    assert (await read(store, blob, len(data) - 5), await read(store, blob, len(data))) == (data[-5:], b"")
    for offset, length in ((len(data) + 1, 0), (1, len(data))):
        with pytest.raises(InvalidArgument, match=f"it has {len(data)}"):
            await read(store, blob, offset, length)
    with pytest.raises(NotFound):
        await read(store, describe(b"another"))


async def test_an_upload_that_is_not_what_it_announced_leaves_nothing(store, storage):
    for data in (content(100), content(9 * MIB)):
        for wrong in (data[:-1], data + b"x", data[:-1] + bytes([data[-1] ^ 1])):
            with pytest.raises(Corrupt):
                await put(store, wrong, blob=describe(data))
    with pytest.raises(InvalidArgument, match="2 MiB"):
        await put(store, data, step=3 * MIB)
    with pytest.raises(InvalidArgument, match="first piece"):
        await store.PutBlob(iter([pb.BlobPiece(data=b"x")]))
    for blob in (pb.Blob(digest="sha256:../../x"), pb.Blob(digest=describe(b"").digest, size=1 << 40)):
        with pytest.raises(InvalidArgument):
            await put(store, b"", blob=blob)
    assert (storage.keys(), storage.unfinished()) == (["layout"], [])


async def test_publishing_goes_blobs_then_manifest_then_ref(store):
    layer = pb.Layer(id="a", blob=describe(b"layer"))
    manifest = pb.Manifest(format_version=1, disk=pb.LayerStack(layers=[layer]))
    manifest.machine.state.CopyFrom(describe(b"state"))
    for data in (b"layer", b"state"):
        with pytest.raises(WrongState, match=f"lacks its blob {describe(data).digest}"):
            await store.PutManifest(manifest)
        await put(store, data)
    with pytest.raises(WrongState, match="not published"):
        await store.PutManifest(pb.Manifest(format_version=1, disk=pb.LayerStack(layers=[pb.Layer(id="b")])))
    with pytest.raises(InvalidArgument, match="format version 2"):
        await store.PutManifest(pb.Manifest(format_version=2))
    with pytest.raises(WrongState, match="lacks its manifest"):
        await put_ref(store, "a", describe(b"none").digest)

    digest = await store.PutManifest(manifest)
    assert await store.GetManifest(digest) == manifest
    ref = await put_ref(store, "templates/a:default", digest.digest, note="é\n\0")
    assert await store.GetRef(pb.RefName(name=ref.name)) == ref
    await store.DeleteRef(pb.RefName(name=ref.name))
    for call in (store.GetRef, store.DeleteRef):
        with pytest.raises(NotFound):
            await call(pb.RefName(name=ref.name))


async def test_refs_list_in_the_order_of_their_names(store, storage):
    manifest = await put_manifest(store)
    given = ["a", "a/b", "a-b", "a.b/c", "a/b/c", "a0", "a/b:1", "A", "_", "b/" + "x" * 200, "a/b.ref"]
    for name in given:
        await put_ref(store, name, manifest)
    storage.write("refs/a/.nfs0001", b"a stray file")
    assert await names(store) == await names(store, limit=2) == sorted(given)
    assert await names(store, "a/", limit=1) == ["a/b", "a/b.ref", "a/b/c", "a/b:1"]
    assert await names(store, "none/") == []


async def test_a_name_never_becomes_a_path(store, storage):
    manifest = await put_manifest(store)
    before = storage.keys()
    for name in (
        "",
        "..",
        "../layout",
        "/a",
        "a/",
        "a//b",
        "a/./b",
        "a\\b",
        "a\0",
        "a\n",
        "é",
        "a,ref",
        "x" * 201,
    ):
        for call in (
            put_ref(store, name, manifest),
            store.GetRef(pb.RefName(name=name)),
            store.DeleteRef(pb.RefName(name=name)),
            store.ListRefs(pb.ListRefsRequest(prefix=f"{name}/")),
        ):
            with pytest.raises(InvalidArgument):
                await call
    assert storage.keys() == before
    longest = "/".join(["x" * 199] * 4) + "x"
    assert (await put_ref(store, longest, manifest)).name == longest
    with pytest.raises(InvalidArgument, match="800 bytes"):
        await put_ref(store, f"y{longest}", manifest)


async def test_replicas_share_a_repository_and_one_wins_a_name(store, stores, storage):
    replicas = [store, await stores.start(storage)] * 6
    manifest, data = await put_manifest(store), content(MIB)
    assert await asyncio.gather(*(put(one, data) for one in replicas[:4])) == [describe(data)] * 4
    assert await read(replicas[1], describe(data)) == data
    racing = [put_ref(one, "warm/k", manifest, if_absent=True, by=str(n)) for n, one in enumerate(replicas)]
    results = await asyncio.gather(*racing, return_exceptions=True)
    winners = [result for result in results if not isinstance(result, AlreadyExists)]
    assert winners == [await store.GetRef(pb.RefName(name="warm/k"))]

    async def come_and_go(one, name):
        for _ in range(4):
            await put_ref(one, name, manifest)
            await one.DeleteRef(pb.RefName(name=name))

    await asyncio.gather(*(come_and_go(one, f"paused/s/{n}") for n, one in enumerate(replicas[:4])))
    assert await names(store) == ["warm/k"]


async def test_damage_to_a_blob_is_never_served_and_a_new_upload_mends_it(store, storage, tmp_path):
    data = content(2 * MIB)
    blob = await put(store, data)
    key, at = layout.blob_key(blob.digest), MIB + CHUNK_BYTES + 5
    (target := tmp_path / "downloads/file").parent.mkdir()
    for damaged in (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], data[:at], data[:MIB], None):
        storage.write(key, damaged) if damaged else storage.delete(key)
        for call in (blobs.download(store, blob, target), read(store, blob, at, 1)):
            with pytest.raises(Corrupt, match=f"blob {blob.digest} is damaged"):
                await call
        if damaged:
            assert await read(store, blob, 10, 1000) == data[10:1010]
    assert not list(target.parent.iterdir())
    assert not await has(store, blob)
    assert await read(store, await put(store, data)) == data


async def test_a_flipped_bit_in_a_table_manifest_or_ref_is_found(store, stores, storage):
    blob, manifest = await put(store, b"data"), await put_manifest(store)
    await put_ref(store, "a", manifest)
    for key, call in [
        (layout.chunks_key(blob.digest), lambda: read(store, blob)),
        (layout.manifest_key(manifest), lambda: store.GetManifest(pb.Digest(digest=manifest))),
        (layout.ref_key("a"), lambda: store.GetRef(pb.RefName(name="a"))),
    ]:
        whole = storage.read(key)
        for at in (0, 5, len(whole) // 2, len(whole) - 1):
            storage.write(key, whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
            with pytest.raises(Corrupt, match="is damaged"):
                await call()
    storage.write("layout", b"aenv repository 2\n")
    with pytest.raises(Unsupported, match="not version 1"):
        await stores.start(storage)
