"""Times loading on demand: `sudo .venv/bin/python -m benchmarks.cache [reads|s3|peers|starts]... [--mib N]`.

    reads   A cold read of a disk from end to end, beside a read of its blob's file; and each service's memory
    s3      The same with the repository in MinIO, beside a GET of the object
    peers   The same read from a peer, and the transfer alone
    starts  A create from a sandbox's first and 50th snapshots, with the node's cache warm and empty

Layers are random bytes, so a blob is as large as its disk. All runs in a network namespace of its own.
"""

import argparse
import asyncio
import contextlib
import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import iroh
import uvloop

from aenv_core import logs
from aenv_core.config import load_settings
from aenv_core.settings_types import Address
from aenv_nodelet.layers.loader.fetching import CHUNK, CHUNKS_PER_FETCH
from aenv_nodelet.layers.loader.peers import ALPN, Peer, Peers
from aenv_nodelet.layers.remote import Remote
from benchmarks.table import cpu_seconds
from tests.cache.nodes import MIB, TOKEN, Site, content, join
from tests.framework.isolation import isolate
from tests.store.storages import Bucket, Folder, Minio
from tests.store.stores import Stores

ROUNDS = 3
SNAPSHOTS = 50
CREATES = 15


class SiteOfProcesses(Site):
    """Its store has a process of its own."""

    def __init__(self, folder, storage):
        super().__init__(folder)
        self._stores, self._storage = Stores(folder), storage
        variables = self._stores.variables(storage)
        self._stores.variables = lambda _: variables
        self.settings = self.settings.model_copy(update={"store": load_settings(variables).store})

    async def start_store(self):
        await self.stack.enter_async_context(self._stores.stack)
        _, self.store_process = await self._stores.spawn(self._storage)

    async def large_template(self, mib):
        return await self.template(b"".join(content(MIB, seed) for seed in range(mib)))


def forget_pages(folder):
    """Drops the files from the host's page cache."""
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def speed(size, work):
    started = time.perf_counter()
    work()
    return size / MIB / (time.perf_counter() - started)


def drain(stream):
    with contextlib.closing(stream):
        while stream.read(MIB):
            pass


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10


async def read_disk(node, template):
    disk = await node.open(template)
    return await asyncio.to_thread(speed, template.disk.size, lambda: drain(disk.open("rb", buffering=0)))


async def reads(folder, mib, minio=None):
    for size in (mib // 4, mib):
        home = folder / str(size)
        storage = Bucket(minio) if minio else Folder(home / "repository")
        async with SiteOfProcesses(home, storage) as site:
            template, direct, cold, warm = await site.large_template(size), [], [], []
            blob = template.disk.layers[0].blob
            for _ in range(ROUNDS):
                forget_pages(folder / "minio" if minio else storage.path)
                direct.append(speed(blob.size, lambda: drain(open_object(site, storage, minio, blob))))  # noqa: B023
                forget_pages(folder / "minio" if minio else storage.path)
                node = await site.node(limit=2 * size * MIB)
                await node.open(template)
                pids = (site.store_process.pid, *node.loaders(), *node.block_servers())
                before = sum(map(cpu_seconds, pids))
                cold.append(await read_disk(node, template))
                cost = (sum(map(cpu_seconds, pids)) - before) * 1024 / size
                warm.append(await read_disk(node, template))
                loader = peak_mib(*node.loaders())
                await node.stop()
            direct, cold, warm = map(statistics.median, (direct, cold, warm))
            print(
                f"{size} MiB: direct {direct:.0f} MiB/s, cold {cold:.0f} ({cold / direct:.2f} of direct), "
                f"cached {warm:.0f}; {cost:.1f} CPU seconds a cold GiB; "
                f"peak MiB: loader {loader}, store {peak_mib(site.store_process.pid)}"
            )


def open_object(site, storage, minio, blob):
    if not minio:
        return site.blob_file(blob).open("rb", buffering=0)
    [key] = [key for key in storage.keys() if key.startswith("blobs/") and blob.digest[7:] in key]  # noqa: SIM118
    return minio.client.get_object(Bucket=storage.name, Key=f"team/aenv/{key}")["Body"]


async def s3(folder, mib):
    (folder / "minio").mkdir()
    minio = Minio(folder / "minio")
    try:
        minio.wait()
        await reads(folder, mib, minio)
    finally:
        minio.stop()


async def peers(folder, mib):
    async with SiteOfProcesses(folder, Folder(folder / "repository")) as site:
        template = await site.large_template(mib)
        (first, *others), addresses = await join(site, 1 + ROUNDS, limit=2 * mib * MIB, disks=True)
        await read_disk(first, template)
        speeds = [await read_disk(node, template) for node in others]
        sent = sum(node.loader.figures["fetched"].get("store", 0) for node in (first, *others))
        print(
            f"{mib} MiB from a peer: {statistics.median(speeds):.0f} MiB/s; the store sent {sent >> 20} MiB"
        )
        blob = template.disk.layers[0].blob
        found = await over_iroh(first.folder.name, addresses, Remote(blob.digest, blob.size))
        print(f"The transfer alone, with no hashing, caching or disk: {found:.0f} MiB/s")


async def over_iroh(holder, addresses, blob):
    caller, step = Peers("caller", TOKEN, None, 10), CHUNKS_PER_FETCH * CHUNK
    endpoint = await caller.bind(Address("127.0.0.1", 0))
    address = iroh.EndpointAddr(caller._public(holder), None, [str(addresses[holder])])
    peer = Peer(holder, await endpoint.connect(address, ALPN))

    async def fetch(offset):
        return len(await caller.read(peer, blob, offset, min(step, blob.size - offset)))

    started = time.perf_counter()
    assert sum(await asyncio.gather(*map(fetch, range(0, blob.size, step)))) == blob.size
    seconds = time.perf_counter() - started
    await endpoint.close()
    return blob.size / MIB / seconds


def starts():
    from tests.contract.test_anywhere import forget_everything
    from tests.framework.cluster import Cluster
    from tests.framework.sandboxes import create, sh

    def create_ms(snapshot):
        started = time.perf_counter()
        sandbox = create(snapshot, **cluster.options)
        sh(sandbox, "true")
        took = 1000 * (time.perf_counter() - started)
        sandbox.kill()
        return took

    cluster = Cluster()
    try:
        cluster.up()
        sandbox, snapshots = create(**cluster.options), []
        for number in range(SNAPSHOTS):
            sh(sandbox, f"head -c 1M /dev/urandom >file-{number}")
            snapshots.append(sandbox.create_snapshot().snapshot_id)
        sandbox.kill()
        pairs = [(create_ms(snapshots[0]), create_ms(snapshots[-1])) for _ in range(CREATES)]
        first, last = map(statistics.median, zip(*pairs, strict=True))
        print(f"create and command, warm: first {first:.0f} ms, 50th {last:.0f} ({last / first:.2f})")
        for name, snapshot in (("first", snapshots[0]), ("50th", snapshots[-1])):
            forget_everything(cluster)
            print(f"from the {name} on an empty node, with the loader's start: {create_ms(snapshot):.0f} ms")
    finally:
        cluster.destroy()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["reads", "s3", "peers", "starts"])
    parser.add_argument("--mib", type=int, default=1024, help="the size of a layer")
    arguments = parser.parse_args()
    isolate()
    logs.configure("benchmark", "warning")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    for part in arguments.parts:
        print(f"== {part}", flush=True)
        if part == "starts":
            starts()
            continue
        with tempfile.TemporaryDirectory() as folder:
            uvloop.run({"reads": reads, "s3": s3, "peers": peers}[part](Path(folder), arguments.mib))


if __name__ == "__main__":
    main()
