"""Routes for whole private networks. A sandbox joins one when it is created."""

from aenv_core.v1 import scheduler_pb2
from aenv_gateway.api import replies, requests
from aenv_gateway.api.operations import Call, Operations

api = Operations()


@api.route("GET", "/networks", 200)
async def list_page(call: Call, query: requests.Page) -> list[replies.PrivateNetwork]:
    """One page of private networks, by name. The header X-Next-Token says that there are more."""
    request = scheduler_pb2.ListNetworksRequest(page_size=query.limit, page_token=query.next_token)
    page = await call.scheduler.ListNetworks(request, timeout=call.seconds)
    call.more_at(page.next_page_token)
    return [replies.PrivateNetwork.of(network, call.backend.domain) for network in page.networks]


@api.route("GET", "/networks/{name}", 200)
async def get(call: Call) -> replies.PrivateNetwork:
    """A private network, with its running and paused members."""
    request = scheduler_pb2.NetworkName(name=call.path("name"))
    return _hand_out(call, await call.scheduler.GetNetwork(request, timeout=call.seconds))


@api.route("DELETE", "/networks/{name}", 200)
async def kill(call: Call) -> replies.Deleted:
    """Ends every member."""
    request = scheduler_pb2.NetworkName(name=call.path("name"))
    return replies.Deleted(deleted=(await call.scheduler.KillNetwork(request, timeout=call.seconds)).count)


@api.route("POST", "/networks/{name}/pause", 200)
async def pause(call: Call, body: requests.PauseNetwork) -> replies.PrivateNetwork:
    """Freezes the members that run, at one instant. It is safe to repeat."""
    request = scheduler_pb2.PauseNetworkRequest(name=call.path("name"), durable=bool(body.durable))
    return _hand_out(call, await call.scheduler.PauseNetwork(request, timeout=call.seconds))


@api.route("POST", "/networks/{name}/resume", 200)
async def resume(call: Call, body: requests.ResumeNetwork) -> replies.PrivateNetwork:
    """Resumes the members that are paused, and extends the life of the others. It is safe to repeat."""
    request = scheduler_pb2.ResumeNetworkRequest(name=call.path("name"), timeout_seconds=body.timeout)
    return _hand_out(call, await call.scheduler.ResumeNetwork(request, timeout=call.seconds))


@api.route("POST", "/networks/{name}/fork", 201)
async def fork(call: Call, body: requests.ForkNetwork) -> list[replies.NetworkForkResult]:
    """Copies all members at one instant, `count` times. Each copy is a new network, whole or not at all."""
    request = scheduler_pb2.ForkNetworkRequest(
        name=call.path("name"),
        count=body.count or 1,
        timeout_seconds=body.timeout,
        idempotency_key=call.idempotency_key,
        spread=bool(body.spread),
        metadata=body.metadata,
        env=body.env_vars,
    )
    return [
        replies.NetworkForkResult(network=_hand_out(call, copy.network))
        if copy.HasField("network")
        else replies.NetworkForkResult(error=replies.Error.of(copy.failure))
        for copy in (await call.make(call.scheduler.ForkNetwork(request, timeout=call.seconds))).copies
    ]


def _hand_out(call: Call, network: scheduler_pb2.Network) -> replies.PrivateNetwork:
    for member in network.members:
        call.backend.directory.remember(member)
    return replies.PrivateNetwork.of(network, call.backend.domain)
