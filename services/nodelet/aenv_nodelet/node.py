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

from aenv_core import credentials, rpc, services_cgroup
from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.errors import AenvError
from aenv_core.ids import new_id
from aenv_core.settings_types import Address
from aenv_core.v1.collection_pb2_grpc import CollectionStub
from aenv_core.v1.guest_pb2_grpc import add_GuestServicer_to_server
from aenv_core.v1.nodelet_pb2 import NodeInfo
from aenv_core.v1.nodelet_pb2_grpc import NodeRegistryStub, add_NodeletServicer_to_server
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_nodelet.api.guest import GuestService
from aenv_nodelet.api.nodelet import NodeletService
from aenv_nodelet.api.reports import publish_gauges, renew_lease_forever, report_forever
from aenv_nodelet.api.tunnel import serve_tunnel
from aenv_nodelet.builds.builder import Builder
from aenv_nodelet.builds.deps import BuildDeps, usual_size
from aenv_nodelet.changes.worker import Comparers
from aenv_nodelet.devices.growth import GrownDisks
from aenv_nodelet.devices.memory import MemoryFiles
from aenv_nodelet.devices.service import BlockService, server_count
from aenv_nodelet.folders import Folders
from aenv_nodelet.guests.cells import Cells
from aenv_nodelet.guests.deps import GuestDeps
from aenv_nodelet.guests.lifecycle import Guests
from aenv_nodelet.guests.throttling import Throttling
from aenv_nodelet.images.service import Images
from aenv_nodelet.layers.cache import Cache
from aenv_nodelet.layers.loader.link import LoaderLink
from aenv_nodelet.layers.merging import Merger
from aenv_nodelet.layers.packers import Packers
from aenv_nodelet.layers.repository import Repository
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.network.node import Network
from aenv_nodelet.pressure.admission import Admission
from aenv_nodelet.pressure.limits import Limits
from aenv_nodelet.pressure.loop import ControlLoop
from aenv_nodelet.runtimes.choice import open_runtime
from aenv_nodelet.sandboxes import upkeep
from aenv_nodelet.sandboxes.checkpoints import Checkpoints
from aenv_nodelet.sandboxes.deps import SandboxDeps
from aenv_nodelet.sandboxes.index import Sandboxes
from aenv_nodelet.sandboxes.networks import Networks
from aenv_nodelet.sandboxes.outbox import Outbox
from aenv_nodelet.sandboxes.records import Records
from aenv_nodelet.warm.pool import WarmPool
from aenv_nodelet.warm.snapshots import WarmSnapshots

log = structlog.get_logger()

# They mostly wait in the kernel, and a quick job must not queue behind slow ones.
THREADS = 64


async def run_node(settings: Settings, stop: asyncio.Event) -> None:
    if os.geteuid():
        raise AenvError("the nodelet must run as root, to make namespaces, mounts and cgroups")
    gc.disable()  # taking sandboxes over makes many objects, and little garbage
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 1 << 20), most))
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    assets, folders, scale = Assets.load(settings.cache), Folders.of(settings), settings.deadline_scale
    token, version = credentials.cluster_token(settings), importlib.metadata.version("aenv")

    async with contextlib.AsyncExitStack() as stack:
        joined = stack.enter_context(services_cgroup.joined(settings.home))
        services = Cgroup.of_memory(joined) if joined else None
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
        packers = Packers(cache.layers, server_count(settings), scale)
        stack.push_async_callback(packers.close)
        network = await Network.start(settings, run=folders.run)
        stack.push_async_callback(lambda: network.detach() if keep else network.close())
        cells = Cells(folders.run, network)
        stack.push_async_callback(lambda: asyncio.sleep(0) if keep else cells.close())

        merger, memory = Merger(packers, cache), MemoryFiles(blocks, cache)
        records = Records(folders.data / "sandboxes")
        admission = Admission(settings, cells.cgroup, records.folder, services)
        throttling = Throttling(cells, cache.layers / "tops", scale)
        guest_deps = GuestDeps(
            blocks, packers, cache, merger, memory, admission, throttling, folders.run / "guests", scale
        )
        guests = Guests(guest_deps, cells, runtime, repository, settings.node)
        warm_pool = WarmPool(guests, settings.node.warm_pool_size)
        disks, recipe = GrownDisks(blocks, cache, repository, scale), _boot_recipe(settings, assets, version)
        warm = WarmSnapshots(guests, warm_pool, disks, repository, cache, recipe)
        images = Images(settings, blocks, disks, packers, cache, repository)
        stack.push_async_callback(images.close)
        checkpoints = Checkpoints(folders.data / "checkpoints", cache, repository, warm_pool)
        scheduler = rpc.Connection("the scheduler", settings.scheduler_address, token)
        registry = (await stack.enter_async_context(scheduler)).stub(NodeRegistryStub)
        outbox, comparers = Outbox(folders.run / "history", registry, scale), Comparers(cache.layers, scale)
        sandboxes = Sandboxes(
            SandboxDeps(
                guests,
                warm_pool,
                warm,
                cache,
                repository,
                records,
                checkpoints,
                outbox,
                comparers,
                Networks(network.hubs, folders.run / "peers", scheduler.stub(SchedulerStub), scale),
                admission,
                folders.run / "requests",
                scale,
                settings.node.keep_frozen_seconds,
            )
        )
        await sandboxes.recover(files_are_whole=files_are_whole)
        checkpoints.recover(files_are_whole=files_are_whole)
        folders.mark_unsynced()
        stack.callback(folders.sync)
        for part in (guests, warm_pool, repository, merger, disks, warm, checkpoints, comparers):
            stack.push_async_callback(part.close)
        stack.push_async_callback(sandboxes.detach)

        stub, usual = store.stub(StoreStub), usual_size(settings)
        builder = Builder(
            BuildDeps(guests, warm, images, repository, cache, stub, admission.admit_build, usual)
        )
        stack.push_async_callback(builder.close)
        service = NodeletService(sandboxes, images, builder, stop)
        traffic = await stack.enter_async_context(
            serve_tunnel(settings.node.traffic_listen, token, sandboxes)
        )

        def register(server: grpc.aio.Server) -> None:
            add_NodeletServicer_to_server(service, server)
            add_GuestServicer_to_server(GuestService(sandboxes, stop), server)
            reflection.enable_server_reflection(["aenv.v1.Guest", reflection.SERVICE_NAME], server)

        address = await stack.enter_async_context(rpc.serve(settings.node.listen, token, register))
        publish_gauges(sandboxes, admission, loader)
        info = NodeInfo(
            id=settings.node.id,
            instance_id=new_id(),
            address=_advertised(settings, address),
            traffic_address=_advertised(settings, traffic),
            runtime=runtime.info,
            capacity=admission.capacity,
            host_memory_mib=admission.measured.enforced[0].total_mib,
            version=version,
        )

        if settings.node.peers:
            loader.share(address)

        keep = True
        gc.freeze()
        gc.enable()
        log.info("nodelet ready", node=info.id, address=info.address, runtime=runtime.info.name)
        limits = Limits(cells.cgroup, services, throttling)
        work = [
            ControlLoop(sandboxes, admission, limits, settings).run_forever(),
            limits.enforce_forever(),
            throttling.run_forever(),
            report_forever(registry, sandboxes, admission, info),
            outbox.send_forever(),
            renew_lease_forever(store.stub(CollectionStub), sandboxes, guest_deps.records, settings),
            guests.pool.fill_forever(),
            warm_pool.fill_forever(),
            cache.sweep_forever(),
            upkeep.end_those_whose_disk_fails(sandboxes),
            upkeep.drop_what_a_block_server_took(sandboxes),
        ]
        async with asyncio.TaskGroup() as group:
            loops = list(map(group.create_task, work))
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
