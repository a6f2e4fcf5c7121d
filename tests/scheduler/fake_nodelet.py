"""A nodelet with no guests, for what a real one cannot give: many nodes, and a fault at a chosen moment.

It speaks real gRPC and keeps to nodelet.proto. A sandbox's whole content is one string, `data`, which its
manifests carry, so a test can see which state a sandbox came back with.
"""

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import dataclass, field, replace

from google.protobuf.empty_pb2 import Empty

from aenv_core import rpc
from aenv_core.errors import AenvError, NoCapacity, NotFound, StaleEpoch, WrongState
from aenv_core.ids import new_id
from aenv_core.manifests import CHECKPOINT_PREFIX
from aenv_core.settings_types import Address
from aenv_core.v1 import nodelet_pb2 as pb
from aenv_core.v1 import sandbox_pb2, store_pb2
from aenv_core.v1.nodelet_pb2_grpc import NodeletServicer, add_NodeletServicer_to_server
from aenv_core.v1.sandbox_pb2 import RuntimeInfo, SandboxStatus
from aenv_scheduler.entry import ENDED, PAUSED, RUNNING

RUNTIME = RuntimeInfo(name="fake", version="1.0", cpu="x")


@dataclass
class Copy:
    sandbox: sandbox_pb2.Sandbox
    status: SandboxStatus
    data: str = ""

    @property
    def spec(self):
        return self.sandbox.spec

    def describe(self):
        described = sandbox_pb2.Sandbox()
        described.CopyFrom(self.sandbox)
        described.status.CopyFrom(self.status)
        return described


@dataclass
class Gate:
    """Holds a call until the test opens it."""

    reached: asyncio.Event = field(default_factory=asyncio.Event)
    opened: asyncio.Event = field(default_factory=asyncio.Event)

    async def __call__(self):
        self.reached.set()
        await self.opened.wait()


class FakeNodelet(NodeletServicer):
    def __init__(
        self, node_id, token, store, registry, *, sandboxes=1000, memory_mib=1 << 20, runtime=RUNTIME
    ):
        capacity = pb.Capacity(cpu_count=4096, memory_mib=memory_mib, sandboxes=sandboxes)
        self.info = pb.NodeInfo(id=node_id, runtime=runtime, capacity=capacity)
        self.id, self.token, self.store, self.registry = node_id, token, store, registry
        self.copies = {}
        # By id: its order, and its sandbox as it was.
        self.checkpoints = {}
        self.calls = defaultdict(list)
        # For the next calls of a method, in turn: an error to raise, or something to await.
        self.before, self.after = defaultdict(list), defaultdict(list)
        # What it really has room for, whatever it tells the scheduler.
        self.room = sandboxes
        self.reporting = True
        # How long it waits for the reply to a report.
        self.patience = None
        # Whether it makes paused sandboxes durable without being told.
        self.publishing = False
        self._unreported, self._complete = set(), True
        self._one_report = asyncio.Lock()

    async def start(self, host="127.0.0.1"):
        self._stack = contextlib.AsyncExitStack()
        serve = rpc.serve(Address(host, 0), self.token, lambda s: add_NodeletServicer_to_server(self, s))
        address = await self._stack.enter_async_context(serve)
        self.info.instance_id, self.info.address = new_id(), str(address)
        self.info.traffic_address = f"{self.id}:{address.port}"
        self._complete = True
        self._stack.callback(asyncio.create_task(self._report_forever()).cancel)
        await self.report()

    async def stop(self):
        await self._stack.aclose()

    def running(self):
        return {key for key, copy in self.copies.items() if copy.status.state == RUNNING}

    def hold(self, method, when="before"):
        getattr(self, when)[method].append(gate := Gate())
        return gate

    def build_report(self, complete):
        ids = self.copies if complete else self._unreported & self.copies.keys()
        return pb.NodeReport(
            node=self.info, statuses=[self.copies[key].status for key in ids], complete=complete
        )

    async def report(self):
        async with self._one_report:
            report = self.build_report(self._complete)
            reply = await self.registry.Report(report, timeout=self.patience)
            self._complete = reply.send_complete
            for status in report.statuses:
                if (copy := self.copies.get(status.sandbox_id)) and copy.status == status:
                    self._unreported.discard(status.sandbox_id)
                    if status.state == ENDED:
                        del self.copies[status.sandbox_id]
            for target in reply.stale:
                if (copy := self.copies.get(target.sandbox_id)) and copy.status.epoch == target.epoch:
                    del self.copies[target.sandbox_id]

    def pause(self, sandbox_id, disk_only=False):
        return self._change(sandbox_id, stopped=True, state=PAUSED, disk_only=disk_only)

    def end(self, sandbox_id, reason):
        return self._change(sandbox_id, stopped=True, state=ENDED, end_reason=reason, end_detail="it ended")

    def notify(self, sandbox_id, kind):
        notices = self.copies[sandbox_id].status.notices
        notice = next((one for one in notices if one.kind == kind), None) or notices.add(kind=kind)
        notice.time.GetCurrentTime()
        notice.detail = "something befell it"
        self._change(sandbox_id)
        return notice

    async def publish(self, sandbox_id):
        status = self.copies[sandbox_id].status
        described = self.copies[sandbox_id].describe()
        epoch, digest = status.epoch, await self._manifest(self.copies[sandbox_id], status.disk_only)
        ref = store_pb2.Ref(name=f"paused/{sandbox_id}/{epoch}", manifest=digest, sandbox=described)
        await self.store.PutRef(store_pb2.PutRefRequest(ref=ref))
        if sandbox_id in self.copies and (status.epoch, status.state) == (epoch, PAUSED):
            self._change(sandbox_id, durable_manifest=digest)

    async def Start(self, request, context):
        async with self._call("Start", request):
            data = ""
            if request.manifest.startswith(CHECKPOINT_PREFIX):
                data = self.checkpoints[request.manifest.removeprefix(CHECKPOINT_PREFIX)][1].data
            elif request.manifest:
                manifest = await self.store.GetManifest(store_pb2.Digest(digest=request.manifest))
                data = manifest.recipe.env.get("data", "")
            return self._start(request, data)

    async def Describe(self, request, context):
        await _misbehave(self.before["Describe"])
        if request.sandbox_id not in self.copies:
            raise NotFound("it is not on this node")
        return self.copies[request.sandbox_id].describe()

    async def Pause(self, request, context):
        async with self._call("Pause", request):
            self._find(request.target)
            return self.pause(request.target.sandbox_id, request.disk_only)

    async def Kill(self, request, context):
        async with self._call("Kill", request):
            self._find(request, killing=True)
            return self.end(request.sandbox_id, sandbox_pb2.END_REASON_KILLED)

    async def SetDeadline(self, request, context):
        async with self._call("SetDeadline", request):
            status = self._find(request.target).status
            wanted = SandboxStatus().deadline
            wanted.GetCurrentTime()
            wanted.seconds += request.timeout_seconds
            if request.extend_only and wanted.ToNanoseconds() < status.deadline.ToNanoseconds():
                return status
            status.deadline.CopyFrom(wanted)
            return self._change(status.sandbox_id)

    async def SetEgress(self, request, context):
        async with self._call("SetEgress", request):
            self._find(request.target).spec.egress.CopyFrom(request.egress)
            return Empty()

    async def Capture(self, request, context):
        async with self._call("Capture", request):
            return pb.CaptureResponse(
                manifest=await self._manifest(self._find(request.target), request.disk_only)
            )

    async def TakeCheckpoint(self, request, context):
        async with self._call("TakeCheckpoint", request):
            self.checkpoints[request.id] = request, replace(self._find(request.capture.target))
            return RuntimeInfo() if request.capture.disk_only else self.info.runtime

    async def SettleCheckpoint(self, request, context):
        async with self._call("SettleCheckpoint", request):
            if request.id in self.checkpoints and not request.drop:
                await self.store_checkpoint(request.id)
            self.checkpoints.pop(request.id, None)
            return Empty()

    async def store_checkpoint(self, checkpoint_id):
        order, copy = self.checkpoints[checkpoint_id]
        digest = await self._manifest(copy, order.capture.disk_only)
        for ref in order.refs:
            ref.manifest = digest
            await self.store.PutRef(store_pb2.PutRefRequest(ref=ref))

    async def Fork(self, request, context):
        async with self._call("Fork", request):
            data, response = self._find(request.target).data, pb.NodeForkResponse()
            for child in request.children:
                try:
                    start = pb.StartRequest(sandbox=child, timeout_seconds=request.timeout_seconds)
                    response.children.add(status=self._start(start, data))
                except AenvError as error:
                    response.children.add(failure=rpc.to_failure(error))
            return response

    async def Rollback(self, request, context):
        async with self._call("Rollback", request):
            return self._change(self._find(request.target).status.sandbox_id)

    async def GetMetrics(self, request, context):
        return sandbox_pb2.GetMetricsResponse(metrics=[sandbox_pb2.Metric(cpu_count=1)])

    async def FlushHistory(self, request, context):
        async with self._call("FlushHistory", request):
            return Empty()

    async def GetHeaviest(self, request, context):
        sizes = {name: len(self.copies[name].data) for name in self.running()}
        return sandbox_pb2.LatestMetrics(
            metrics={name: sandbox_pb2.Metric(memory_used_bytes=it) for name, it in sizes.items()}
        )

    async def GetLogs(self, request, context):
        return sandbox_pb2.GetLogsResponse(entries=[sandbox_pb2.LogEntry(message=self.id)])

    async def Shutdown(self, request, context):
        return Empty()

    def _start(self, request, data):
        sandbox_id, epoch = request.sandbox.id, request.sandbox.status.epoch
        copy = self.copies.get(sandbox_id)
        if copy and epoch < copy.status.epoch:
            raise StaleEpoch("an old epoch")
        if copy and copy.status.epoch < request.paused_epoch:
            del self.copies[sandbox_id]
            copy = None
        if copy and copy.status.state == ENDED:
            raise NotFound("it has ended")
        if copy and copy.status.epoch == epoch:
            return copy.status
        if len(self.running() - {sandbox_id}) >= self.room:
            raise NoCapacity(f"node {self.id} is out of room")
        if not copy and request.paused_epoch and not request.manifest:
            raise AenvError("this node does not hold its paused state")
        if self.before["restore"]:
            if copy:
                copy.status.epoch, copy.status.revision = epoch, 0
                self._change(sandbox_id, durable_manifest="")
            raise self.before["restore"].pop(0)
        status = SandboxStatus(sandbox_id=sandbox_id, epoch=epoch, state=RUNNING, runtime=self.info.runtime)
        status.notices.extend((copy or request.sandbox).status.notices)
        status.started_at.GetCurrentTime()
        status.deadline.FromNanoseconds(status.started_at.ToNanoseconds() + request.timeout_seconds * 10**9)
        self.copies[sandbox_id] = Copy(request.sandbox, status, copy.data if copy else data)
        return self._change(sandbox_id)

    def _change(self, sandbox_id, stopped=False, **fields):
        status = self.copies[sandbox_id].status
        for name, value in fields.items():
            setattr(status, name, value)
        if stopped:
            status.stopped_at.GetCurrentTime()
        status.revision += 1
        self._unreported.add(sandbox_id)
        return SandboxStatus.FromString(status.SerializeToString())

    def _find(self, target, killing=False):
        copy = self.copies.get(target.sandbox_id)
        if copy is None or copy.status.state == ENDED:
            raise NotFound("it is not on this node")
        if copy.status.state != RUNNING and not killing:
            raise WrongState("it is paused")
        if target.epoch < copy.status.epoch or (target.epoch > copy.status.epoch and not killing):
            raise StaleEpoch("another epoch")
        return copy

    async def _manifest(self, copy, disk_only):
        manifest = store_pb2.Manifest(format_version=1, resources=copy.spec.resources)
        manifest.recipe.env["data"] = copy.data
        if not disk_only:
            manifest.machine.runtime.CopyFrom(self.info.runtime)
        return (await self.store.PutManifest(manifest)).digest

    @contextlib.asynccontextmanager
    async def _call(self, method, request):
        self.calls[method].append(request)
        await _misbehave(self.before[method])
        yield
        await _misbehave(self.after[method])

    async def _report_forever(self):
        while True:
            await asyncio.sleep(0.05)
            if self.reporting:
                with contextlib.suppress(AenvError):
                    for key in list(self.copies) if self.publishing else []:
                        copy = self.copies.get(key)
                        if copy and copy.status.state == PAUSED and not copy.status.durable_manifest:
                            await self.publish(key)
                    await self.report()


async def _misbehave(faults):
    if faults:
        if isinstance(fault := faults.pop(0), Exception):
            raise fault
        await fault()
