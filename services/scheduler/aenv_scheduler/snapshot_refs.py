"""A snapshot's refs in the store.

snapshots/<id>            makes it exist: written first and deleted last
taken/<sandbox id>/<id>   the same, to list by sandbox
templates/<name>:<tag>    its name, until a later snapshot takes that
"""

import time

from aenv_core.errors import NotFound
from aenv_core.manifests import CHECKPOINT_PREFIX
from aenv_core.v1.sandbox_pb2 import Resources, Sandbox
from aenv_core.v1.scheduler_pb2 import Snapshot
from aenv_core.v1.store_pb2 import PutRefRequest, Ref, RefName
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_scheduler import names
from aenv_scheduler.timeouts import Timeouts

_SIZES = ("cpu_count", "memory_mib", "disk_mib")


def new(snapshot_id: str, sandbox: Sandbox, name: str, manifest: str, *, disk_only: bool) -> Ref:
    labels = {size: str(getattr(sandbox.spec.resources, size)) for size in _SIZES}
    labels |= {"template_id": snapshot_id, "sandbox_id": sandbox.id, "name": name}
    labels |= {"kind": "disk" if disk_only else "memory", "taken": str(time.time_ns())}
    return Ref(name=f"snapshots/{snapshot_id}", manifest=manifest, labels=labels)


def places(ref: Ref) -> list[str]:
    """But for its name's."""
    return [f"snapshots/{id_of(ref)}", f"taken/{ref.labels['sandbox_id']}/{id_of(ref)}"]


def id_of(ref: Ref) -> str:
    return ref.labels.get("template_id", "")


def is_snapshot(ref: Ref) -> bool:
    return names.is_snapshot_id(id_of(ref))


def size_of(ref: Ref) -> Resources:
    return Resources(**{size: int(ref.labels[size]) for size in _SIZES})


def describe(ref: Ref, named: bool) -> Snapshot:
    snapshot = Snapshot(
        id=id_of(ref),
        names=[ref.labels["name"]] if named else [],
        sandbox_id=ref.labels["sandbox_id"],
        resources=size_of(ref),
        disk_only=ref.labels["kind"] == "disk",
        durable=not ref.manifest.startswith(CHECKPOINT_PREFIX),
    )
    snapshot.created_at.FromNanoseconds(int(ref.labels.get("taken") or ref.created_at.ToNanoseconds()))
    return snapshot


class SnapshotRefs:
    def __init__(self, store: StoreStub, timeouts: Timeouts) -> None:
        self._store = store
        self._timeout = timeouts.call

    async def put(self, ref: Ref, place: str) -> Ref:
        request = PutRefRequest(ref=Ref(name=place, manifest=ref.manifest, labels=ref.labels))
        return await self._store.PutRef(request, timeout=self._timeout)

    async def remove(self, ref: Ref, *, with_name: bool) -> bool:
        """False if another caller was first."""
        found = places(ref) + [f"templates/{ref.labels['name']}"] * with_name
        return [await self.remove_one(place) for place in reversed(found)][-1]

    async def remove_one(self, place: str) -> bool:
        try:
            await self._store.DeleteRef(RefName(name=place), timeout=self._timeout)
        except NotFound:
            return False
        return True
