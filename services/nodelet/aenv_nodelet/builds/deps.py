"""What all builds of a node share, and what a build starts from."""

import errno
import math
import os
from collections.abc import Callable
from dataclasses import dataclass

from aenv_core import blobs
from aenv_core.config import Settings
from aenv_core.errors import AenvError, NotFound, TimedOut, Unavailable
from aenv_core.tables import ARCHIVE
from aenv_core.v1.nodelet_pb2 import BuildOrder
from aenv_core.v1.sandbox_pb2 import EgressPolicy, Resources
from aenv_core.v1.store_pb2 import Blob, Manifest
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_nodelet.builds.log import BuildLog
from aenv_nodelet.envd.control import Identity
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.guests.lifecycle import Guests
from aenv_nodelet.images.service import Images
from aenv_nodelet.layers.cache import Cache
from aenv_nodelet.layers.registry.logins import Login
from aenv_nodelet.layers.repository import Repository
from aenv_nodelet.linux.processes import cores
from aenv_nodelet.warm.snapshots import WarmSnapshots

# How many times the usual size a Dockerfile's disk grows to by itself.
MAX_GROWTH = 8


def is_for_want_of_room(message: str) -> bool:
    """Only its words tell: a program such as pip has deleted its files by the time that it fails."""
    return os.strerror(errno.ENOSPC).lower() in message.lower() or "unpacks past the disk" in message


@dataclass(frozen=True)
class BuildDeps:
    guests: Guests
    warm_snapshots: WarmSnapshots
    images: Images
    repository: Repository
    cache: Cache
    store: StoreStub
    # Reserves room on the node or raises NoCapacity, and returns what releases it.
    admit: Callable[[Resources], Callable[[], None]]
    # The usual size of a disk, and the least CPUs and memory that a Dockerfile's steps get.
    usual: Resources

    def disk_mib(self, spare_mib: int) -> int:
        """In whole multiples, as only disks of one size share their layers. 0 is the usual size."""
        return spare_mib and self.usual.disk_mib * (1 + math.ceil(spare_mib / self.usual.disk_mib))

    async def boot(self, source: Manifest, size: Resources, nobody: Identity, egress: EgressPolicy) -> Guest:
        """Raises Unavailable if the node is to blame, so that the scheduler tries the build again."""
        try:
            return await self.guests.start(source, size, nobody, egress)
        except AenvError as error:
            raise (Unavailable(str(error)) if type(error) in (AenvError, TimedOut) else error) from None

    def larger_disk_mib(self, error: AenvError, disk_mib: int, log: BuildLog) -> int:
        """The size to try again with, if the error is for want of room. Otherwise raises the error.

        Docker gives a build all of its host's disk, so no Dockerfile says how much it needs.
        """
        if not is_for_want_of_room(str(error)) or disk_mib >= MAX_GROWTH * self.usual.disk_mib:
            raise error
        log.note(f"The disk is full, so this starts again on one of {2 * disk_mib} MiB", "warn")
        return 2 * disk_mib

    async def image(self, reference: str, order: BuildOrder, disk_mib: int, log: BuildLog) -> Manifest:
        """On a larger disk if it does not fit."""
        while True:
            try:
                return await self._image(reference, order, disk_mib, log)
            except AenvError as error:
                disk_mib = self.larger_disk_mib(error, disk_mib or self.usual.disk_mib, log)

    async def _image(self, reference: str, order: BuildOrder, disk_mib: int, log: BuildLog) -> Manifest:
        given = order.blueprint.login
        login = Login(given.username, given.password) if order.blueprint.HasField("login") else None
        with self.cache.lease() as lease:
            archive = None
            if order.blueprint.image.startswith(ARCHIVE):
                archive = lease.add(self.cache.draft())
                await blobs.download(self.store, await self.upload(reference.removeprefix(ARCHIVE)), archive)
            try:
                digest = await self.images.convert(
                    reference, login=login, disk_mib=disk_mib, log=log.output, archive=archive
                )
            except AenvError as error:
                # A registry that is down is no reason to try another node.
                raise AenvError(str(error)) from None
        return await self.repository.manifest(digest)

    async def template(self, name: str, spare_mib: int = 0) -> Manifest:
        return await self.repository.manifest(await self.images.of_template(name, self.disk_mib(spare_mib)))

    async def upload(self, files_hash: str) -> Blob:
        if (manifest := await self.repository.resolve(f"uploads/{files_hash}")) is None:
            raise NotFound(f"no files were uploaded under the hash {files_hash}")
        return manifest.archive


def usual_size(settings: Settings) -> Resources:
    host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Resources(
        cpu_count=min(settings.node.build_cpu_count, cores()),
        memory_mib=min(settings.node.build_memory, (settings.node.max_memory or host_memory) // 2) >> 20,
        disk_mib=settings.image_disk_mib,
    )
