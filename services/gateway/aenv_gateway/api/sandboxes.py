"""Routes that create, find, change and kill sandboxes."""

import structlog

from aenv_core.references import IMAGE_PREFIX
from aenv_core.v1 import sandbox_pb2, scheduler_pb2
from aenv_gateway.api import replies, requests
from aenv_gateway.api.operations import Call, Operations

api = Operations()

# E2B's default on the first generation of routes.
OLD_TIMEOUT_SECONDS = 15
_STATES = {
    "running": sandbox_pb2.SANDBOX_STATE_RUNNING,
    "paused": sandbox_pb2.SANDBOX_STATE_PAUSED,
    "ended": sandbox_pb2.SANDBOX_STATE_ENDED,
}


@api.route("POST", "/v2/sandboxes", 201)
async def create(call: Call, body: requests.NewSandbox) -> replies.Sandbox:
    """Starts a sandbox, and returns once it takes commands. `timeout` defaults to 300."""
    return await start(call, body.spec(), body.timeout)


@api.route("POST", "/sandboxes", 201)
async def create_v1(call: Call, body: requests.NewSandbox) -> replies.Sandbox:
    """Starts a sandbox. `timeout` defaults to 15."""
    timeout = OLD_TIMEOUT_SECONDS if body.timeout is None else body.timeout
    return await start(call, body.spec(), timeout)


async def start(call: Call, spec: sandbox_pb2.SandboxSpec, timeout: int | None) -> replies.Sandbox:
    request = scheduler_pb2.CreateSandboxRequest(
        spec=spec, timeout_seconds=timeout, idempotency_key=call.idempotency_key
    )
    sandbox = await call.make(call.scheduler.CreateSandbox(request, timeout=call.seconds))
    structlog.contextvars.bind_contextvars(sandbox_id=sandbox.id)
    call.headers["x-agentenv-sandbox-id"] = sandbox.id
    return hand_out(call, sandbox)


def hand_out(call: Call, sandbox: sandbox_pb2.Sandbox) -> replies.Sandbox:
    call.backend.directory.remember(sandbox)  # so that its first command needs no look-up
    return replies.Sandbox.of(sandbox, call.backend.domain)


@api.route("GET", "/v2/sandboxes", 200)
async def list_page(call: Call, query: requests.SandboxFilter) -> list[replies.ListedSandbox]:
    """One page of running and paused sandboxes. The header X-Next-Token says that there are more."""
    request = scheduler_pb2.ListSandboxesRequest(
        states=[_STATES[state] for state in query.state],
        metadata=query.pairs(),
        template=query.template,
        parent_id=query.parent_id,
        sandbox_id=query.sandbox_id,
        oldest_first=query.order == "asc",
        page_size=query.limit,
        page_token=query.next_token,
    )
    if query.started_after:
        request.started_after.FromMicroseconds(max(0, round(query.started_after.timestamp() * 1e6)))
    page = await call.scheduler.ListSandboxes(request, timeout=call.seconds)
    call.more_at(page.next_page_token)
    return [replies.ListedSandbox.listing(sandbox) for sandbox in page.sandboxes]


@api.route("GET", "/sandboxes", 200)
async def list_running(call: Call, query: requests.MetadataFilter) -> list[replies.ListedSandbox]:
    """Every running sandbox."""
    request = scheduler_pb2.ListSandboxesRequest(
        states=[_STATES["running"]], metadata=query.pairs(), page_size=500
    )
    listed: list[replies.ListedSandbox] = []
    while True:
        page = await call.scheduler.ListSandboxes(request, timeout=call.seconds)
        listed += map(replies.ListedSandbox.listing, page.sandboxes)
        if not page.next_page_token:
            return listed
        request.page_token = page.next_page_token


@api.route("DELETE", "/sandboxes", 200)
async def kill_matching(call: Call, query: requests.DoomedSandboxes) -> replies.Deleted:
    """Ends every running or paused sandbox that has this metadata. It is safe to repeat."""
    states = [_STATES[state] for state in query.state]
    request = scheduler_pb2.KillSandboxesRequest(metadata=query.pairs(), states=states)
    return replies.Deleted(deleted=(await call.scheduler.KillSandboxes(request, timeout=call.seconds)).count)


@api.route("GET", "/sandboxes/{sandboxID}", 200)
async def get(call: Call) -> replies.SandboxDetail:
    """A running or paused sandbox."""
    sandbox = await fetch(call)
    call.backend.directory.remember(sandbox)
    return replies.SandboxDetail.of(sandbox, call.backend.domain)


@api.route("PATCH", "/sandboxes/{sandboxID}", 200)
async def update(call: Call, body: requests.Update) -> replies.SandboxDetail:
    """Changes a running sandbox's metadata, or its place in a private network."""
    request = scheduler_pb2.UpdateSandboxRequest(
        sandbox_id=call.sandbox_id, metadata=body.metadata, private_network=body.membership()
    )
    sandbox = await call.scheduler.UpdateSandbox(request, timeout=call.seconds)
    return replies.SandboxDetail.of(sandbox, call.backend.domain)


async def fetch(call: Call) -> sandbox_pb2.Sandbox:
    return await call.scheduler.GetSandbox(
        scheduler_pb2.SandboxId(sandbox_id=call.sandbox_id), timeout=call.seconds
    )


@api.route("DELETE", "/sandboxes/{sandboxID}", 204)
async def kill(call: Call) -> None:
    """Ends a running or paused sandbox."""
    await call.scheduler.KillSandbox(
        scheduler_pb2.SandboxId(sandbox_id=call.sandbox_id), timeout=call.seconds
    )
    call.backend.directory.forget(call.sandbox_id)


@api.route("POST", "/sandboxes/{sandboxID}/timeout", 204)
async def set_timeout(call: Call, body: requests.Timeout) -> None:
    """Moves a running sandbox's deadline, either way."""
    request = scheduler_pb2.SetTimeoutRequest(sandbox_id=call.sandbox_id, timeout_seconds=body.timeout)
    await call.scheduler.SetTimeout(request, timeout=call.seconds)


@api.route("POST", "/sandboxes/{sandboxID}/refreshes", 204)
async def refresh(call: Call, body: requests.Refresh) -> None:
    """Moves a running sandbox's deadline, unless it is later already."""
    request = scheduler_pb2.SetTimeoutRequest(
        sandbox_id=call.sandbox_id, timeout_seconds=body.duration or OLD_TIMEOUT_SECONDS, extend_only=True
    )
    await call.scheduler.SetTimeout(request, timeout=call.seconds)


@api.route("PUT", "/sandboxes/{sandboxID}/network", 204)
async def set_network(call: Call, body: requests.NetworkUpdate) -> None:
    """Replaces the whole egress policy: a field that is left out is cleared."""
    policy = body.policy(False not in (body.allow_internet_access, body.camel_internet_access))
    request = scheduler_pb2.SetEgressRequest(sandbox_id=call.sandbox_id, egress=policy)
    await call.scheduler.SetEgress(request, timeout=call.seconds)


@api.route("PUT", "/sandboxes/{sandboxID}/paused-retention", 204)
async def set_retention(call: Call, body: requests.Retention) -> None:
    """Sets how long the sandbox is kept once it is paused."""
    request = scheduler_pb2.SetRetentionRequest(sandbox_id=call.sandbox_id, retention_seconds=body.seconds)
    await call.scheduler.SetRetention(request, timeout=call.seconds)


@api.route("POST", "/sandboxes-cold", 201)
async def create_cold(call: Call, body: requests.ColdSandbox) -> replies.Sandbox:
    """Starts a sandbox from an image. `timeout` defaults to 15."""
    spec = body.spec()
    spec.template = IMAGE_PREFIX + spec.template.strip().removeprefix(IMAGE_PREFIX)
    return await start(call, spec, OLD_TIMEOUT_SECONDS if body.timeout is None else body.timeout)
