"""Resolves the name of a template or snapshot to its manifest."""

import uuid
from collections.abc import AsyncIterator
from typing import NamedTuple

from cachetools import LRUCache

from aenv_core.errors import AenvError, InvalidArgument, NotFound
from aenv_core.runtimes import Runtime, runtime_of
from aenv_core.tables import SandboxSettings
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_core.v1.store_pb2 import Digest, ListRefsRequest, Ref, RefName
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_scheduler import names, snapshot_refs
from aenv_scheduler.db import checkpoints
from aenv_scheduler.db.database import Database
from aenv_scheduler.timeouts import Timeouts

_BASE = "base"
_CACHED_MANIFESTS = 16384
_FIRST_PAGE = 4


class ManifestInfo(NamedTuple):
    """The size and runtime of a manifest, for placement."""

    cpu_count: int
    memory_mib: int
    disk_mib: int
    # None if it has no saved memory.
    runtime: Runtime | None

    def size_for(self, asked: Resources, template: str) -> Resources:
        """The disk that is asked for is the least: a template's never shrinks."""
        size = Resources(
            cpu_count=asked.cpu_count or self.cpu_count,
            memory_mib=asked.memory_mib or self.memory_mib,
            disk_mib=max(asked.disk_mib, self.disk_mib),
        )
        if self.runtime and size.disk_mib != self.disk_mib:
            raise InvalidArgument(
                f"cannot start {template} with a disk of {size.disk_mib} MiB: its memory was saved with one "
                f"of {self.disk_mib} MiB; a disk-only snapshot takes a larger disk"
            )
        if self.runtime and (size.cpu_count, size.memory_mib) != (self.cpu_count, self.memory_mib):
            raise InvalidArgument(
                f"cannot resize {template}: its memory was saved with {self.cpu_count} CPUs and "
                f"{self.memory_mib} MiB; a disk-only snapshot starts at any size"
            )
        return size


class Template(NamedTuple):
    id: str
    manifest: str
    info: ManifestInfo
    is_image: bool = False
    # Of a checkpoint: the only node that has it.
    node_id: str = ""


def build_id(ref: Ref) -> str:
    """`base` was not built here, and has an id made from its manifest."""
    return ref.labels.get("build_id") or _seeded_id(ref)


def _seeded_id(ref: Ref) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, ref.manifest))


class Templates:
    def __init__(
        self, settings: SandboxSettings, store: StoreStub, database: Database, timeouts: Timeouts
    ) -> None:
        self.default = ManifestInfo(settings.cpu_count, settings.memory >> 20, settings.disk_size >> 20, None)
        self._store = store
        self._database = database
        self._timeout = timeouts.lookup
        self._infos: LRUCache[str, ManifestInfo] = LRUCache(_CACHED_MANIFESTS)

    async def resolve(self, text: str) -> Template:
        """Names move, so the store is asked each time. Manifests never change, so they are remembered."""
        name = names.parse(text)
        held = await self._checkpoint(name)
        if held and not held.void:
            if held.lost:
                raise AenvError(
                    f"the snapshot {text} was lost on node {held.node_id} before the store had it"
                )
            size, runtime = snapshot_refs.size_of(held.ref), held.runtime
            saved = runtime_of(runtime) if runtime.name else None
            info = ManifestInfo(size.cpu_count, size.memory_mib, size.disk_mib, saved)
            return Template(held.id, held.ref.manifest, info, node_id=held.node_id)
        if held or (ref := await self._stored(name)) is None:
            raise NotFound(f"the template or snapshot {text} was not found")
        return Template(ref.labels.get("template_id", name.name), ref.manifest, await self.info_of(ref))

    async def ref(self, name: names.Name) -> Ref | None:
        """Of a template, a snapshot or a checkpoint."""
        if held := await self._checkpoint(name):
            return held.ref if held.is_there else None
        return await self._stored(name)

    async def find(self, place: str) -> Ref | None:
        """In the store."""
        try:
            return await self._store.GetRef(RefName(name=place), timeout=self._timeout)
        except NotFound:
            return None

    async def tagged(self, name: str) -> list[Ref]:
        """The ref of each tag that a name has."""
        held = await self._database.read(lambda connection: checkpoints.named(connection, name))
        taken = {f"templates/{one.name}" for one in held}
        stored = [ref async for ref in self.walk("templates/", f"{name}:") if ref.name not in taken]
        return stored + [one.ref for one in held if one.is_there]

    async def walk(self, folder: str, stem: str = "", after: str = "") -> AsyncIterator[Ref]:
        """A folder's refs that begin with `stem`. The store reads all that it lists, so pages start small."""
        start = after or stem
        request = ListRefsRequest(prefix=folder, after=start and folder + start, limit=_FIRST_PAGE)
        if stem.endswith("/"):
            request.prefix, request.after = folder + stem, after and folder + after
        while True:
            listed = await self._store.ListRefs(request, timeout=self._timeout)
            for ref in listed.refs:
                if not ref.name.startswith(folder + stem):
                    return
                yield ref
            if not listed.more:
                return
            request.after, request.limit = listed.refs[-1].name, min(4 * request.limit, 128)

    async def info_of(self, ref: Ref) -> ManifestInfo:
        """Nobody chose a size for the `base` that aenv seeds, so under any tag it has the default one."""
        info = await self.info(ref.manifest)
        if ref.labels.get("template_id") == _BASE and build_id(ref) == _seeded_id(ref):
            return self.default._replace(disk_mib=max(self.default.disk_mib, info.disk_mib))
        return info

    async def info(self, digest: str) -> ManifestInfo:
        if digest not in self._infos:
            manifest = await self._store.GetManifest(Digest(digest=digest), timeout=self._timeout)
            self._infos[digest] = ManifestInfo(
                manifest.resources.cpu_count or self.default.cpu_count,
                manifest.resources.memory_mib or self.default.memory_mib,
                manifest.resources.disk_mib or manifest.disk.size >> 20,
                runtime_of(manifest.machine.runtime) if manifest.HasField("machine") else None,
            )
        return self._infos[digest]

    async def _checkpoint(self, name: names.Name) -> checkpoints.Checkpoint | None:
        """To be asked before the store, as a row goes only once the refs are right."""
        key = name.name if name.is_snapshot_id else name.tagged
        return await self._database.look_up(lambda connection: checkpoints.find(connection, key))

    async def _stored(self, name: names.Name) -> Ref | None:
        """A build's id works as a tag."""
        ref = await self.find(name.ref)
        if ref is None and names.is_build_id(name.tag):
            ref = await self.find(f"builds/{name.tagged}")
            return ref or next(
                (one for one in await self.tagged(name.name) if build_id(one) == name.tag), None
            )
        return ref
