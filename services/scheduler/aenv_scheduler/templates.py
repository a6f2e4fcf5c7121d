"""From the name of a template or snapshot to what a sandbox starts from."""

from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

from aenv_core.errors import InvalidArgument, NotFound
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_core.v1.store_pb2 import Digest, RefName
from aenv_scheduler import names
from aenv_scheduler.fleet import runtime_of
from aenv_scheduler.placement import Runtime
from aenv_scheduler.timing import Timing

if TYPE_CHECKING:
    from aenv_core.v1.store_pb2_grpc import StoreStub

DEFAULT_CPU_COUNT = 1
DEFAULT_MEMORY_MIB = 512
_CACHED_MANIFESTS = 16384


class Shape(NamedTuple):
    """What placing needs to know of a manifest."""

    cpu_count: int
    memory_mib: int
    disk_mib: int
    # None if it has no saved memory.
    runtime: Runtime | None

    def size_for(self, asked: Resources, template: str) -> Resources:
        size = Resources(
            cpu_count=asked.cpu_count or self.cpu_count,
            memory_mib=asked.memory_mib or self.memory_mib,
            disk_mib=asked.disk_mib or self.disk_mib,
        )
        if size.disk_mib != self.disk_mib:
            raise InvalidArgument(
                f"cannot start {template} with a disk of {size.disk_mib} MiB: it has {self.disk_mib} MiB"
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
    shape: Shape


class Templates:
    def __init__(self, store: "StoreStub", timing: Timing) -> None:
        self._store = store
        self._timeout = timing.lookup
        self._shapes: OrderedDict[str, Shape] = OrderedDict()

    async def resolve(self, text: str) -> Template:
        """Names move, so the store is asked each time. Manifests never change, so they are remembered."""
        name = names.parse(text)
        try:
            ref = await self._store.GetRef(RefName(name=name.ref), timeout=self._timeout)
        except NotFound:
            raise NotFound(f"the template or snapshot {text} was not found") from None
        return Template(
            ref.labels.get("template_id", name.name), ref.manifest, await self.shape(ref.manifest)
        )

    async def shape(self, digest: str) -> Shape:
        if digest not in self._shapes:
            manifest = await self._store.GetManifest(Digest(digest=digest), timeout=self._timeout)
            self._shapes[digest] = Shape(
                manifest.resources.cpu_count or DEFAULT_CPU_COUNT,
                manifest.resources.memory_mib or DEFAULT_MEMORY_MIB,
                manifest.resources.disk_mib or manifest.disk.size >> 20,
                runtime_of(manifest.machine.runtime) if manifest.HasField("machine") else None,
            )
        self._shapes.move_to_end(digest)
        if len(self._shapes) > _CACHED_MANIFESTS:
            self._shapes.popitem(last=False)
        return self._shapes[digest]
