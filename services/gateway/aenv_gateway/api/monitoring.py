"""Routes that show what sandboxes and nodes are doing, and that drain a node."""

from google.protobuf.empty_pb2 import Empty

from aenv_core.errors import NotFound
from aenv_core.v1 import sandbox_pb2, scheduler_pb2
from aenv_gateway.api import replies, requests
from aenv_gateway.api.operations import Call, Operations

api = Operations()


@api.route("GET", "/sandboxes/{sandboxID}/metrics", 200)
async def metrics(call: Call, query: requests.Period) -> list[replies.Metric]:
    """A sandbox's use of CPU, memory and disk, oldest first. Both bounds are inclusive Unix seconds."""
    request = sandbox_pb2.GetMetricsRequest(sandbox_id=call.sandbox_id)
    if query.start is not None:
        request.start.FromSeconds(query.start)
    if query.end is not None:
        request.end.FromNanoseconds((query.end + 1) * 10**9 - 1)
    response = await call.scheduler.GetMetrics(request, timeout=call.seconds)
    return [replies.Metric.of(metric) for metric in response.metrics]


@api.route("GET", "/sandboxes/{sandboxID}/logs", 200)
async def logs(call: Call, query: requests.LogFilter) -> replies.Logs:
    """A sandbox's changes of state and its commands, oldest first. `start` is in Unix milliseconds."""
    request = sandbox_pb2.GetLogsRequest(sandbox_id=call.sandbox_id, limit=query.limit)
    if query.start is not None:
        request.start.FromMilliseconds(query.start)
    return replies.Logs.of(await call.scheduler.GetLogs(request, timeout=call.seconds))


@api.route("GET", "/sandboxes/{sandboxID}/events", 200)
async def events(call: Call) -> list[replies.Event]:
    """What has happened to a sandbox, oldest first. Works until a day after its end."""
    response = await call.scheduler.GetEvents(
        scheduler_pb2.SandboxId(sandbox_id=call.sandbox_id), timeout=call.seconds
    )
    return [replies.Event.of(event) for event in response.events]


@api.route("GET", "/nodes", 200)
async def nodes(call: Call) -> list[replies.Node]:
    """Every node that the scheduler knows."""
    return [
        replies.Node.of(node)
        for node in (await call.scheduler.ListNodes(Empty(), timeout=call.seconds)).nodes
    ]


@api.route("GET", "/nodes/{nodeID}", 200)
async def node(call: Call) -> replies.Node:
    """One node."""
    node_id = call.path("nodeID")
    for each in await nodes(call):
        if each.id == node_id:
            return each
    raise NotFound(f"there is no node {node_id[:64]!r}")


@api.route("POST", "/nodes/{nodeID}/drain", 200)
async def drain(call: Call) -> replies.Node:
    """Places nothing more on a node, and moves its running sandboxes to others. Answers once none is left."""
    return replies.Node.of(await call.scheduler.DrainNode(scheduler_pb2.NodeId(node_id=call.path("nodeID"))))


@api.route("DELETE", "/nodes/{nodeID}/drain", 200)
async def undrain(call: Call) -> replies.Node:
    """Lets a drained node take sandboxes again."""
    request = scheduler_pb2.NodeId(node_id=call.path("nodeID"))
    return replies.Node.of(await call.scheduler.UndrainNode(request, timeout=call.seconds))
