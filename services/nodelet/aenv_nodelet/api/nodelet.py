"""The Nodelet service of nodelet.proto."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.timestamp_pb2 import Timestamp

from aenv_core.errors import AenvError, NoCapacity, Unavailable, Uncapturable, WrongState
from aenv_core.rpc import to_failure
from aenv_core.sandboxes import heaviest
from aenv_core.v1 import nodelet_pb2 as pb
from aenv_core.v1 import sandbox_pb2
from aenv_core.v1.nodelet_pb2_grpc import NodeletServicer
from aenv_core.v1.sandbox_pb2 import END_REASON_KILLED, SandboxStatus
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.builds.builder import Builder
from aenv_nodelet.images.service import Images
from aenv_nodelet.layers.cache import Damaged
from aenv_nodelet.sandboxes import changes, settings, together
from aenv_nodelet.sandboxes.index import Sandboxes
from aenv_nodelet.sandboxes.sandbox import Sandbox
from aenv_nodelet.sandboxes.states import Verb
from aenv_nodelet.sandboxes.upkeep import pause_all

SETTLE_SECONDS = 2


class NodeletService(NodeletServicer):
    def __init__(
        self,
        sandboxes: Sandboxes,
        images: Images,
        builder: Builder,
        stop: asyncio.Event,
    ) -> None:
        self._sandboxes = sandboxes
        self._images = images
        self._builder = builder
        self._stop = stop
        # A call that spans more than one operation still runs to its end.
        self._finish = sandboxes.deps.operations.finish
        self.shut_down = False

    async def Start(self, request: pb.StartRequest, context: Any) -> SandboxStatus:
        return await self._finish(self._sandboxes.start(request))

    async def Describe(self, request: pb.DescribeRequest, context: Any) -> sandbox_pb2.Sandbox:
        sandbox = self._sandboxes.find(request.sandbox_id)
        try:
            async with asyncio.timeout(SETTLE_SECONDS * self._sandboxes.deps.deadline_scale):
                await sandbox.settle()
        except TimeoutError:
            raise Unavailable(f"the node is still dealing with a fault of sandbox {sandbox.id}") from None
        # A copy that was dropped meanwhile has a status that is not meant for the scheduler.
        return self._sandboxes.find(request.sandbox_id).record.sandbox

    async def Pause(self, request: pb.NodePauseRequest, context: Any) -> SandboxStatus:
        target, disk_only, cause = request.target, request.disk_only, request.cause
        if request.durable:
            return await self._move(target, Verb.SAVE, lambda it: it.pausing.store(disk_only=disk_only))
        return await self._move(
            target, Verb.PAUSE, lambda it: it.pausing.pause(disk_only=disk_only, cause=cause)
        )

    async def Kill(self, request: pb.Target, context: Any) -> SandboxStatus:
        return await self._move(request, Verb.END, lambda it: it.end(END_REASON_KILLED, "it was killed"))

    async def SetDeadline(self, request: pb.SetDeadlineRequest, context: Any) -> SandboxStatus:
        seconds, extend_only = request.timeout_seconds, request.extend_only
        return await self._move(request.target, Verb.ADJUST, lambda it: it.set_deadline(seconds, extend_only))

    async def SetEgress(self, request: pb.NodeSetEgressRequest, context: Any) -> Empty:
        await self._move(request.target, Verb.ADJUST, lambda it: settings.set_egress(it, request.egress))
        return Empty()

    async def Update(self, request: pb.NodeUpdateRequest, context: Any) -> Empty:
        networks = self._sandboxes.deps.networks
        await self._move(request.target, Verb.ADJUST, lambda it: settings.update(it, request, networks))
        return Empty()

    async def Capture(self, request: pb.CaptureRequest, context: Any) -> pb.CaptureResponse:
        return await self._finish(self._capture(request))

    async def TakeCheckpoint(
        self, request: pb.TakeCheckpointRequest, context: Any
    ) -> sandbox_pb2.RuntimeInfo:
        return await self._finish(self._take_checkpoint(request))

    async def SettleCheckpoint(self, request: pb.SettleCheckpointRequest, context: Any) -> Empty:
        checkpoints = self._sandboxes.deps.checkpoints
        await (self._finish(checkpoints.drop(request.id)) if request.drop else checkpoints.store(request.id))
        return Empty()

    async def Fork(self, request: pb.NodeForkRequest, context: Any) -> pb.NodeForkResponse:
        return await self._finish(self._fork(request))

    async def PauseNetwork(self, request: pb.NodePauseNetworkRequest, context: Any) -> pb.Outcomes:
        pausing = together.pause(self._sandboxes, request.targets, request.cause)
        return pb.Outcomes(outcomes=await self._finish(pausing))

    async def ForkNetwork(
        self, request: pb.NodeForkNetworkRequest, context: Any
    ) -> pb.NodeForkNetworkResponse:
        return await self._finish(self._fork_network(request))

    async def Rollback(self, request: pb.NodeRollbackRequest, context: Any) -> SandboxStatus:
        size = self._sandboxes.find(request.target.sandbox_id).record.sandbox.spec.resources
        try:
            source = await self._sandboxes.startable(request.manifest, size)
            owes_command = await self._sandboxes.owes_command(request.manifest)
        except AenvError as error:
            raise _failure(f"roll back sandbox {request.target.sandbox_id}", error) from None
        with self._sandboxes.deps.cache.lease(source):
            status = await self._move(
                request.target, Verb.ROLL_BACK, lambda it: it.roll_back(source, owes_command=owes_command)
            )
        if source.machine.timeless:
            self._sandboxes.deps.warm_pool.expect(source)
        return status

    async def GetMetrics(
        self, request: sandbox_pb2.GetMetricsRequest, context: Any
    ) -> sandbox_pb2.GetMetricsResponse:
        sandbox = self._sandboxes.find(request.sandbox_id)
        return sandbox_pb2.GetMetricsResponse(
            metrics=await sandbox.journal.metrics(request, sandbox.running_guest)
        )

    async def GetHeaviest(self, request: Empty, context: Any) -> sandbox_pb2.LatestMetrics:
        awake = (it for it in self._sandboxes.by_id.values() if it.running_guest)
        latest = {it.id: metric for it in awake if (metric := it.journal.latest)}
        return sandbox_pb2.LatestMetrics(metrics={it: latest[it] for it in heaviest(latest)})

    async def FlushHistory(self, request: pb.DescribeRequest, context: Any) -> Empty:
        sandbox = self._sandboxes.by_id.get(request.sandbox_id)
        if sandbox and (guest := sandbox.running_guest) and not guest.held_back:
            await sandbox.trajectory.catch_up(guest, look=True)
        await self._finish(self._sandboxes.deps.outbox.flush())
        return Empty()

    async def ListChanges(self, request: pb.NodeChangesRequest, context: Any) -> pb.NodeChangesResponse:
        deps = self._sandboxes.deps
        with contextlib.ExitStack() as leases:
            try:
                if request.manifest:
                    state = await self._sandboxes.manifest(request.manifest)
                    leases.enter_context(deps.cache.lease(state))
                else:
                    state, lease = await self._sandboxes.act(
                        request.target, Verb.COMPARE, lambda it: changes.present_state(it, deps)
                    )
                    leases.enter_context(lease)
            except Uncapturable as error:
                return _no_changes(request, WrongState(f"resume it first, as {error}"))
            try:
                since = await self._sandboxes.manifest(request.since) if request.since else None
                leases.enter_context(deps.cache.lease(since))
                return pb.NodeChangesResponse(changes=await changes.compare(deps, state, since, request.path))
            except AenvError as error:
                return _no_changes(request, error)

    async def GetLogs(self, request: sandbox_pb2.GetLogsRequest, context: Any) -> sandbox_pb2.GetLogsResponse:
        sandbox = self._sandboxes.find(request.sandbox_id)
        return sandbox_pb2.GetLogsResponse(entries=await sandbox.journal.logs(request, sandbox.running_guest))

    async def ConvertImage(self, request: pb.ConvertImageRequest, context: Any) -> pb.ConvertImageResponse:
        try:
            digest = await self._images.convert(request.image, disk_mib=request.disk_mib)
        except AenvError as error:
            return pb.ConvertImageResponse(failure=to_failure(error))
        return pb.ConvertImageResponse(manifest=digest)

    async def RunBuild(self, request: pb.BuildOrder, context: Any) -> AsyncIterator[pb.BuildProgress]:
        async with contextlib.aclosing(self._builder.build(request)) as replies:
            async for progress in replies:
                yield progress

    async def Shutdown(self, request: pb.ShutdownRequest, context: Any) -> Empty:
        async def shut_down() -> None:
            await pause_all(self._sandboxes, force=request.force)
            self.shut_down = True
            self._stop.set()

        await self._finish(shut_down())
        return Empty()

    async def _move(
        self, target: pb.Target, verb: Verb, action: Callable[[Sandbox], Awaitable[None]]
    ) -> SandboxStatus:
        async def move(sandbox: Sandbox) -> SandboxStatus:
            await action(sandbox)
            return sandbox.status

        return await self._sandboxes.act(target, verb, move)

    async def _capture(self, request: pb.CaptureRequest) -> pb.CaptureResponse:
        manifest, lease = await self._sandboxes.act(
            request.target, Verb.CAPTURE, lambda sandbox: sandbox.snapshot(disk_only=request.disk_only)
        )
        with lease:
            return await self._store(request.target, manifest)

    async def _store(self, target: pb.Target, manifest: Manifest) -> pb.CaptureResponse:
        deps = self._sandboxes.deps
        try:
            digest = await deps.repository.publish(manifest)
        except AenvError as error:
            sandbox = self._sandboxes.by_id.get(target.sandbox_id)
            # The sandbox runs on its layers, but has no need of the state.
            if sandbox and isinstance(error, Damaged) and error.part.parent == deps.cache.layers:
                await sandbox.owner.run(functools.partial(sandbox.end_if_damaged, error))
            raise _failure(f"store a snapshot of {target.sandbox_id}", error) from None
        deps.cache.keep(deps.cache.parts(manifest))
        return pb.CaptureResponse(manifest=digest, captured_at=_captured_at(manifest))

    async def _take_checkpoint(self, request: pb.TakeCheckpointRequest) -> sandbox_pb2.RuntimeInfo:
        deps, target, disk_only = self._sandboxes.deps, request.capture.target, request.capture.disk_only
        async with deps.repository.backlog.room(f"take a checkpoint of sandbox {target.sandbox_id}"):
            manifest, lease = await self._sandboxes.act(
                target, Verb.CAPTURE, lambda sandbox: sandbox.snapshot(disk_only=disk_only)
            )
        with lease:
            deps.checkpoints.add(request, manifest)
        return manifest.machine.runtime

    async def _fork(self, request: pb.NodeForkRequest) -> pb.NodeForkResponse:
        manifest, lease = await self._sandboxes.act(
            request.target, Verb.CAPTURE, lambda sandbox: sandbox.capture(disk_only=False)
        )
        orders = [
            pb.StartRequest(sandbox=it, timeout_seconds=request.timeout_seconds) for it in request.children
        ]
        with lease:
            children = await asyncio.gather(*(self._start_child(order, manifest) for order in orders))
        return pb.NodeForkResponse(children=children, captured_at=_captured_at(manifest))

    async def _fork_network(self, request: pb.NodeForkNetworkRequest) -> pb.NodeForkNetworkResponse:
        with contextlib.ExitStack() as leases:
            manifests = await together.capture(self._sandboxes, request.targets, leases)
            captured = list(zip(request.targets, manifests, strict=True))
            if not request.children:
                return pb.NodeForkNetworkResponse(captures=[await self._store(*each) for each in captured])
            sources = {target.sandbox_id: manifest for target, manifest in captured}
            starts = (
                self._start_child(order, sources[order.sandbox.parent_id]) for order in request.children
            )
            return pb.NodeForkNetworkResponse(
                captures=[pb.CaptureResponse(captured_at=_captured_at(manifest)) for manifest in manifests],
                children=await asyncio.gather(*starts),
            )

    async def _start_child(self, order: pb.StartRequest, source: Manifest) -> pb.Outcome:
        order.sandbox.forked_at.CopyFrom(_captured_at(source))
        try:
            return pb.Outcome(status=await self._sandboxes.start(order, source))
        except Exception as error:
            return pb.Outcome(failure=to_failure(error))


def _captured_at(manifest: Manifest) -> Timestamp:
    time = Timestamp()
    time.FromMilliseconds(manifest.machine.captured_at_ms)
    return time


def _no_changes(request: pb.NodeChangesRequest, error: AenvError) -> pb.NodeChangesResponse:
    failure = to_failure(error)
    failure.message = f"cannot {Verb.COMPARE.value} sandbox {request.target.sandbox_id}: {error}"
    return pb.NodeChangesResponse(failure=failure)


def _failure(action: str, error: AenvError) -> AenvError:
    """The store's errors would be taken for the sandbox's or the node's. Only NoCapacity keeps its kind."""
    return (NoCapacity if isinstance(error, NoCapacity) else AenvError)(f"cannot {action}: {error}")
