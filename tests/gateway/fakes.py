"""A fake scheduler and node behind a real gateway, for what a real cluster will not do on demand: fail a
call halfway, lag behind a node, or put a guest's exact bytes on the wire."""

import asyncio
import collections

import structlog

from aenv_core.errors import NotFound
from aenv_core.ids import new_id, new_token
from aenv_core.v1 import sandbox_pb2, scheduler_pb2, scheduler_pb2_grpc

KEY = "e2b_00ff00ff"
TOKEN = "the-cluster-token"


class FakeScheduler(scheduler_pb2_grpc.SchedulerServicer):
    def __init__(self):
        self.sandboxes = {}
        self.calls = collections.Counter()
        self.request_ids = []
        # Raised by every call while it is set.
        self.failure = None
        # Calls wait while it is clear.
        self.gate = asyncio.Event()
        self.gate.set()

    def add(self, node=None, **spec):
        sandbox = sandbox_pb2.Sandbox(
            id=new_id(),
            spec=sandbox_pb2.SandboxSpec(**spec),
            status=sandbox_pb2.SandboxStatus(epoch=1, state=sandbox_pb2.SANDBOX_STATE_RUNNING),
            traffic_address=node.address if node else "",
            access_token=new_token(),
            traffic_token=new_token(),
        )
        self.sandboxes[sandbox.id] = sandbox
        return sandbox

    async def _enter(self, method, sandbox_id=None):
        self.calls[method] += 1
        self.request_ids.append(structlog.contextvars.get_contextvars()["request_id"])
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.calls["cancelled"] += 1
            raise
        if self.failure:
            raise self.failure
        if sandbox_id is not None and sandbox_id not in self.sandboxes:
            raise NotFound(f"there is no sandbox {sandbox_id}")
        return self.sandboxes.get(sandbox_id)

    async def CreateSandbox(self, request, context):
        await self._enter("create")
        return self.add()

    async def GetSandbox(self, request, context):
        return await self._enter("get", request.sandbox_id)

    async def GetMetrics(self, request, context):
        return sandbox_pb2.GetMetricsResponse(metrics=[{"oom_kills": 2, "thrashing": True}])

    async def GetEvents(self, request, context):
        event = {"type": scheduler_pb2.EVENT_TYPE_STARVED, "platform_fault": True, "detail": "it waited"}
        return scheduler_pb2.GetEventsResponse(events=[event])

    async def ForkSandbox(self, request, context):
        await self._enter("fork", request.sandbox_id)
        full = sandbox_pb2.Failure(code=8, message="the node is full")
        return scheduler_pb2.ForkSandboxResponse(children=[{"sandbox": self.add()}, {"failure": full}])

    async def CreateSnapshot(self, request, context):
        await self._enter("snapshot", request.sandbox_id)
        return scheduler_pb2.Snapshot(id=new_id(), names=[request.name])


class FakeNode:
    """Speaks the traffic tunnel. `guests` holds, for each sandbox, a handler of (reader, writer)."""

    def __init__(self):
        self.guests = {}
        self.tunnels_opened = 0
        self._open = collections.defaultdict(set)

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0, limit=1 << 20)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self.close()

    def close(self):
        self._server.close()
        for sandbox_id in list(self.guests):
            self.stop(sandbox_id)

    def stop(self, sandbox_id):
        del self.guests[sandbox_id]
        for task in self._open.pop(sandbox_id, ()):
            task.cancel()

    async def _serve(self, reader, writer):
        try:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            assert f"Proxy-Authorization: Bearer {TOKEN}\r\n" in head
            if head.startswith("OPTIONS"):  # the gateway's lifeline
                await reader.read()
                return
            sandbox_id = head.split()[1].partition(":")[0]
            if sandbox_id not in self.guests:
                writer.write(b"HTTP/1.1 404 Not Found\r\n\r\n")
                return
            self.tunnels_opened += 1
            self._open[sandbox_id].add(asyncio.current_task())
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await self.guests[sandbox_id](reader, writer)
        except (asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            pass
        finally:
            writer.close()


def answering(reply, *, then_close=False, heads=None):
    """A guest that gives every bodiless request the same bytes."""

    async def guest(reader, writer):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            if heads is not None:
                heads.append(head)
            writer.write(reply)
            await writer.drain()
            if then_close:
                return

    return guest


def saying(text):
    return answering(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(text), text.encode()))


def to(sandbox, port=49983):
    """The headers that the SDK sends."""
    return {
        "E2b-Sandbox-Id": sandbox.id,
        "E2b-Sandbox-Port": str(port),
        "X-Access-Token": sandbox.access_token,
    }
