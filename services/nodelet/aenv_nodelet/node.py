"""Putting a nodelet together, and taking it apart.

On SIGTERM the guests, block servers and network stay for the next nodelet. After the Shutdown call
nothing does.
"""

import asyncio
import contextlib
import gc
import importlib.metadata
import os
import resource
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import structlog
from grpc_reflection.v1alpha import reflection

from aenv_core import credentials, rpc
from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.errors import AenvError
from aenv_core.ids import new_id
from aenv_core.settings_types import Address
from aenv_core.v1.collection_pb2_grpc import CollectionStub
from aenv_core.v1.guest_pb2_grpc import add_GuestServicer_to_server
from aenv_core.v1.nodelet_pb2 import NodeInfo
from aenv_core.v1.nodelet_pb2_grpc import NodeRegistryStub, add_NodeletServicer_to_server
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_nodelet.builds.builder import Builder, Means
from aenv_nodelet.cells import Cells
from aenv_nodelet.disks import BlockService
from aenv_nodelet.folders import Folders
from aenv_nodelet.gauges import publish_gauges
from aenv_nodelet.guest_service import GuestService
from aenv_nodelet.guests.guest import Surroundings
from aenv_nodelet.guests.host import Host
from aenv_nodelet.guests.memory import MemoryFiles
from aenv_nodelet.guests.templates import Templates
from aenv_nodelet.images.service import Images
from aenv_nodelet.loader.link import LoaderLink
from aenv_nodelet.network import Network
from aenv_nodelet.reports import report_forever
from aenv_nodelet.runtimes.choice import open_runtime
from aenv_nodelet.sandboxes import leases, upkeep
from aenv_nodelet.sandboxes.capacity import Promises
from aenv_nodelet.sandboxes.headroom import Headroom
from aenv_nodelet.sandboxes.hibernation import Hibernator
from aenv_nodelet.sandboxes.records import Records
from aenv_nodelet.sandboxes.roster import Roster
from aenv_nodelet.service import NodeletService
from aenv_nodelet.storage.cache import Cache
from aenv_nodelet.storage.merging import Merger
from aenv_nodelet.storage.repository import Repository
from aenv_nodelet.tunnel import serve_tunnel

log = structlog.get_logger()

# They mostly wait in the kernel, and a quick job must not queue behind slow ones.
THREADS = 64


async def run_node(settings: Settings, stop: asyncio.Event) -> None:
    if os.geteuid():
        raise AenvError("the nodelet must run as root, to make namespaces, mounts and cgroups")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    assets, folders, scale = Assets.load(settings.cache), Folders.of(settings), settings.deadline_scale
    token, version = credentials.cluster_token(settings), importlib.metadata.version("aenv")

    async with contextlib.AsyncExitStack() as stack:
        files_are_whole = stack.enter_context(folders.claim())
        store = await stack.enter_async_context(rpc.Connection("the store", settings.store_address, token))
        # Half is for whole parts, and half for the blocks of those that are loaded on demand.
        cache = Cache(folders.data / "cache", settings.node.cache_size // 2)
        # First up and last down: taking over a guest, or letting go of one, may need its disk.
        loader = LoaderLink(settings, token, cache.layers, cache.limit)
        await stack.enter_async_context(loader.serving())
        repository = Repository(store.stub(StoreStub), cache, assets, scale)

        # Until a guest runs there is nothing to keep, so a nodelet that cannot start leaves nothing behind.
        keep = (folders.run / "guests").exists()
        stack.callback(lambda: None if keep else folders.remove_run())
        runtime = await open_runtime(settings, assets, folders.run)
        stack.push_async_callback(lambda: asyncio.sleep(0) if keep else runtime.close())
        blocks = await BlockService.start(settings, layers=cache.layers, run=folders.run)
        stack.push_async_callback(lambda: blocks.detach() if keep else blocks.shutdown())
        network = await Network.start(settings, run=folders.run)
        stack.push_async_callback(lambda: network.detach() if keep else network.close())
        cells = Cells(folders.run, network)
        stack.push_async_callback(lambda: asyncio.sleep(0) if keep else cells.close())

        merger = Merger(blocks, cache)
        around = Surroundings(
            blocks, cache, merger, MemoryFiles(blocks, cache), folders.run / "guests", scale
        )
        host = Host(around, cells, runtime, repository, settings.node)
        templates = Templates(host, repository, cache, _boot_recipe(settings, assets, version))
        images = Images(settings, blocks, cache, repository)
        stack.push_async_callback(images.close)
        records = Records(folders.data / "sandboxes")
        headroom = Headroom(settings.node, cells.cgroup, scale)
        roster = Roster(host, cache, repository, templates, records, Promises(settings.node), headroom)
        await roster.recover(files_are_whole=files_are_whole)
        folders.mark_unsynced()
        stack.callback(folders.sync)
        for close in (host.close, repository.close, merger.close, templates.close, roster.detach):
            stack.push_async_callback(close)

        stub, disk_mib = store.stub(StoreStub), settings.images.disk_size >> 20
        builder = Builder(Means(host, templates, images, repository, cache, stub, roster.promises, disk_mib))
        stack.push_async_callback(builder.close)
        service = NodeletService(roster, templates, images, builder, stop, scale)
        traffic = await stack.enter_async_context(serve_tunnel(settings.node.traffic_listen, token, roster))

        def register(server: grpc.aio.Server) -> None:
            add_NodeletServicer_to_server(service, server)
            add_GuestServicer_to_server(GuestService(roster), server)
            reflection.enable_server_reflection(["aenv.v1.Guest", reflection.SERVICE_NAME], server)

        address = await stack.enter_async_context(rpc.serve(settings.node.listen, token, register))
        publish_gauges(roster, loader)
        info = NodeInfo(
            id=settings.node.id,
            instance_id=new_id(),
            address=_advertised(settings, address),
            traffic_address=_advertised(settings, traffic),
            runtime=runtime.info,
            capacity=roster.promises.capacity,
            version=version,
        )
        scheduler = rpc.Connection("the scheduler", settings.scheduler_address, token)
        await stack.enter_async_context(scheduler)

        if settings.node.peers:
            loader.share(address)

        keep = True
        gc.freeze()
        log.info("nodelet ready", node=info.id, address=info.address, runtime=runtime.info.name)
        async with asyncio.TaskGroup() as group:
            loops = [
                group.create_task(report_forever(scheduler.stub(NodeRegistryStub), roster, info, scale)),
                group.create_task(
                    leases.renew_forever(store.stub(CollectionStub), roster, around.records, settings)
                ),
                group.create_task(host.pool.fill_forever()),
                group.create_task(host.standby.fill_forever(host.pool.quiet, headroom.is_ample)),
                group.create_task(cache.sweep_forever()),
                group.create_task(upkeep.sample_forever(roster, scale)),
                group.create_task(Hibernator(roster, settings).run_forever()),
                group.create_task(upkeep.end_those_whose_disk_fails(roster)),
                group.create_task(upkeep.end_those_that_lose_a_device(roster)),
            ]
            await stop.wait()
            for loop in loops:
                loop.cancel()
        keep = not service.shut_down


def _boot_recipe(settings: Settings, assets: Assets, version: str) -> str:
    microvm = settings.firecracker.model_dump(
        include={"kernel", "initrd", "extra_boot_args", "reclaim_seconds"}
    )
    return repr((version, microvm, assets.guest_kernel, settings.node.max_processes))


def _advertised(settings: Settings, bound: Address) -> str:
    everywhere = bound.host in ("0.0.0.0", "::")
    return str(
        Address(settings.node.advertise_host or (socket.getfqdn() if everywhere else bound.host), bound.port)
    )
