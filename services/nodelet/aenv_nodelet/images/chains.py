"""Converting OCI layers into overlaybd layers, each once for the cluster.

A block layer makes sense only on the very layers that it was written on, and no two conversions come out
alike. So the store has a ref for each chain of OCI layers on each empty file system, which names the whole
stack up to there. Whoever writes that ref first wins: a node that loses drops its own layer, and goes on from
the winner's.
"""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakValueDictionary

from aenv_core import ext4
from aenv_core.errors import AenvError, InvalidArgument
from aenv_core.v1.store_pb2 import Blob, Layer, LayerStack, Manifest
from aenv_nodelet.children import process
from aenv_nodelet.devices.service import BlockService
from aenv_nodelet.images import workers
from aenv_nodelet.layers.cache import Cache, Lease, new_part_id
from aenv_nodelet.layers.packers import Packers
from aenv_nodelet.layers.registry import oci
from aenv_nodelet.layers.repository import FORMAT_VERSION, Repository
from aenv_nodelet.linux.processes import cores

# Raised when the same layers would unpack to another tree.
CONVERSION_VERSION = 1
# Layers of one image that are downloading or waiting on the disk, the one being unpacked included.
LAYERS_AHEAD = 4
DOWNLOADS_AT_ONCE = 16

Log = Callable[[str], None]


def file_system(size: int) -> str:
    """Names all that a converted disk depends on, apart from its image."""
    bottom = hashlib.sha256(repr((CONVERSION_VERSION, ext4.ROOT_DISK_OPTIONS)).encode()).hexdigest()[:16]
    return f"ext4-{size >> 20}-{bottom}"


@dataclass(frozen=True)
class _Step:
    ref: str
    layer: oci.Descriptor
    diff_id: str
    title: str


class Chains:
    def __init__(
        self,
        blocks: BlockService,
        packers: Packers,
        cache: Cache,
        repository: Repository,
        deadline_scale: float,
    ) -> None:
        self._scale = deadline_scale
        self._blocks = blocks
        self._packers = packers
        self._cache = cache
        self._repository = repository
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._unpack_turns = asyncio.Semaphore(cores())
        self._download_turns = asyncio.Semaphore(DOWNLOADS_AT_ONCE)

    async def convert(self, origin: oci.Origin, image: oci.Image, size: int, log: Log) -> LayerStack:
        """The image's disk, which the repository has whole. The result is shared."""
        prefix = f"chains/{file_system(size)}"
        rows = zip(image.chain_ids, image.layers, image.config.rootfs.diff_ids, strict=True)
        steps = [
            _Step(
                f"{prefix}/{chain[7:]}",
                layer,
                diff_id,
                f"layer {n}/{len(image.layers)} ({layer.digest[:19]})",
            )
            for n, (chain, layer, diff_id) in enumerate(rows, 1)
        ]
        below, done = None, len(steps)
        while done and not (below := await self._repository.resolve(steps[done - 1].ref)):
            done -= 1
        below = below or await self.empty(size)
        for step in steps[:done]:
            log(f"{step.title}: already converted")

        # Locks are taken from the bottom up, so images that share a base wait for it and cannot deadlock.
        claims: list[tuple[_Step, asyncio.Lock]] = []
        try:
            for step in steps[done:]:
                await (lock := self._lock(step.ref)).acquire()
                claims.append((step, lock))
                if len(claims) == 1 and (found := await self._repository.resolve(step.ref)):
                    below = found
                    claims.pop()[1].release()
                    log(f"{step.title}: already converted")
            return (await self._climb(origin, below, claims, log)).disk
        finally:
            for _, lock in claims:
                lock.release()

    def _lock(self, ref: str) -> asyncio.Lock:
        return self._locks.setdefault(ref, asyncio.Lock())

    async def unpack(self, archive: Blob, size: int, fetch: Callable[[Path], Awaitable[None]]) -> LayerStack:
        """One archive on an empty file system. `fetch` checks it against its digest."""
        ref = f"chains/{file_system(size)}/files-{archive.digest[7:]}"
        step = _Step(ref, oci.Descriptor(digest=archive.digest, size=archive.size), "", "the context")
        async with self._lock(ref):
            if found := await self._repository.resolve(ref):
                return found.disk
            with self._cache.lease() as lease:
                await fetch(path := lease.add(self._cache.draft()))
                with _blaming(step):
                    return (
                        await self._add(await self.empty(size), step, oci.Span(path, 0, archive.size, ""))
                    ).disk

    async def empty(self, size: int) -> Manifest:
        async with self._lock(ref := f"chains/{file_system(size)}/empty"):
            if found := await self._repository.resolve(ref):
                return found
            with self._cache.lease() as lease:
                draft, layer_id = lease.add(self._cache.draft()), new_part_id()
                lease.add(self._cache.layer(layer_id))
                with draft.open("xb") as file:
                    file.truncate(size)
                variables = (f"{name}={value}" for name, value in ext4.ENVIRONMENT.items())
                await process.run("env", *variables, "mke2fs", *ext4.OPTIONS, *ext4.ROOT_DISK_OPTIONS, draft)
                await process.run("tune2fs", *ext4.MOUNT_DEFAULTS, draft)
                await self._packers.pack(draft, layer_id)
                return await self._publish(ref, LayerStack(size=size, layers=[Layer(id=layer_id)]))

    async def _climb(
        self, origin: oci.Origin, below: Manifest, claims: list[tuple[_Step, asyncio.Lock]], log: Log
    ) -> Manifest:
        """Converts the claimed layers, and gives up each claim as its layer is published."""
        downloads: list[tuple[asyncio.Task[oci.Span], Lease]] = []

        async def download(step: _Step, lease: Lease) -> oci.Span:
            if step.layer.size > 2 * below.disk.size:
                size = below.disk.size >> 20
                raise InvalidArgument(f"it unpacks past the disk's size of {size} MiB: ask for a larger disk")
            async with self._download_turns:
                return await origin.layer(step.layer, lease.add(self._cache.draft()))

        try:
            while claims:
                for step, _ in claims[len(downloads) : LAYERS_AHEAD]:
                    log(f"{step.title}: pulling {step.layer.size / (1 << 20):.1f} MiB")
                    lease = self._cache.lease()
                    downloads.append((asyncio.create_task(download(step, lease)), lease))
                step, began = claims[0][0], time.monotonic()
                with _blaming(step):
                    below = await self._add(below, step, await downloads[0][0])
                downloads.pop(0)[1].release()
                claims.pop(0)[1].release()
                log(f"{step.title}: converted in {time.monotonic() - began:.1f} s")
            return below
        finally:
            for task, lease in downloads:
                task.cancel()
                lease.release()
            await asyncio.gather(*(task for task, _ in downloads), return_exceptions=True)

    async def _add(self, below: Manifest, step: _Step, span: oci.Span) -> Manifest:
        layer_id, size = new_part_id(), below.disk.size
        device = f"image-{layer_id}"
        with self._cache.lease(below) as lease:
            lease.add(self._cache.layer(layer_id))
            await self._repository.fetch(below)
            async with self._unpack_turns:
                # Another node may have got there meanwhile.
                if found := await self._repository.resolve(step.ref):
                    return found
                try:
                    disk = await self._blocks.open_disk(device, [low.id for low in below.disk.layers], size)
                    await workers.run(
                        "unpack",
                        self._scale,
                        lambda: self._blocks.abandon(device),
                        source=str(span.path),
                        offset=span.offset,
                        size=span.size,
                        digest=span.digest,
                        diff_id=step.diff_id,
                        disk=str(disk),
                        disk_size=size,
                    )
                    added = [Layer(id=layer_id)] if await self._blocks.seal(device, layer_id) else []
                finally:
                    await self._blocks.close(device)
            return await self._publish(step.ref, LayerStack(size=size, layers=[*below.disk.layers, *added]))

    async def _publish(self, ref: str, disk: LayerStack) -> Manifest:
        """What the ref names afterwards, which may be another node's work."""
        manifest = Manifest(format_version=FORMAT_VERSION, disk=disk)
        await self._repository.name(ref, await self._repository.publish(manifest), if_absent=True)
        winner = await self._repository.resolve(ref) or manifest
        self._cache.keep(self._cache.parts(winner))
        return winner


@contextlib.contextmanager
def _blaming(step: _Step) -> Iterator[None]:
    try:
        yield
    except AenvError as error:
        raise type(error)(f"{step.title}: {error}") from None
