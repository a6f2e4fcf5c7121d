"""Snapshots, which are refs in the store and nothing in the database.

snapshots/<id>            makes it exist: written first and deleted last
taken/<sandbox id>/<id>   the same, to list by sandbox
templates/<name>:<tag>    its name, until a later snapshot takes that
"""

import asyncio
import contextlib
import re

from aenv_core.errors import AenvError, AlreadyExists, InvalidArgument, NotFound, TimedOut, Unavailable
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.nodelet_pb2 import CaptureRequest
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_core.v1.store_pb2 import ListRefsRequest, PutRefRequest, Ref, RefName
from aenv_scheduler import limits, names
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import Entry
from aenv_scheduler.idempotency import IdempotentCall
from aenv_scheduler.operations.running import while_running

_SIZES = ("cpu_count", "memory_mib", "disk_mib")


async def create(
    deps: Dependencies, request: pb.CreateSnapshotRequest, hung_up: asyncio.Event
) -> pb.Snapshot:
    name = names.parse(request.name) if request.name else None
    if name and name.is_snapshot_id:
        raise InvalidArgument(f"cannot name a snapshot {name.name}: that has the form of a snapshot's id")

    async def capture(entry: Entry, snapshot_id: str) -> Ref:
        if name:
            await _check_not_a_template(deps, name)
        order = CaptureRequest(target=entry.target, disk_only=request.disk_only)
        async with deps.fleet.calling(entry.node_id) as nodelet:
            captured = await nodelet.Capture(order, timeout=deps.timeouts.transfer)
        if hung_up.is_set() and not request.idempotency_key:
            raise Unavailable(f"did not keep the snapshot of sandbox {entry.id}: the caller has hung up")
        labels = {size: str(getattr(entry.sandbox.spec.resources, size)) for size in _SIZES}
        labels |= {"template_id": snapshot_id, "sandbox_id": entry.id, "name": name.tagged if name else ""}
        labels["kind"] = "disk" if request.disk_only else "memory"
        return Ref(name=f"snapshots/{snapshot_id}", manifest=captured.manifest, labels=labels)

    async def work(call: IdempotentCall) -> pb.Snapshot:
        # An attempt that lost its scheduler or the store may have got this far.
        ref = await deps.templates.find(f"snapshots/{call.subject}") if call.key else None
        ref = ref or await while_running(
            deps, request.sandbox_id, "snapshot", lambda entry: capture(entry, call.subject)
        )
        try:
            stored = [await _put(deps, ref, place) for place in _places(ref)]
        except AenvError as error:
            # A removal that a slow store carried out late would undo what the retry has finished.
            if not (call.key and isinstance(error, Unavailable | TimedOut)):
                with contextlib.suppress(AenvError):
                    await _remove(deps, ref)
            raise
        snapshot = _describe(stored[0], named=bool(name))
        if call.key:
            await deps.database.write(lambda connection: call.record(connection, snapshot))
        return snapshot

    key = request.idempotency_key
    return await deps.idempotency_keys.once(key, request, pb.Snapshot, work, hung_up, names.new_snapshot_id())


async def get(deps: Dependencies, text: str) -> pb.Snapshot:
    ref = await _resolve(deps, text)
    return _describe(ref, await _has_its_name(deps, ref))


async def delete(deps: Dependencies, text: str) -> None:
    if not await _remove(deps, await _resolve(deps, text)):
        raise NotFound(f"the snapshot {text} was not found")


async def page(deps: Dependencies, request: pb.ListSnapshotsRequest) -> pb.ListSnapshotsResponse:
    size = limits.page_size(request.page_size)
    if request.page_token and not names.is_snapshot_id(request.page_token):
        raise InvalidArgument("cannot list snapshots: the page token is not one that a listing gave")
    if not re.fullmatch(r"[a-z0-9]{0,64}", request.sandbox_id):
        return pb.ListSnapshotsResponse()
    if request.name:
        refs = await _named(deps, names.parse(request.name))
        refs = [ref for ref in refs if request.sandbox_id in ("", ref.labels["sandbox_id"])]
        refs = sorted((ref for ref in refs if _id(ref) > request.page_token), key=_id)
        refs, more = refs[:size], len(refs) > size
    else:
        prefix = f"taken/{request.sandbox_id}/" if request.sandbox_id else "snapshots/"
        after = request.page_token and prefix + request.page_token
        listed = await deps.store.ListRefs(
            ListRefsRequest(prefix=prefix, after=after, limit=size), timeout=deps.timeouts.call
        )
        refs, more = list(listed.refs), listed.more
    named = await asyncio.gather(*(_has_its_name(deps, ref) for ref in refs))
    return pb.ListSnapshotsResponse(
        snapshots=map(_describe, refs, named), next_page_token=_id(refs[-1]) if more else ""
    )


async def _named(deps: Dependencies, name: names.Name) -> list[Ref]:
    if name.tag or name.is_snapshot_id:
        found = [ref] if (ref := await deps.templates.find(name.ref)) else []
        return [ref for ref in found if _is_snapshot(ref)]
    return list(filter(_is_snapshot, await deps.templates.tagged(name.name)))


async def _check_not_a_template(deps: Dependencies, name: names.Name) -> None:
    if not all(map(_is_snapshot, await deps.templates.tagged(name.name))):
        raise AlreadyExists(f"cannot name a snapshot {name.name}: a template has that name")


async def _resolve(deps: Dependencies, text: str) -> Ref:
    ref = await deps.templates.find(names.parse(text).ref)
    if ref and _is_snapshot(ref) and not ref.name.startswith("snapshots/"):
        ref = await deps.templates.find(f"snapshots/{_id(ref)}")
    if ref is None or not _is_snapshot(ref):
        raise NotFound(f"the snapshot {text} was not found")
    return ref


async def _remove(deps: Dependencies, ref: Ref) -> bool:
    """False if another caller was first."""
    places = _places(ref)[: 3 if await _has_its_name(deps, ref) else 2]
    removed = False
    for place in reversed(places):
        try:
            await deps.store.DeleteRef(RefName(name=place), timeout=deps.timeouts.call)
            removed = True
        except NotFound:
            removed = False
    return removed


async def _has_its_name(deps: Dependencies, ref: Ref) -> bool:
    if not ref.labels["name"]:
        return False
    holder = await deps.templates.find(f"templates/{ref.labels['name']}")
    return holder is not None and _id(holder) == _id(ref)


async def _put(deps: Dependencies, ref: Ref, place: str) -> Ref:
    request = PutRefRequest(ref=Ref(name=place, manifest=ref.manifest, labels=ref.labels))
    return await deps.store.PutRef(request, timeout=deps.timeouts.call)


def _places(ref: Ref) -> list[str]:
    places = [f"snapshots/{_id(ref)}", f"taken/{ref.labels['sandbox_id']}/{_id(ref)}"]
    return [*places, f"templates/{ref.labels['name']}"] if ref.labels["name"] else places


def _id(ref: Ref) -> str:
    return ref.labels.get("template_id", "")


def _is_snapshot(ref: Ref) -> bool:
    return names.is_snapshot_id(_id(ref))


def _describe(ref: Ref, named: bool) -> pb.Snapshot:
    cpu_count, memory_mib, disk_mib = (int(ref.labels[size]) for size in _SIZES)
    return pb.Snapshot(
        id=_id(ref),
        names=[ref.labels["name"]] if named else [],
        sandbox_id=ref.labels["sandbox_id"],
        resources=Resources(cpu_count=cpu_count, memory_mib=memory_mib, disk_mib=disk_mib),
        disk_only=ref.labels["kind"] == "disk",
        created_at=ref.created_at,
    )
