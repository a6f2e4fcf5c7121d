"""Routes for the engine itself: what it is, and what happens in it."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable

from aiohttp import web

from aenv_cli.docker import lookup, times
from aenv_cli.docker.errors import refusal
from aenv_cli.docker.events import Event
from aenv_cli.docker.routes import Write, engine_of, filters_of, line, reply, stream
from aenv_core.errors import NotFound, Unavailable

routes = web.RouteTableDef()

# The release of Docker whose API this is. Clients check both.
API_VERSION, LEAST_API_VERSION = "1.45", "1.24"
VERSION = "26.1.0+aenv"
HEADERS = {"Api-Version": API_VERSION, "Ostype": "linux", "Docker-Experimental": "false", "Server": "aenv"}


@routes.get("/_ping")
async def ping(_: web.Request) -> web.Response:
    return web.Response(text="OK", headers={"Builder-Version": "1", "Swarm": "inactive"})


@routes.get("/version")
async def version(request: web.Request) -> web.Response:
    facts = {"ApiVersion": API_VERSION, "MinAPIVersion": LEAST_API_VERSION, "Os": "linux", "GoVersion": ""}
    facts["Arch"] = engine_of(request).architecture
    components = [{"Name": "Engine", "Version": VERSION, "Details": facts}]
    return reply({"Platform": {"Name": "aenv"}, "Components": components, "Version": VERSION, **facts})


@routes.get("/info")
async def info(request: web.Request) -> web.Response:
    """CPUs and memory are those of a container with no limits, as they are in Docker."""
    engine = engine_of(request)
    counts = Counter(it.state.status for it in engine.by_id.values())
    return reply(
        {
            "ID": engine.options.name,
            "Name": engine.gateway.login.url,
            "ServerVersion": VERSION,
            "OperatingSystem": "aenv",
            "OSType": "linux",
            "Architecture": engine.machine,
            "NCPU": engine.options.size.cpu_count,
            "MemTotal": engine.options.size.memory_mb << 20,
            "Containers": counts.total(),
            "ContainersRunning": counts["running"],
            "ContainersPaused": counts["paused"],
            "ContainersStopped": counts.total() - counts["running"] - counts["paused"],
            "Images": len({it.id for it in await engine.images.all()}),
            "Driver": "aenv",
            "LoggingDriver": "json-file",
            "IndexServerAddress": "https://index.docker.io/v1/",
            "SystemTime": times.text(time.time_ns()),
            "SecurityOptions": [],
            "Debug": False,
            "ExperimentalBuild": False,
            "Swarm": {"LocalNodeState": "inactive"},
            **dict.fromkeys(("MemoryLimit", "CpuCfsPeriod", "CpuCfsQuota", "CPUSet", "IPv4Forwarding"), True),
        }
    )


@routes.get("/events")
async def events(request: web.Request) -> web.StreamResponse:
    def is_about(kind: str) -> Callable[[Event, str], bool]:
        def test(it: Event, text: str) -> bool:
            actor = it["Actor"]
            is_it = actor["ID"].startswith(text) or actor["Attributes"].get("name") == text
            return bool((it["Type"] == kind and is_it) or actor["Attributes"].get(kind) == text)

        return test

    tests: lookup.Tests[Event] = {
        "type": lambda it, text: it["Type"] == text,
        "event": lambda it, text: text in (it["Action"], it["Action"].partition(":")[0]),
        "label": lambda it, text: lookup.has_label(it["Actor"]["Attributes"], text),
        **{kind: is_about(kind) for kind in ("container", "image", "network")},
    }
    matches = lookup.matcher(filters_of(request), tests)
    since, until = (times.parse(request.query.get(name, "")) for name in ("since", "until"))

    async def fill(write: Write) -> None:
        async for event in following:
            if event and matches(event):
                await write(line(event))

    async with contextlib.aclosing(engine_of(request).events.follow(since, until)) as following:
        await anext(following)
        return await stream(request, "application/json", fill)


@routes.post("/swarm/leave")
async def leave_swarm(_: web.Request) -> web.Response:
    raise Unavailable("This node is not part of a swarm")


@routes.get("/volumes")
async def list_volumes(_: web.Request) -> web.Response:
    """Compose asks even for a project that has none."""
    return reply({"Volumes": [], "Warnings": None})


@routes.get("/volumes/{name}")
@routes.delete("/volumes/{name}")
async def find_volume(request: web.Request) -> web.Response:
    raise NotFound(f"get {request.match_info['name'][:200]}: no such volume")


@routes.post("/volumes/create")
async def create_volume(_: web.Request) -> web.Response:
    raise refusal("named volumes", "a container keeps its files on its own disk")
