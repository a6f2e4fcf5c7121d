"""A cold sequential read through the store, beside a direct one: `python -m tests.store.speed [MiB]`."""

import asyncio
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from aenv_core import blobs
from aenv_core.v1.store_pb2 import ReadBlobRequest
from aenv_store import layout
from tests.framework.isolation import isolate
from tests.store.storages import Bucket, Folder, Minio
from tests.store.stores import MIB, Stores


def forget_cached_pages(folder):
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def measure(stores, storage, data_folder, source):
    store, process = await stores.spawn(storage)
    blob = await blobs.upload(store, source)

    def direct():
        with storage.open(layout.blob_key(blob.digest)) as file:
            while file.read(MIB):
                pass

    async def through_the_store():
        async for _ in store.ReadBlob(ReadBlobRequest(digest=blob.digest)):
            pass

    speeds = []
    for read in (lambda: asyncio.to_thread(direct), through_the_store):
        forget_cached_pages(data_folder)
        began = time.perf_counter()
        await read()
        speeds.append(blob.size / MIB / (time.perf_counter() - began))
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10
    name = storage.settings.get("backend", "posix_fs")
    print(
        f"{name}: {speeds[0]:.0f} MiB/s direct, {speeds[1]:.0f} through the store, which peaked at {peak} MiB"
    )


async def main(home, size_mib):
    with (source := home / "source").open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(size_mib))
    stores = Stores(home)
    async with stores.stack:
        await measure(stores, Folder(home / "repository"), home / "repository", source)
        stores.stack.callback((server := Minio(home / "minio")).stop)
        server.wait()
        await measure(stores, Bucket(server), home / "minio/data", source)


if __name__ == "__main__":
    isolate()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        uvloop.run(main(Path(folder), int(sys.argv[1]) if sys.argv[1:] else 1024))
