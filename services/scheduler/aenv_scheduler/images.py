"""Resolves OCI images to manifests. A node converts each image, and a ref caches the result."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable

import structlog

from aenv_core import rpc
from aenv_core.errors import AenvError, NotFound, TimedOut, Unavailable
from aenv_core.references import Reference
from aenv_core.tables import ImageSettings
from aenv_core.tasks import SingleFlight
from aenv_core.v1.nodelet_pb2 import ConvertImageRequest
from aenv_core.v1.sandbox_pb2 import Drive
from aenv_core.v1.store_pb2 import Digest, Manifest, PutRefRequest, Ref, RefName
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_scheduler.fleet import Fleet
from aenv_scheduler.limits import check_drives, parts_of
from aenv_scheduler.timeouts import Timeouts

log = structlog.get_logger()

_NODES_TRIED = 3
# The store drops a ref that has not been put for a week.
_LONGEST_REFRESH_SECONDS = 86400


class _RegistryDown(AenvError):
    """Not Unavailable, which would tell the caller that a sandbox may have been made."""


class Images:
    def __init__(self, settings: ImageSettings, store: StoreStub, fleet: Fleet, timeouts: Timeouts) -> None:
        self.metadata_key = settings.metadata_key
        self._refresh = min(settings.refresh_seconds, _LONGEST_REFRESH_SECONDS)
        self._store = store
        self._fleet = fleet
        self._timeouts = timeouts
        self._conversion_seconds = 4 * timeouts.transfer
        self._conversions: SingleFlight[str, str] = SingleFlight()

    async def manifest(self, image: Reference, disk_mib: int) -> str:
        """The digest of a template. The work goes on if the caller gives up, so its next try finds it."""
        return await self._remembered(f"{image} {disk_mib}", lambda: self._convert(image, disk_mib))

    async def with_drives(self, root: str, drives: list[Drive]) -> str:
        """The digest of a manifest that is `root` with these drives added."""
        wanted = [(Reference.parse(drive.image), drive.disk_mib) for drive in drives]
        digests = [root, *await asyncio.gather(*(self.manifest(name, size) for name, size in wanted))]
        places = [(drive.mount_path, drive.sub_path, drive.writable) for drive in drives]
        return await self._remembered(repr((digests, places)), lambda: self._assemble(digests, drives))

    async def close(self) -> None:
        await self._conversions.cancel()

    async def _remembered(self, key: str, make: Callable[[], Awaitable[str]]) -> str:
        name = f"images/{hashlib.sha256(key.encode()).hexdigest()}"
        return await self._conversions.run(name, lambda: self._find_or_make(name, make))

    async def _find_or_make(self, name: str, make: Callable[[], Awaitable[str]]) -> str:
        try:
            known = await self._store.GetRef(RefName(name=name), timeout=self._timeouts.lookup)
        except NotFound:
            known = None
        if known and time.time() - known.created_at.ToNanoseconds() / 1e9 < self._refresh:
            return str(known.manifest)
        try:
            digest = await make()
        except _RegistryDown as error:
            if not known:
                raise
            log.warning("an image is used as it last was", cause=str(error))
            digest = known.manifest
        request = PutRefRequest(ref=Ref(name=name, manifest=digest))
        await self._store.PutRef(request, timeout=self._timeouts.lookup)
        return digest

    async def _convert(self, image: Reference, disk_mib: int) -> str:
        """Every replica ranks the nodes alike, so that one node gets all the requests for an image."""
        request = ConvertImageRequest(image=str(image), disk_mib=disk_mib)
        nodes = [node for node in self._fleet.nodes.values() if not node.row.lost and not node.info.stopping]
        nodes.sort(
            key=lambda node: (
                node.unreachable or not node.alive or node.row.draining,
                hashlib.sha256(f"{node.row.id} {image}".encode()).digest(),
            )
        )
        cause = "the cluster has no node"
        for node in nodes[:_NODES_TRIED]:
            try:
                async with self._fleet.calling(node.row.id) as nodelet:
                    reply = await nodelet.ConvertImage(request, timeout=self._conversion_seconds)
            except Unavailable as error:
                cause = str(error)
                continue
            except TimedOut:
                cause = f"it was not converted within {self._conversion_seconds:g} s"
                break
            if not reply.HasField("failure"):
                return str(reply.manifest)
            failure = rpc.from_failure(reply.failure)
            raise _RegistryDown(str(failure)) if isinstance(failure, Unavailable | TimedOut) else failure
        raise AenvError(f"cannot pull {image}: {cause}")

    async def _assemble(self, digests: list[str], drives: list[Drive]) -> str:
        timeout = self._timeouts.lookup
        manifests: list[Manifest] = [
            await self._store.GetManifest(Digest(digest=digest), timeout=timeout) for digest in digests
        ]
        root, *sources = manifests
        check_drives([*(Drive(mount_path=own.mount_path) for own in root.drives), *drives])
        for drive, source in zip(drives, sources, strict=True):
            root.drives.add(
                disk=source.disk,
                mount_path="/" + "/".join(parts_of(drive.mount_path)),
                sub_path="/".join(parts_of(drive.sub_path)),
                writable=drive.writable,
            )
        return str((await self._store.PutManifest(root, timeout=timeout)).digest)
