"""Operations on a sandbox that runs, which its node carries out."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from aenv_core.errors import (
    AenvError,
    InvalidArgument,
    NotFound,
    StaleEpoch,
    TimedOut,
    Unavailable,
    Uncapturable,
    WrongState,
)
from aenv_core.runtimes import Runtime, runtime_of
from aenv_core.v1 import nodelet_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import END_REASON_KILLED, SandboxStatus
from aenv_scheduler import checkpoints, limits
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import ENDED, PAUSED, RUNNING, Entry, existing
from aenv_scheduler.operations.asking import catch_up, catch_up_with_peers
from aenv_scheduler.templates import ManifestInfo

T = TypeVar("T")

# A node's errors when the directory's entry is behind, as it is for a moment after an expiry.
OUTDATED = (NotFound, WrongState, StaleEpoch)


async def while_running(
    deps: Dependencies, sandbox_id: str, verb: str, work: Callable[[Entry], Awaitable[T]]
) -> T:
    entry = await deps.directory.get(sandbox_id)
    while True:
        if entry.state == PAUSED and entry.claim:
            entry = await unclaimed(deps, entry)
        if entry.state != RUNNING:
            raise WrongState(f"cannot {verb} sandbox {sandbox_id}: it is paused")
        try:
            return await work(entry)
        except Uncapturable as error:
            raise WrongState(str(error)) from None
        except OUTDATED as error:
            entry = await caught_up(deps, entry, error)


async def caught_up(deps: Dependencies, entry: Entry, refusal: AenvError) -> Entry:
    """Waits for the report that explains a node's refusal, and raises the refusal if none comes."""

    def differs(now: Entry) -> bool:
        return (now.state, now.status.epoch) != (entry.state, entry.status.epoch)

    if later := await deps.directory.wait(entry.id, differs, deps.timeouts.report):
        return await deps.directory.get(entry.id) if later.mover else later
    raise refusal


async def unclaimed(deps: Dependencies, entry: Entry) -> Entry:
    if later := await deps.directory.wait(entry.id, lambda now: not now.claim, deps.timeouts.transfer):
        return later
    raise TimedOut(f"another operation on sandbox {entry.id} did not finish in time")


async def record(deps: Dependencies, asked: Entry, status: SandboxStatus) -> Entry:
    return await deps.directory.change(asked.id, lambda entry: entry.merge(asked.node_id, status))


async def move_deadline(deps: Dependencies, entry: Entry, seconds: int, extend_only: bool) -> Entry:
    request = nodelet_pb2.SetDeadlineRequest(
        target=entry.target, timeout_seconds=seconds, extend_only=extend_only
    )
    async with deps.fleet.calling(entry.node_id) as nodelet:
        status = await nodelet.SetDeadline(request, timeout=deps.timeouts.call)
    return entry if status == entry.status else existing(await record(deps, entry, status), entry.id)


async def set_timeout(deps: Dependencies, request: pb.SetTimeoutRequest) -> Entry:
    seconds = limits.timeout(request.timeout_seconds)

    async def work(entry: Entry) -> Entry:
        return await move_deadline(deps, entry, seconds, request.extend_only)

    return await while_running(deps, request.sandbox_id, "set the timeout of", work)


async def pause(deps: Dependencies, request: pb.PauseSandboxRequest) -> Entry:
    async def work(entry: Entry) -> Entry:
        order = nodelet_pb2.NodePauseRequest(target=entry.target, disk_only=request.disk_only)
        async with deps.fleet.calling(entry.node_id) as nodelet:
            status = await nodelet.Pause(order, timeout=deps.timeouts.transfer)
        return existing(await record(deps, entry, status), entry.id)

    if request.durable:
        return await store(deps, request.sandbox_id, deps.timeouts.transfer, disk_only=request.disk_only)
    return await while_running(deps, request.sandbox_id, "pause", work)


async def store(deps: Dependencies, sandbox_id: str, seconds: float, *, disk_only: bool = False) -> Entry:
    """Pauses a sandbox unless it is paused, and waits that long for the store to have it."""
    entry = await deps.directory.get(sandbox_id)
    while True:
        if entry.state == PAUSED and entry.claim:
            entry = await unclaimed(deps, entry)
        order = nodelet_pb2.NodePauseRequest(target=entry.target, disk_only=disk_only, durable=True)
        try:
            async with deps.fleet.calling(entry.node_id) as nodelet:
                status = await nodelet.Pause(order, timeout=deps.timeouts.transfer)
            break
        except Uncapturable as error:
            raise WrongState(str(error)) from None
        except AenvError as error:
            if not entry.bound:  # its node need not have it any more
                return entry
            if not isinstance(error, OUTDATED):
                raise
            entry = await caught_up(deps, entry, error)
    await record(deps, entry, status)

    def is_settled(now: Entry) -> bool:
        return bool(now.manifest) or now.state != PAUSED or now.status.stopped_at != status.stopped_at

    if (later := await deps.directory.wait(sandbox_id, is_settled, seconds)) and later.manifest:
        return later
    cause = "it was resumed meanwhile" if later else "it is paused, but the store has not taken it yet"
    raise Unavailable(f"cannot make sandbox {sandbox_id} durable: {cause}")


async def roll_back(deps: Dependencies, request: pb.RollbackSandboxRequest) -> Entry:
    snapshot = await deps.templates.resolve(request.snapshot)

    async def work(entry: Entry) -> Entry:
        def note(now: Entry) -> None:
            now.merge(entry.node_id, status)
            if now.state != ENDED:
                event = pb.Event(sandbox_id=now.id, type=pb.EVENT_TYPE_ROLLED_BACK, detail=snapshot.id)
                event.node_id, event.epoch = entry.node_id, now.epoch
                event.time.GetCurrentTime()
                now.events.append(event)

        node = await deps.fleet.find(entry.node_id)
        offered = runtime_of(node.info.runtime if node else entry.status.runtime)
        refusal = f"cannot roll back sandbox {entry.id} to {request.snapshot}"
        info = snapshot.info if snapshot.node_id else await deps.templates.info(snapshot.manifest)
        _check_fit(entry, offered, info, refusal)
        at_hand = snapshot.node_id == entry.node_id and snapshot.info.runtime
        manifest = (snapshot if at_hand else await checkpoints.in_store(deps, snapshot)).manifest
        order = nodelet_pb2.NodeRollbackRequest(target=entry.target, manifest=manifest)
        async with deps.fleet.calling(entry.node_id) as nodelet:
            status = await nodelet.Rollback(order, timeout=deps.timeouts.transfer)
        return existing(await deps.directory.change(entry.id, note), entry.id)

    return await while_running(deps, request.sandbox_id, "roll back", work)


def _check_fit(entry: Entry, offered: Runtime, info: ManifestInfo, refusal: str) -> None:
    size = entry.sandbox.spec.resources
    if info.disk_mib > size.disk_mib or (info.runtime and info.disk_mib != size.disk_mib):
        raise InvalidArgument(f"{refusal}: its disk has {size.disk_mib} MiB, and not {info.disk_mib}")
    if info.runtime and (info.cpu_count, info.memory_mib) != (size.cpu_count, size.memory_mib):
        raise InvalidArgument(
            f"{refusal}: it has {size.cpu_count} CPUs and {size.memory_mib} MiB, "
            f"and the snapshot's memory was saved with {info.cpu_count} and {info.memory_mib}"
        )
    if (saved := info.runtime) and not offered.restores(saved):
        raise InvalidArgument(
            f"{refusal}: it runs on {offered.versus(saved)}, and the snapshot needs {saved}"
        )


async def kill(deps: Dependencies, sandbox_id: str) -> None:
    """A running sandbox's node goes first, as it may know of an earlier ending, with another reason."""
    entry = await deps.directory.peek(sandbox_id)
    if entry.state == RUNNING:
        await catch_up_with_peers(deps, entry)
        try:
            async with deps.fleet.calling(entry.node_id) as nodelet:
                status = await nodelet.Kill(entry.target, timeout=deps.timeouts.call)
        except (NotFound, StaleEpoch, Unavailable, TimedOut):
            pass
        else:
            await deps.directory.change(sandbox_id, lambda now: _end(now, entry.node_id, status))
            return

    def end(now: Entry) -> None:
        # The node may have carried the kill out, although its reply was lost.
        if now.status.end_reason != END_REASON_KILLED:
            existing(now, sandbox_id).kill(time.time(), unasked)

    unasked = await catch_up(deps, entry, deps.timeouts.report)
    ended = await deps.directory.change(sandbox_id, end)
    # The node would hear of it at its next report. Asking now frees its disk before the caller goes on.
    node, untold = deps.fleet.nodes.get(ended.node_id), ended.void_copies
    if node and not deps.fleet.is_silent(node):
        with contextlib.suppress(AenvError):
            async with deps.fleet.calling(ended.node_id) as nodelet:
                target = nodelet_pb2.Target(sandbox_id=sandbox_id, epoch=ended.epoch)
                await nodelet.Kill(target, timeout=deps.timeouts.report)
            untold = [copy for copy in untold if copy.node_id != ended.node_id]
    # Upkeep does this too. Doing it now keeps the sandbox ended even if the database is lost at once.
    with contextlib.suppress(AenvError, TimeoutError):
        async with asyncio.timeout(deps.timeouts.report):
            for copy in untold:
                await deps.sandbox_refs.mark_stale(copy)
            if ended.pruning:
                await deps.sandbox_refs.prune(sandbox_id, ended.pruning)


def _end(entry: Entry, node_id: str, status: SandboxStatus) -> None:
    entry.merge(node_id, status)
    entry.kill(time.time())
