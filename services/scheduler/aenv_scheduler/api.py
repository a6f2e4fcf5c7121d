"""The Scheduler service of scheduler.proto."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, TypeVar

import grpc
from google.protobuf.empty_pb2 import Empty

from aenv_core.errors import AenvError, InvalidArgument, NotFound
from aenv_core.tasks import Tasks
from aenv_core.v1 import history_pb2, sandbox_pb2
from aenv_core.v1 import scheduler_pb2 as pb
from aenv_core.v1.sandbox_pb2 import Sandbox
from aenv_core.v1.scheduler_pb2_grpc import SchedulerServicer
from aenv_scheduler import limits
from aenv_scheduler.db import listing, transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import PAUSED, RUNNING, Entry, existing
from aenv_scheduler.operations import (
    asking,
    bulk,
    draining,
    forking,
    forking_networks,
    history,
    networks,
    resuming,
    running,
    snapshots,
    starting,
    stream,
    updating,
)

T = TypeVar("T")


class Scheduler(SchedulerServicer):
    def __init__(self, deps: Dependencies, tasks: Tasks) -> None:
        self._deps = deps
        self._tasks = tasks

    async def CreateSandbox(self, request: pb.CreateSandboxRequest, context: object) -> Sandbox:
        return await self._run_to_end(
            "create",
            lambda hung_up: starting.create(self._deps, request, hung_up),
            orphans=None if request.idempotency_key else lambda sandbox: [sandbox.id],
        )

    async def ForkSandbox(self, request: pb.ForkSandboxRequest, context: object) -> pb.ForkSandboxResponse:
        return await self._run_to_end(
            "fork",
            lambda hung_up: forking.fork(self._deps, request, hung_up),
            orphans=None
            if request.idempotency_key
            else lambda made: [one.sandbox.id for one in made.children],
        )

    async def ResumeSandbox(
        self, request: pb.ResumeSandboxRequest, context: object
    ) -> pb.ResumeSandboxResponse:
        return await self._run_to_end("resume", lambda hung_up: resuming.resume(self._deps, request, hung_up))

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

    async def KillSandboxes(self, request: pb.KillSandboxesRequest, context: object) -> pb.Deleted:
        return await self._tasks.finish(bulk.kill_sandboxes(self._deps, request))

    async def SetTimeout(self, request: pb.SetTimeoutRequest, context: object) -> Sandbox:
        return await self._changed(running.set_timeout(self._deps, request))

    async def PauseSandbox(self, request: pb.PauseSandboxRequest, context: object) -> Sandbox:
        with self._deps.overviews.timing("pause"):
            return await self._changed(running.pause(self._deps, request))

    async def RollbackSandbox(self, request: pb.RollbackSandboxRequest, context: object) -> Sandbox:
        with self._deps.overviews.timing("rollback"):
            return await self._changed(running.roll_back(self._deps, request))

    async def SetEgress(self, request: pb.SetEgressRequest, context: object) -> Sandbox:
        return await self._changed(updating.set_egress(self._deps, request))

    async def UpdateSandbox(self, request: pb.UpdateSandboxRequest, context: object) -> Sandbox:
        return await self._changed(updating.update(self._deps, request))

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
        # A paused sandbox's samples are on its node, which it may have outlived.
        with contextlib.suppress(*([AenvError] if entry.state == PAUSED else [])):
            async with self._deps.fleet.calling(entry.node_id) as nodelet:
                return await nodelet.GetMetrics(request, timeout=self._deps.timeouts.call)
        return sandbox_pb2.GetMetricsResponse()

    async def GetLatestMetrics(self, request: pb.SandboxIds, context: object) -> sandbox_pb2.LatestMetrics:
        deps, found = self._deps, sandbox_pb2.LatestMetrics()
        if not 1 <= (count := len(request.sandbox_ids)) <= limits.MAX_BATCH:
            raise InvalidArgument(
                f"cannot get the metrics of {count} sandboxes: expected 1 to {limits.MAX_BATCH}"
            )

        async def ask(entry: Entry) -> None:
            order = sandbox_pb2.GetMetricsRequest(sandbox_id=entry.id, latest=True)
            with contextlib.suppress(AenvError):
                async with deps.fleet.calling(entry.node_id) as nodelet:
                    for metric in (await nodelet.GetMetrics(order, timeout=deps.timeouts.lookup)).metrics:
                        found.metrics[entry.id].CopyFrom(metric)

        entries = await deps.database.read(lambda c: transaction.find_many(c, request.sandbox_ids))
        await asyncio.gather(*(ask(entry) for entry in entries.values() if entry.state == RUNNING))
        return found

    async def GetLogs(
        self, request: sandbox_pb2.GetLogsRequest, context: object
    ) -> sandbox_pb2.GetLogsResponse:
        return await history.logs(self._deps, request)

    async def ListCommands(
        self, request: history_pb2.ListCommandsRequest, context: object
    ) -> history_pb2.ListCommandsResponse:
        return await history.commands(self._deps, request)

    async def ListChanges(
        self, request: history_pb2.ListChangesRequest, context: object
    ) -> history_pb2.ListChangesResponse:
        return await history.changes(self._deps, request)

    async def GetEvents(self, request: pb.SandboxId, context: object) -> pb.GetEventsResponse:
        return pb.GetEventsResponse(events=await asking.read_events(self._deps, request.sandbox_id))

    async def WatchEvents(
        self, request: pb.WatchEventsRequest, context: grpc.aio.ServicerContext[Any, Any]
    ) -> AsyncIterator[pb.Event]:
        last = await stream.end(self._deps, request.after)
        # A caller that waits for the headers knows from when on it misses nothing.
        await context.send_initial_metadata(())
        async for event in stream.follow(self._deps, request.after if request.HasField("after") else last):
            yield event

    async def ListEvents(self, request: pb.ListEventsRequest, context: object) -> pb.ListEventsResponse:
        return await stream.page(self._deps, request)

    async def GetOverview(self, request: pb.GetOverviewRequest, context: object) -> pb.Overview:
        await stream.sequence(self._deps)
        return await self._deps.overviews.get(request.seconds)

    async def CreateSnapshot(self, request: pb.CreateSnapshotRequest, context: object) -> pb.Snapshot:
        return await self._run_to_end(
            "snapshot", lambda hung_up: snapshots.create(self._deps, request, hung_up)
        )

    async def GetSnapshot(self, request: pb.SnapshotName, context: object) -> pb.Snapshot:
        return await snapshots.get(self._deps, request.name)

    async def ListSnapshots(
        self, request: pb.ListSnapshotsRequest, context: object
    ) -> pb.ListSnapshotsResponse:
        return await snapshots.page(self._deps, request)

    async def DeleteSnapshot(self, request: pb.SnapshotName, context: object) -> Empty:
        await self._tasks.finish(snapshots.delete(self._deps, request.name))
        return Empty()

    async def DeleteSnapshots(self, request: pb.DeleteSnapshotsRequest, context: object) -> pb.Deleted:
        return await self._tasks.finish(bulk.delete_snapshots(self._deps, request))

    async def GetNetwork(self, request: pb.NetworkName, context: object) -> pb.Network:
        return await networks.get(self._deps, request.name)

    async def ListNetworks(self, request: pb.ListNetworksRequest, context: object) -> pb.ListNetworksResponse:
        return await networks.page(self._deps, request)

    async def PauseNetwork(self, request: pb.PauseNetworkRequest, context: object) -> pb.Network:
        return await self._run_to_end("pause", lambda _: networks.pause(self._deps, request))

    async def ResumeNetwork(self, request: pb.ResumeNetworkRequest, context: object) -> pb.Network:
        return await self._run_to_end("resume", lambda hung_up: networks.resume(self._deps, request, hung_up))

    async def ForkNetwork(self, request: pb.ForkNetworkRequest, context: object) -> pb.ForkNetworkResponse:
        return await self._run_to_end(
            "fork",
            lambda hung_up: forking_networks.fork(self._deps, request, hung_up),
            orphans=None
            if request.idempotency_key
            else lambda made: [member.id for copy in made.copies for member in copy.network.members],
        )

    async def KillNetwork(self, request: pb.NetworkName, context: object) -> pb.Deleted:
        return await self._tasks.finish(networks.kill(self._deps, request.name))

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
        name: str,
        work: Callable[[asyncio.Event], Coroutine[Any, Any, T]],
        orphans: Callable[[T], Iterable[str]] | None = None,
    ) -> T:
        """If the caller hangs up, `work` goes on with its event set, and its new sandboxes are killed."""
        hung_up = asyncio.Event()
        task = self._tasks.start(work(hung_up))
        try:
            with self._deps.overviews.timing(name):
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
