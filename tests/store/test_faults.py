import asyncio
import hashlib
import os
import re
import subprocess
from pathlib import Path

import pytest

from aenv_core import blobs
from aenv_core.config import load_settings
from aenv_core.errors import InvalidArgument, NoCapacity, Unavailable
from aenv_core.v1 import store_pb2 as pb
from aenv_store.server import open_backend
from tests.framework.waiting import eventually
from tests.store.flaky_network import FlakyNetwork
from tests.store.storages import Bucket, Folder, Minio
from tests.store.stores import MIB, content, describe, has, pieces, put, put_manifest, put_ref, read


async def stalling(data):
    for piece in list(pieces(data))[:-1]:
        yield piece
    await asyncio.Event().wait()


@pytest.fixture
async def network(minio):
    async with FlakyNetwork(minio.port) as network:
        yield network


async def test_a_large_blob_passes_in_flat_memory_and_a_killed_upload_leaves_no_blob(
    stores, storage, tmp_path
):
    store, process = await stores.spawn(storage)

    def peak_mib():
        return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10

    size_mib = 64 if isinstance(storage, Folder) else 144
    with (tmp_path / "large").open("wb") as file:
        file.truncate(size_mib * MIB)
    before = peak_mib()
    blob, hashed = await blobs.upload(store, tmp_path / "large"), hashlib.sha256()
    async for piece in store.ReadBlob(pb.ReadBlobRequest(digest=blob.digest)):
        hashed.update(piece.data)
    assert f"sha256:{hashed.hexdigest()}" == blob.digest
    assert peak_mib() - before < size_mib

    data = content(10 * MIB)
    upload = asyncio.create_task(store.PutBlob(stalling(data)))
    await eventually(storage.unfinished, "the upload has begun")
    process.kill()
    with pytest.raises(Unavailable):
        await upload
    store = await stores.start(storage)
    assert (await has(store, blob), await has(store, describe(data))) == (True, False)
    async with open_backend(load_settings(stores.variables(storage))) as backend:
        await backend.sweep(3600)
        assert storage.unfinished()
        await backend.sweep(-5)
        assert not storage.unfinished()
    assert await read(store, await put(store, data)) == data


async def test_a_client_that_hangs_up_during_an_upload_leaves_nothing(store, storage):
    upload = asyncio.create_task(store.PutBlob(stalling(content(10 * MIB))))
    await eventually(storage.unfinished, "the upload has begun")
    upload.cancel()
    await eventually(lambda: not storage.unfinished(), "the upload is dropped")
    assert storage.keys() == ["layout"]


async def test_nothing_is_acknowledged_before_it_is_flushed(stores, tmp_path, monkeypatch):
    folder = Folder(tmp_path / "repository")
    store, flushed, fsync = await stores.start(folder), [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (flushed.append(os.fstat(fd).st_ino), fsync(fd)))
    await put(store, b"data")
    await put_ref(store, "a/b", await put_manifest(store))
    for key in set(folder.keys()) - {"layout"}:
        after = flushed[flushed.index((folder.path / key).stat().st_ino) :]
        assert {(folder.path / parent).stat().st_ino for parent in Path(key).parents} <= set(after)


@pytest.mark.parametrize("backend", ["posix_fs", "oss"])
async def test_a_full_disk_is_named_and_loses_nothing(backend, stores, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "tmpfs", disk], check=True)
    stores.stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    if backend == "oss":
        stores.stack.callback((server := Minio(disk)).stop)
        server.wait()
    storage = Bucket(server) if backend == "oss" else Folder(disk)
    store = await stores.start(storage)
    kept = await put(store, b"kept")
    subprocess.run(["mount", "-o", "remount,size=4m", disk], check=True)
    # On one drive, MinIO calls it an internal error, and gives the cause in its message.
    with pytest.raises(NoCapacity if backend == "posix_fs" else Unavailable, match=r"is full|no space left"):
        await put(store, data := content(6 * MIB))
    assert (await read(store, kept), await has(store, describe(data))) == (b"kept", False)
    subprocess.run(["mount", "-o", "remount,size=256m", disk], check=True)
    await put(store, data)
    assert await read(store, describe(data)) == data


async def test_s3_that_is_down_is_unavailable_and_never_empty(stores, bucket, network):
    store = await stores.start(bucket, endpoint=network.url)
    blob, ref = await put(store, b"data"), await put_ref(store, "a", await put_manifest(store))
    network.down = True
    calls = [
        put(store, content(9 * MIB)),
        read(store, blob),
        has(store, blob),
        store.GetRef(pb.RefName(name="a")),
        store.ListRefs(pb.ListRefsRequest()),
    ]
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(error, Unavailable)
        assert f"cannot use the bucket {bucket.name}" in str(error)
    network.down = False
    assert await store.GetRef(pb.RefName(name="a")) == ref


async def test_throttling_lost_replies_and_cut_downloads_are_ridden_out(stores, bucket, network):
    store = await stores.start(bucket, endpoint=network.url)
    manifest, data = await put_manifest(store), content(9 * MIB)
    network.throttle += [b"PUT", b"GET"]
    blob = await put(store, data)
    network.cut_after += [2 * MIB + 5, 100_000, 3 * MIB]
    assert describe(await read(store, blob)) == blob
    network.lose_reply.append(b"PUT")
    ref = await put_ref(store, "a", manifest, if_absent=True)
    assert await store.GetRef(pb.RefName(name="a")) == ref
    assert network.throttle == network.cut_after == network.lose_reply == []


async def test_slow_s3_slows_the_sender_down(stores, bucket, network):
    store, sent = await stores.start(bucket, endpoint=network.url), 0
    data = bytes(96 * MIB)

    async def counted():
        nonlocal sent
        for piece in pieces(data):
            if sent == 2:
                await eventually(bucket.unfinished, "the upload has begun")
                network.flowing.clear()
            yield piece
            sent += 1

    upload = asyncio.create_task(store.PutBlob(counted()))
    await eventually(lambda: network.held >= 3 and sent > 32, "as many parts wait as may")
    assert not await has(await stores.start(bucket), describe(data))
    assert sent < 80
    network.flowing.set()
    assert await has(store, await upload)


async def test_wrong_settings_are_named_at_the_start(stores, bucket):
    for overrides, kind, cause in [
        ({"region": ""}, InvalidArgument, "needs store.region"),
        ({"backend": "posix_fs"}, InvalidArgument, "need store.backend"),
        ({"secret_access_key": ""}, InvalidArgument, "go together"),
        ({"prefix": "a/../b"}, InvalidArgument, "AENV_STORE_PREFIX"),
        ({"bucket": "no-such-bucket"}, Unavailable, "NoSuchBucket"),
        ({"secret_access_key": "a-wrong-secret"}, Unavailable, "SignatureDoesNotMatch"),
    ]:
        with pytest.raises(kind, match=cause) as refusal:
            await stores.start(bucket, **overrides)
        assert "-secret" not in str(refusal.value)


async def test_credentials_come_from_the_usual_chain_if_the_settings_have_none(stores, bucket, monkeypatch):
    unset = {"access_key_id": "", "secret_access_key": ""}
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(Unavailable, match="Unable to locate credentials"):
        await stores.start(bucket, **unset)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", bucket.settings["access_key_id"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", bucket.settings["secret_access_key"])
    store = await stores.start(bucket, **unset)
    assert await read(store, await put(store, b"data")) == b"data"


async def test_uploads_leave_a_reserve_on_the_disk(stores, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "tmpfs", disk], check=True)
    stores.stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    store, data = await stores.start(folder := Folder(disk)), content(20 * MIB)

    async def beside_another_writer():
        for number, piece in enumerate(pieces(data)):
            if number == 3:
                await eventually(folder.unfinished, "the upload has begun")
                (disk / "neighbour").write_bytes(bytes(77 * MIB))
            yield piece

    for upload in (beside_another_writer(), pieces(data)):
        with pytest.raises(NoCapacity, match="less than 5 MiB free"):
            await store.PutBlob(upload)
        assert (folder.unfinished(), await has(store, describe(data))) == ([], False)
    await put(store, content(16 * MIB))
    (disk / "another").write_bytes(bytes(4 * MIB))
    assert await put_ref(store, "small/objects/may/use/the/reserve", await put_manifest(store))
    (disk / "neighbour").unlink()
    assert await read(store, await put(store, data)) == data
