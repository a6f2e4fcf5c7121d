"""A snapshot's refs in the store.

snapshots/<id>            makes it exist: written first and deleted last
expiring/<time>/<id>      the same, to delete it on time
taken/<sandbox id>/<id>   the same, to list by sandbox
labelled/<hash>/<id>      the same, to list by a pair of its metadata
templates/<name>:<tag>    its name, until a later snapshot takes that
"""

import hashlib
import json
import math
import time
from collections.abc import Mapping

from aenv_core.errors import NotFound
from aenv_core.manifests import CHECKPOINT_PREFIX
from aenv_core.v1.sandbox_pb2 import Resources, Sandbox
from aenv_core.v1.scheduler_pb2 import CreateSnapshotRequest, Snapshot
from aenv_core.v1.store_pb2 import PutRefRequest, Ref, RefName
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_scheduler import names
from aenv_scheduler.timeouts import Timeouts

_SIZES = ("cpu_count", "memory_mib", "disk_mib")
# Begins the label of each pair of metadata.
_PAIR = "metadata."
EXPIRING = "expiring/"


def new(snapshot_id: str, sandbox: Sandbox, name: str, manifest: str, request: CreateSnapshotRequest) -> Ref:
    labels = {size: str(getattr(sandbox.spec.resources, size)) for size in _SIZES}
    labels |= {"template_id": snapshot_id, "sandbox_id": sandbox.id, "name": name}
    labels |= {"kind": "disk" if request.disk_only else "memory", "taken": str(time.time_ns())}
    labels |= labels_of(request.metadata)
    if request.retention_seconds:
        labels["expires"] = str(math.ceil(time.time()) + request.retention_seconds)
    return Ref(name=f"snapshots/{snapshot_id}", manifest=manifest, labels=labels)


def places(ref: Ref) -> list[str]:
    """But for its name's."""
    folders = ["snapshots/"]
    if expires := expiry_of(ref):
        folders.append(f"{EXPIRING}{expires:012}/")
    folders += [f"taken/{ref.labels['sandbox_id']}/", *map(folder_of, sorted(metadata_of(ref).items()))]
    return [folder + id_of(ref) for folder in folders]


def folder_of(pair: tuple[str, str]) -> str:
    return f"labelled/{hashlib.sha256(json.dumps(pair).encode()).hexdigest()[:32]}/"


def labels_of(metadata: Mapping[str, str]) -> dict[str, str]:
    return {_PAIR + key: value for key, value in metadata.items()}


def metadata_of(ref: Ref) -> dict[str, str]:
    return {key.removeprefix(_PAIR): value for key, value in ref.labels.items() if key.startswith(_PAIR)}


def expiry_of(ref: Ref) -> int:
    """In seconds since 1970. 0: never."""
    return int(ref.labels.get("expires", 0))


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
        metadata=metadata_of(ref),
    )
    if expires := expiry_of(ref):
        snapshot.expires_at.FromSeconds(expires)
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
