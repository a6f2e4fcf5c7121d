"""What the repository knows of sandboxes. With the nodes' records, it is enough to fill a new database.

paused/<sandbox id>/<epoch>         a durable state and its sandbox, until that resumes or ends
paused/<sandbox id>/retention       a retention that was set later, which no node knows
stale/<sandbox id>/<epoch>-<hash>   a copy that is void, on a node that could not be told so
"""

import contextlib
import hashlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

import structlog

from aenv_core.errors import Corrupt, NotFound, WrongState
from aenv_core.v1.sandbox_pb2 import Sandbox
from aenv_core.v1.store_pb2 import Manifest, PutRefRequest, Ref, RefName
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_scheduler.entry import EVERY_EPOCH, Copy, Pruning
from aenv_scheduler.templates import Templates
from aenv_scheduler.timeouts import Timeouts

log = structlog.get_logger()

STALE_KEPT_SECONDS = 30 * 86400
_EMPTY = Manifest(format_version=1)
_EMPTY_DIGEST = f"sha256:{hashlib.sha256(_EMPTY.SerializeToString()).hexdigest()}"


@dataclass
class Paused:
    """The refs under one sandbox's folder."""

    sandbox_id: str
    states: dict[int, Ref] = field(default_factory=dict)
    retention: int | None = None

    def holds(self, manifest: str) -> bool:
        return any(ref.manifest == manifest for ref in self.states.values())

    def latest(self) -> Sandbox | None:
        """The sandbox as its node reported it once the latest state was durable."""
        if not self.states or not (ref := self.states[max(self.states)]).HasField("sandbox"):
            return None
        sandbox = Sandbox()
        sandbox.CopyFrom(ref.sandbox)
        sandbox.status.durable_manifest = ref.manifest
        sandbox.status.revision += 1
        return sandbox


class SandboxRefs:
    def __init__(self, store: StoreStub, templates: Templates, timeouts: Timeouts) -> None:
        self._store = store
        self._walk = templates.walk
        self._timeout = timeouts.lookup

    async def paused(self, sandbox_id: str) -> Paused:
        found = [one async for one in self.all_paused(f"paused/{sandbox_id}/")]
        return found[0] if found else Paused(sandbox_id)

    async def all_paused(self, folder: str = "paused/") -> AsyncIterator[Paused]:
        found = Paused("")
        async for ref in self._walk(folder):
            sandbox_id, _, last = ref.name.removeprefix("paused/").partition("/")
            if sandbox_id != found.sandbox_id:
                if found.sandbox_id:
                    yield found
                found = Paused(sandbox_id)
            if last.isdigit():
                found.states[int(last)] = ref
            elif last == "retention":
                found.retention = int(ref.labels["seconds"])
        if found.sandbox_id:
            yield found

    async def stale(self, sandbox_id: str = "") -> set[Copy]:
        """Of one sandbox, or of all."""
        return {
            Copy(ref.name.split("/")[1], ref.labels["node_id"], int(ref.labels["epoch"]))
            async for ref in self._walk(f"stale/{sandbox_id}/" if sandbox_id else "stale/")
        }

    async def mark_stale(self, copy: Copy) -> None:
        # A node's id may hold what a ref's name may not.
        node = hashlib.sha256(copy.node_id.encode()).hexdigest()[:16]
        labels = {"node_id": copy.node_id, "epoch": str(copy.epoch)}
        await self.put_labels(f"stale/{copy.sandbox_id}/{copy.epoch}-{node}", labels)

    async def set_retention(self, sandbox_id: str, seconds: int) -> None:
        await self.put_labels(f"paused/{sandbox_id}/retention", {"seconds": str(seconds)})

    async def put_labels(self, name: str, labels: Mapping[str, str]) -> None:
        """Writes a ref that stands for its labels alone."""
        request = PutRefRequest(ref=Ref(name=name, manifest=_EMPTY_DIGEST, labels=labels))
        try:
            await self._store.PutRef(request, timeout=self._timeout)
        except WrongState:
            await self._store.PutManifest(_EMPTY, timeout=self._timeout)
            await self._store.PutRef(request, timeout=self._timeout)

    async def prune(self, sandbox_id: str, pruning: Pruning) -> None:
        try:
            found = await self.paused(sandbox_id)
        except Corrupt as error:  # trying again would hold up all the others for ever
            log.error("cannot delete old paused states", sandbox_id=sandbox_id, cause=str(error))
            return
        for epoch, ref in sorted(found.states.items()):
            if epoch < pruning.below and ref.manifest != pruning.keep:
                await self.delete(ref.name)
        if pruning.below == EVERY_EPOCH and found.retention is not None:
            await self.delete(f"paused/{sandbox_id}/retention")

    async def forget_stale(self, now: float) -> None:
        async for ref in self._walk("stale/"):
            if ref.created_at.seconds < now - STALE_KEPT_SECONDS:
                await self.delete(ref.name)

    async def delete(self, name: str) -> None:
        with contextlib.suppress(NotFound):
            await self._store.DeleteRef(RefName(name=name), timeout=self._timeout)
