"""A real store, and the storage of real nodes: all of a nodelet that is below its runtime."""

import asyncio
import contextlib
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aenv_core import rpc
from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.settings_types import Address
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.nodelet_pb2 import NodeInfo
from aenv_core.v1.scheduler_pb2_grpc import SchedulerServicer, add_SchedulerServicer_to_server
from aenv_core.v1.store_pb2 import Layer, LayerStack, Manifest
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_nodelet.devices.service import BlockService
from aenv_nodelet.layers import block_file
from aenv_nodelet.layers.cache import Cache, new_part_id
from aenv_nodelet.layers.loader.link import LoaderLink
from aenv_nodelet.layers.repository import Repository
from aenv_store import server
from overlaybd import pack_sparse
from tests.disks.node import read as read_device
from tests.framework.folders import file_sizes
from tests.framework.waiting import SCALE, eventually

TOKEN = "a-token-for-tests"
KIB, MIB = 1 << 10, 1 << 20


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def content(size, seed=0):
    return random.Random(seed).randbytes(size)


async def read(path, offset, length):
    """In a thread, as the read may need this process to serve it."""
    return await asyncio.to_thread(read_device, path, offset, length)


def flip(path, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 4]), offset)


class Site:
    """A store, and the nodes that use it."""

    def __init__(self, folder, transport="fuse"):
        self.folder = folder
        self.stack = contextlib.AsyncExitStack()
        self.settings = Settings(
            home=folder,
            cluster_token=TOKEN,
            deadline_scale=SCALE,
            log_level="warning",
            store={"listen": f"127.0.0.1:{free_port()}"},
            scheduler={"listen": f"127.0.0.1:{free_port()}"},
            node={"block_servers": 1, "disk_transport": transport},
        )
        self._serving = contextlib.AsyncExitStack()
        self.nodes = []

    async def __aenter__(self):
        # The store runs in this process, and needs threads while reads hold theirs.
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(64))
        await self.start_store()
        self.stack.push_async_callback(self.stop_store)
        connection = rpc.Connection("the store", self.settings.store_address, TOKEN)
        self.store = (await self.stack.enter_async_context(connection)).stub(StoreStub)
        self.maker = await self.node(disks=False)
        return self

    async def __aexit__(self, *_):
        await self.stack.aclose()

    async def start_store(self):
        await self._serving.enter_async_context(server.serving(self.settings))

    async def stop_store(self):
        await self._serving.aclose()

    async def node(self, limit=1 << 30, disks=True, folder=None):
        node = Node(self, folder or self.folder / f"node-{len(self.nodes)}", limit, disks)
        self.nodes.append(node)
        self.stack.push_async_callback(node.stop)
        await node.start()
        return node

    async def template(self, data):
        """The published manifest of a disk that holds `data`."""
        manifest = self.maker.disk(data)
        await self.maker.repository.publish(manifest)
        return manifest

    def blob_file(self, blob):
        blobs, name = file_sizes(self.folder / "repository" / "blobs"), blob.digest.removeprefix("sha256:")
        [path] = (path for path in blobs if path.name.startswith(name))
        return path

    def stored_bytes(self):
        return sum(file_sizes(self.folder / "repository").values())


class Node:
    def __init__(self, site, folder, limit, disks):
        self._site, self.folder, self._limit, self._disks = site, folder, limit, disks
        self._running = contextlib.AsyncExitStack()
        self.blocks = None

    async def start(self):
        settings = self._site.settings
        self.cache = Cache(self.folder / "cache", self._limit)
        self.repository = Repository(self._site.store, self.cache, Assets.load(settings.cache), SCALE)
        settings = settings.model_copy(
            update={"node": settings.node.model_copy(update={"id": self.folder.name})}
        )
        self.loader = LoaderLink(settings, TOKEN, self.cache.layers, self._limit)
        await self._running.enter_async_context(self.loader.serving())
        self._running.push_async_callback(self.repository.close)
        if self._disks:
            run = self._site.folder / f"run-{self.folder.name}"
            self.blocks = await BlockService.start(settings, layers=self.cache.layers, run=run)

    async def detach(self):
        """Leaves only the block servers, as a nodelet that dies does."""
        await self._running.aclose()
        if self.blocks:
            await self.blocks.detach()

    async def stop(self):
        await self._running.aclose()
        if self.blocks:
            await self.blocks.shutdown()

    def disk(self, data):
        """A manifest whose one layer only this node has."""
        layer, image = Layer(id=new_part_id()), self.cache.draft()
        image.write_bytes(data)
        pack_sparse(image, self.cache.layer(layer.id), layer.id)
        image.unlink()
        return Manifest(format_version=1, disk=LayerStack(size=len(data), layers=[layer]))

    async def open(self, manifest, name=None, memory=False):
        await self.repository.fetch(manifest)
        opener = self.blocks.open_memory if memory else self.blocks.open_disk
        layer_ids = [layer.id for layer in manifest.disk.layers]
        return await opener(name or new_part_id(), layer_ids, manifest.disk.size)

    def block_files(self):
        return list((self.cache.layers / block_file.FOLDER).glob("*"))

    def cached_bytes(self):
        return sum(path.stat().st_blocks * 512 for path in self.block_files())

    def loaders(self):
        return self._pids(b"aenv_nodelet.layers.loader.process")

    def block_servers(self):
        return self._pids(b"aenv_nodelet.devices.server")

    def _pids(self, module):
        found, wanted = [], {module, bytes(self.cache.layers)}
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                found += [int(path.parent.name)] * (wanted <= set(path.read_bytes().split(b"\0")))
        return found


class FakeScheduler(SchedulerServicer):
    def __init__(self):
        self.addresses = {}

    async def ListNodes(self, request, context):
        nodes = (NodeInfo(id=name, address=str(address)) for name, address in self.addresses.items())
        return pb.ListNodesResponse(nodes=[pb.Node(info=info, alive=True) for info in nodes])


async def join(site, count, limit=1 << 30, disks=False):
    """Nodes that are all connected to one another, and their addresses."""
    scheduler = FakeScheduler()
    await site.stack.enter_async_context(
        rpc.serve(
            site.settings.scheduler_address,
            TOKEN,
            lambda server: add_SchedulerServicer_to_server(scheduler, server),
        )
    )
    nodes = [await site.node(limit, disks) for _ in range(count)]
    for node in nodes:
        address = scheduler.addresses[node.folder.name] = Address("127.0.0.1", free_port())
        node.loader.share(address)
    await eventually(lambda: all(n.loader.figures["peers"] == count - 1 for n in nodes), "all have met", 90)
    return nodes, scheduler.addresses
