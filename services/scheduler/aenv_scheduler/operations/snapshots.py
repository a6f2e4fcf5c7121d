"""Taking, finding and deleting snapshots. Each is refs in the store, or for a while a checkpoint."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Sequence

from aenv_core.errors import AenvError, AlreadyExists, InvalidArgument, NotFound, TimedOut, Unavailable
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.nodelet_pb2 import CaptureRequest
from aenv_core.v1.store_pb2 import ListRefsRequest, Ref
from aenv_scheduler import checkpoints, limits, names, snapshot_refs
from aenv_scheduler.db import checkpoints as checkpoint_rows
from aenv_scheduler.db.checkpoints import Checkpoint
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import Entry
from aenv_scheduler.idempotency import IdempotentCall
from aenv_scheduler.operations.running import while_running
from aenv_scheduler.snapshot_refs import id_of, is_snapshot


async def create(
    deps: Dependencies, request: pb.CreateSnapshotRequest, hung_up: asyncio.Event
) -> pb.Snapshot:
    name = names.parse(request.name) if request.name else None
    if name and name.is_snapshot_id:
        raise InvalidArgument(f"cannot name a snapshot {name.name}: that has the form of a snapshot's id")
    limits.check_labels(request.metadata)
    if request.HasField("retention_seconds"):
        limits.check_retention(request.retention_seconds)
    tagged = name.tagged if name else ""

    async def capture(entry: Entry, snapshot_id: str) -> Ref:
        if name:
            await _check_not_a_template(deps, name)
        order = CaptureRequest(target=entry.target, disk_only=request.disk_only)
        async with deps.fleet.calling(entry.node_id) as nodelet:
            captured = await nodelet.Capture(order, timeout=deps.timeouts.transfer)
        if hung_up.is_set() and not request.idempotency_key:
            raise Unavailable(f"did not keep the snapshot of sandbox {entry.id}: the caller has hung up")
        return snapshot_refs.new(snapshot_id, entry.sandbox, tagged, captured.manifest, request)

    async def checkpoint(call: IdempotentCall) -> pb.Snapshot:
        async def take(entry: Entry) -> pb.Snapshot:
            if name:
                await _check_not_a_template(deps, name)
            return await checkpoints.take(deps, entry, tagged, request, call, hung_up)

        return await while_running(deps, request.sandbox_id, "snapshot", take)

    async def work(call: IdempotentCall) -> pb.Snapshot:
        # An attempt that lost its scheduler or the store may have got this far.
        ref = await deps.templates.find(f"snapshots/{call.subject}") if call.key else None
        ref = ref or await while_running(
            deps, request.sandbox_id, "snapshot", lambda entry: capture(entry, call.subject)
        )
        try:
            for place in snapshot_refs.places(ref) + [f"templates/{tagged}"] * bool(name):
                await deps.snapshot_refs.put(ref, place)
            if name:
                await deps.database.write(lambda connection: checkpoint_rows.take_name(connection, tagged))
        except AenvError as error:
            # A removal that a slow store carried out late would undo what the retry has finished.
            if not (call.key and isinstance(error, Unavailable | TimedOut)):
                with contextlib.suppress(AenvError):
                    await _remove(deps, ref)
            raise
        snapshot = snapshot_refs.describe(ref, named=bool(name))
        if call.key:
            await deps.database.write(lambda connection: call.record(connection, snapshot))
        return snapshot

    key, take = request.idempotency_key, checkpoint if request.checkpoint else work
    return await deps.idempotency_keys.once(key, request, pb.Snapshot, take, hung_up, names.new_snapshot_id())


async def get(deps: Dependencies, text: str) -> pb.Snapshot:
    ref = await _resolve(deps, text)
    return snapshot_refs.describe(ref, await _has_its_name(deps, ref))


async def delete(deps: Dependencies, text: str) -> None:
    name = names.parse(text)
    if name.is_snapshot_id and await checkpoints.delete(deps, name.name):  # a lost one too
        return
    ref = await _resolve(deps, text)
    if not (await checkpoints.delete(deps, id_of(ref)) or await _remove(deps, ref)):
        raise NotFound(f"the snapshot {text} was not found")


async def page(deps: Dependencies, request: pb.ListSnapshotsRequest) -> pb.ListSnapshotsResponse:
    size = limits.page_size(request.page_size)
    if request.page_token and not names.is_snapshot_id(request.page_token):
        raise InvalidArgument("cannot list snapshots: the page token is not one that a listing gave")
    if not re.fullmatch(r"[a-z0-9]{0,64}", request.sandbox_id):
        return pb.ListSnapshotsResponse()
    limits.check_metadata(request.metadata)

    def matches(ref: Ref) -> bool:
        labelled = request.metadata.items() <= snapshot_refs.metadata_of(ref).items()
        return (
            labelled
            and request.sandbox_id in ("", ref.labels["sandbox_id"])
            and id_of(ref) > request.page_token
        )

    if request.name:
        refs, last = await _named(deps, names.parse(request.name)), ""
    else:
        held = await deps.database.read(lambda c: checkpoint_rows.after(c, request.page_token))
        stored, last = await _stored(deps, request, size, matches)
        refs = _with_checkpoints(stored, held, last)
    refs = sorted(filter(matches, refs), key=id_of)
    refs, last = refs[:size], id_of(refs[size - 1]) if len(refs) > size else last
    named = await asyncio.gather(*(_has_its_name(deps, ref) for ref in refs))
    return pb.ListSnapshotsResponse(snapshots=map(snapshot_refs.describe, refs, named), next_page_token=last)


async def delete_expired(deps: Dependencies, now: float) -> None:
    async for ref in deps.templates.walk(snapshot_refs.EXPIRING):
        if snapshot_refs.expiry_of(ref) > now:
            return
        if not await checkpoints.delete(deps, id_of(ref)):
            await _remove(deps, ref)


async def _stored(
    deps: Dependencies, request: pb.ListSnapshotsRequest, size: int, matches: Callable[[Ref], bool]
) -> tuple[list[Ref], str]:
    """At least `size` that match if there are as many, and the last id that was seen if more follow."""
    prefix = f"taken/{request.sandbox_id}/" if request.sandbox_id else "snapshots/"
    if request.metadata and not request.sandbox_id:
        prefix = snapshot_refs.folder_of(min(request.metadata.items()))
    refs, last = list[Ref](), request.page_token
    while True:
        query = ListRefsRequest(prefix=prefix, after=last and prefix + last, limit=size)
        listed = await deps.store.ListRefs(query, timeout=deps.timeouts.call)
        refs += filter(matches, listed.refs)
        last = id_of(listed.refs[-1]) if listed.more else ""
        if not last or len(refs) >= size:
            return refs, last


def _with_checkpoints(stored: Sequence[Ref], held: list[Checkpoint], last: str) -> list[Ref]:
    """Up to the id `last`, if there is one."""
    refs = {id_of(ref): ref for ref in stored}
    for one in held:
        refs.pop(one.id, None)
        if one.is_there and one.id <= (last or one.id):
            refs[one.id] = one.ref
    return list(refs.values())


async def _named(deps: Dependencies, name: names.Name) -> list[Ref]:
    if name.tag or name.is_snapshot_id:
        return [ref] if (ref := await deps.templates.ref(name)) and is_snapshot(ref) else []
    return list(filter(is_snapshot, await deps.templates.tagged(name.name)))


async def _check_not_a_template(deps: Dependencies, name: names.Name) -> None:
    if not all(map(is_snapshot, await deps.templates.tagged(name.name))):
        raise AlreadyExists(f"cannot name a snapshot {name.name}: a template has that name")


async def _resolve(deps: Dependencies, text: str) -> Ref:
    ref = await deps.templates.ref(names.parse(text))
    if ref and is_snapshot(ref) and not ref.name.startswith("snapshots/"):
        ref = await deps.templates.ref(names.Name(id_of(ref), ""))
    if ref is None or not is_snapshot(ref):
        raise NotFound(f"the snapshot {text} was not found")
    return ref


async def _remove(deps: Dependencies, ref: Ref) -> bool:
    return await deps.snapshot_refs.remove(ref, with_name=await _has_its_name(deps, ref))


async def _has_its_name(deps: Dependencies, ref: Ref) -> bool:
    if not ref.labels["name"]:
        return False
    holder = await deps.templates.ref(names.parse(ref.labels["name"]))
    return holder is not None and id_of(holder) == id_of(ref)
