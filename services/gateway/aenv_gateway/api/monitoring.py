"""Routes that show what sandboxes and nodes are doing, and that drain a node."""

import asyncio

from google.protobuf.empty_pb2 import Empty

from aenv_core.errors import NotFound
from aenv_core.v1 import history_pb2, sandbox_pb2, scheduler_pb2
from aenv_gateway.api import observation_models as models
from aenv_gateway.api import replies, requests
from aenv_gateway.api.operations import Call, Operations
from aenv_gateway.proxy.target import plain_id

api = Operations()


@api.route("GET", "/sandboxes/metrics", 200)
async def latest_metrics(call: Call, query: requests.Batch) -> models.LatestMetrics:
    """The newest sample of each of these sandboxes that runs."""
    request = scheduler_pb2.SandboxIds(sandbox_ids=map(plain_id, query.sandbox_ids))
    found = (await call.scheduler.GetLatestMetrics(request, timeout=call.seconds)).metrics
    return models.LatestMetrics(sandboxes={name: replies.Metric.of(it) for name, it in found.items()})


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


@api.route("GET", "/sandboxes/{sandboxID}/commands", 200)
async def commands(call: Call, query: requests.CommandFilter) -> list[models.Command]:
    """A sandbox's trajectory, until a day after its end. The header X-Next-Token says that there is more."""
    request = history_pb2.ListCommandsRequest(
        sandbox_id=call.sandbox_id,
        inherited=query.inherited,
        newest_first=query.order == "desc",
        page_size=query.limit,
        page_token=query.next_token,
    )
    page = await call.scheduler.ListCommands(request, timeout=call.seconds)
    call.more_at(page.next_page_token)
    return [models.Command.of(it, page.parents.get(it.sandbox_id)) for it in page.commands]


@api.route("GET", "/sandboxes/{sandboxID}/changes", 200)
async def changes(call: Call, query: requests.ChangeFilter) -> list[models.Change]:
    """The files in which a running or paused sandbox's disks differ from those that it started with."""
    request = history_pb2.ListChangesRequest(sandbox_id=call.sandbox_id, since=query.since, path=query.path)
    found = (await call.scheduler.ListChanges(request, timeout=call.seconds)).changes
    return await asyncio.to_thread(lambda: list(map(models.Change.of, found)))


@api.route("GET", "/events/sandboxes/{sandboxID}", 200)
@api.route("GET", "/events/sandboxes", 200)
async def lifecycle_events(call: Call, query: requests.EventFilter) -> list[models.LifecycleEvent]:
    """Events in E2B's form, newest first. To follow them, send the header X-Position back as `after`."""
    request = scheduler_pb2.ListEventsRequest(
        sandbox_id=call.sandbox_id if call.request.path_params else "",
        types=map(models.event_type, query.types),
        metadata=query.pairs(),
        only_platform_faults=bool(query.platform_fault),
        after=query.after,
        oldest_first=query.order_asc,
        offset=query.offset,
        limit=query.limit,
        wait_seconds=query.wait,
    )
    page = await call.scheduler.ListEvents(request, timeout=call.seconds)
    call.headers["x-position"] = str(page.position)
    return list(map(models.LifecycleEvent.of, page.events))


@api.route("GET", "/overview", 200)
async def overview(call: Call, query: requests.Window) -> models.Overview:
    """How the cluster has fared lately: its nodes, starts, endings, latencies and heaviest sandboxes."""
    request = scheduler_pb2.GetOverviewRequest(seconds=query.seconds)
    return models.Overview.of(await call.scheduler.GetOverview(request, timeout=call.seconds))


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
