"""Routes for networks."""

from aiohttp import web

from aenv_cli.docker import lookup, views
from aenv_cli.docker.container import Container
from aenv_cli.docker.engine import Engine
from aenv_cli.docker.models import Connection, Network
from aenv_cli.docker.routes import done, engine_of, filters_of, reply

routes = web.RouteTableDef()


@routes.post("/networks/create")
async def create(request: web.Request) -> web.Response:
    engine = engine_of(request)
    network = engine.networks.create(Network.parse(await request.read()))
    engine.events.add("network", "create", network.id, {"name": network.name, "type": network.driver})
    return reply({"Id": network.id, "Warning": ""}, 201)


@routes.get("/networks")
async def list_(request: web.Request) -> web.Response:
    engine = engine_of(request)
    return reply([_view(engine, network, []) for network in _matching(request)])


@routes.get("/networks/{id}")
async def inspect(request: web.Request) -> web.Response:
    engine, network = engine_of(request), _network_of(request)
    return reply(_view(engine, network, _members(engine, network)))


@routes.post("/networks/{id}/connect")
async def connect(request: web.Request) -> web.Response:
    given = Connection.parse(await request.read())
    endpoints = engine_of(request).find(given.container).endpoints
    return await done(request, endpoints.connect(_network_of(request), given.endpoint_config), 200)


@routes.post("/networks/{id}/disconnect")
async def disconnect(request: web.Request) -> web.Response:
    endpoints = engine_of(request).find(Connection.parse(await request.read()).container).endpoints
    return await done(request, endpoints.disconnect(_network_of(request)), 200)


@routes.delete("/networks/{id}")
async def remove(request: web.Request) -> web.Response:
    _remove(engine_of(request), _network_of(request))
    return web.Response(status=204)


@routes.post("/networks/prune")
async def prune(request: web.Request) -> web.Response:
    engine = engine_of(request)
    unused = [it for it in _matching(request) if it.subnet and not _members(engine, it)]
    for network in unused:
        _remove(engine, network)
    return reply({"NetworksDeleted": [network.name for network in unused] or None})


def _network_of(request: web.Request) -> Network:
    return engine_of(request).networks.find(request.match_info["id"])


def _members(engine: Engine, network: Network) -> list[Container]:
    return [it for it in engine.by_id.values() if it.is_running and network.name in it.state.endpoints]


def _view(engine: Engine, network: Network, members: list[Container]) -> views.View:
    return views.network(network, members, engine.networks.private_networks.get(network.id, ""))


def _remove(engine: Engine, network: Network) -> None:
    engine.networks.remove(network, is_in_use=bool(_members(engine, network)))
    engine.events.add("network", "destroy", network.id, {"name": network.name, "type": network.driver})


def _matching(request: web.Request) -> list[Network]:
    engine = engine_of(request)
    tests: lookup.Tests[Network] = {
        "id": lambda it, text: it.id.startswith(text),
        "name": lambda it, text: lookup.searches(text, it.name),
        "label": lambda it, text: lookup.has_label(it.labels, text),
        "label!": lambda it, text: not lookup.has_label(it.labels, text),
        "driver": lambda it, text: it.driver == text,
        "scope": lambda it, text: it.scope == text,
        "type": lambda it, text: text == ("custom" if it.subnet else "builtin"),
        "dangling": lambda it, text: lookup.is_true(text) == bool(it.subnet and not _members(engine, it)),
    }
    return list(filter(lookup.matcher(filters_of(request), tests), engine.networks.by_id.values()))
