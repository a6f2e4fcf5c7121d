"""The Scheduler service of scheduler.proto."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

import grpc
from google.protobuf.empty_pb2 import Empty

from aenv_core.errors import AenvError, InvalidArgument, NotFound
from aenv_core.tasks import Tasks
from aenv_core.v1 import sandbox_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import Sandbox
from aenv_core.v1.scheduler_pb2_grpc import SchedulerServicer
from aenv_scheduler import limits, upkeep
from aenv_scheduler.db import events, listing
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import PAUSED, Entry, existing
from aenv_scheduler.operations import asking, draining, resuming, running, snapshots, starting

T = TypeVar("T")

_WATCH_POLL_SECONDS = 0.1


class Scheduler(SchedulerServicer):
    def __init__(self, deps: Dependencies, tasks: Tasks) -> None:
        self._deps = deps
        self._tasks = tasks

    async def CreateSandbox(self, request: pb.CreateSandboxRequest, context: object) -> Sandbox:
        return await self._run_to_end(
            lambda hung_up: starting.create(self._deps, request, hung_up),
            orphans=None if request.idempotency_key else lambda sandbox: [sandbox.id],
        )

    async def ForkSandbox(self, request: pb.ForkSandboxRequest, context: object) -> pb.ForkSandboxResponse:
        return await self._run_to_end(
            lambda hung_up: starting.fork(self._deps, request, hung_up),
            orphans=None
            if request.idempotency_key
            else lambda made: [one.sandbox.id for one in made.children],
        )

    async def ResumeSandbox(
        self, request: pb.ResumeSandboxRequest, context: object
    ) -> pb.ResumeSandboxResponse:
        return await self._run_to_end(lambda hung_up: resuming.resume(self._deps, request, hung_up))

    async def GetSandbox(self, request: pb.SandboxId, context: object) -> Sandbox:
        directory = self._deps.directory
        return await directory.addressed((await directory.get(request.sandbox_id)).sandbox)

    async def ListSandboxes(
        self, request: pb.ListSandboxesRequest, context: object
    ) -> pb.ListSandboxesResponse:
        limits.check_metadata(request.metadata)
        await self._deps.directory.until_trusted()
        page = await self._deps.database.read(lambda connection: listing.page(connection, request))
        for sandbox in page.sandboxes:
            await self._deps.directory.addressed(sandbox)
        return page

    async def KillSandbox(self, request: pb.SandboxId, context: object) -> Empty:
        await self._tasks.finish(running.kill(self._deps, request.sandbox_id))
        return Empty()

    async def SetTimeout(self, request: pb.SetTimeoutRequest, context: object) -> Sandbox:
        return await self._changed(running.set_timeout(self._deps, request))

    async def PauseSandbox(self, request: pb.PauseSandboxRequest, context: object) -> Sandbox:
        return await self._changed(running.pause(self._deps, request))

    async def RollbackSandbox(self, request: pb.RollbackSandboxRequest, context: object) -> Sandbox:
        return await self._changed(running.roll_back(self._deps, request))

    async def SetEgress(self, request: pb.SetEgressRequest, context: object) -> Sandbox:
        return await self._changed(running.set_egress(self._deps, request))

    async def SetRetention(self, request: pb.SetRetentionRequest, context: object) -> Sandbox:
        given = request.HasField("retention_seconds")
        seconds = request.retention_seconds if given else self._deps.default_retention
        limits.check_retention(seconds)
        await self._deps.directory.until_trusted()
        await self._deps.directory.peek(request.sandbox_id)
        await self._deps.sandbox_refs.set_retention(request.sandbox_id, seconds)
        return await self._changed(
            self._deps.directory.change(
                request.sandbox_id, lambda entry: existing(entry, request.sandbox_id).set_retention(seconds)
            )
        )

    async def GetMetrics(
        self, request: sandbox_pb2.GetMetricsRequest, context: object
    ) -> sandbox_pb2.GetMetricsResponse:
        entry = await self._deps.directory.get(request.sandbox_id)
        with _optional_if_paused(entry):
            async with self._deps.fleet.calling(entry.node_id) as nodelet:
                return await nodelet.GetMetrics(request, timeout=self._deps.timeouts.call)
        return sandbox_pb2.GetMetricsResponse()

    async def GetLogs(
        self, request: sandbox_pb2.GetLogsRequest, context: object
    ) -> sandbox_pb2.GetLogsResponse:
        if request.limit > limits.MAX_PAGE:
            raise InvalidArgument(f"cannot get {request.limit} log entries: the most is {limits.MAX_PAGE}")
        entry = await self._deps.directory.get(request.sandbox_id)
        with _optional_if_paused(entry):
            async with self._deps.fleet.calling(entry.node_id) as nodelet:
                return await nodelet.GetLogs(request, timeout=self._deps.timeouts.call)
        return sandbox_pb2.GetLogsResponse()

    async def GetEvents(self, request: pb.SandboxId, context: object) -> pb.GetEventsResponse:
        return pb.GetEventsResponse(events=await asking.read_events(self._deps, request.sandbox_id))

    async def WatchEvents(
        self, request: pb.WatchEventsRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[pb.Event]:
        database = self._deps.database
        await upkeep.sequence_events(self._deps)
        position = await database.read(events.last_position)
        if request.after > position:
            raise InvalidArgument(f"cannot watch events after {request.after}: the last one is {position}")
        position = request.after if request.HasField("after") else position
        # A caller that waits for the headers knows from when on it misses nothing.
        await context.send_initial_metadata(())

        async def next_batch(after: int) -> list[pb.Event]:
            await upkeep.sequence_events(self._deps)
            return await database.read(lambda connection: events.after(connection, after))

        while True:
            for event in (batch := await next_batch(position)):
                yield event
                position = event.position
            if len(batch) < events.BATCH:
                await asyncio.sleep(_WATCH_POLL_SECONDS)

    async def CreateSnapshot(self, request: pb.CreateSnapshotRequest, context: object) -> pb.Snapshot:
        return await self._run_to_end(lambda hung_up: snapshots.create(self._deps, request, hung_up))

    async def GetSnapshot(self, request: pb.SnapshotName, context: object) -> pb.Snapshot:
        return await snapshots.get(self._deps, request.name)

    async def ListSnapshots(
        self, request: pb.ListSnapshotsRequest, context: object
    ) -> pb.ListSnapshotsResponse:
        return await snapshots.page(self._deps, request)

    async def DeleteSnapshot(self, request: pb.SnapshotName, context: object) -> Empty:
        await self._tasks.finish(snapshots.delete(self._deps, request.name))
        return Empty()

    async def ListNodes(self, request: Empty, context: object) -> pb.ListNodesResponse:
        fleet = self._deps.fleet
        await fleet.refresh()
        return pb.ListNodesResponse(nodes=[node.describe() for _, node in sorted(fleet.nodes.items())])

    async def DrainNode(self, request: pb.NodeId, context: object) -> pb.Node:
        return await self._tasks.finish(draining.drain(self._deps, request.node_id))

    async def UndrainNode(self, request: pb.NodeId, context: object) -> pb.Node:
        return (await draining.set_draining(self._deps, request.node_id, False)).describe()

    async def _changed(self, work: Coroutine[Any, Any, Entry]) -> Sandbox:
        return await self._deps.directory.addressed((await self._tasks.finish(work)).sandbox)

    async def _run_to_end(
        self,
        work: Callable[[asyncio.Event], Coroutine[Any, Any, T]],
        orphans: Callable[[T], Iterable[str]] | None = None,
    ) -> T:
        """If the caller hangs up, `work` goes on with its event set, and its new sandboxes are killed."""
        hung_up = asyncio.Event()
        task = self._tasks.start(work(hung_up))
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            hung_up.set()
            if orphans:
                self._tasks.spawn(self._end_orphans(task, orphans))
            raise

    async def _end_orphans(self, task: asyncio.Task[T], orphans: Callable[[T], Iterable[str]]) -> None:
        with contextlib.suppress(AenvError):  # then it made nothing
            for sandbox_id in filter(None, orphans(await task)):
                self._tasks.spawn(self._end_orphan(sandbox_id))

    async def _end_orphan(self, sandbox_id: str) -> None:
        with contextlib.suppress(NotFound):
            await running.kill(self._deps, sandbox_id)


def _optional_if_paused(entry: Entry) -> contextlib.AbstractContextManager[None, bool]:
    """A paused sandbox's history is on its node, which it may have outlived."""
    return contextlib.suppress(*([AenvError] if entry.state == PAUSED else []))
