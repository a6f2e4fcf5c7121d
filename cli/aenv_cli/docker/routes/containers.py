"""Routes for a container's life."""

import contextlib
import posixpath
from collections.abc import Callable

from aiohttp import web

from aenv_cli.docker import lookup, times, views
from aenv_cli.docker.container import Container
from aenv_cli.docker.engine import Engine
from aenv_cli.docker.errors import Broken, refusal
from aenv_cli.docker.models import NewContainer
from aenv_cli.docker.routes import (
    Write,
    container_of,
    done,
    engine_of,
    filters_of,
    finish,
    flag,
    line,
    number,
    reply,
    stream,
)
from aenv_core.errors import InvalidArgument, NotFound, WrongState

routes = web.RouteTableDef()

_CHANGE_KINDS = {"modified": 0, "added": 1, "deleted": 2}
# Docker mounts these, so they are never among a container's changes.
_HOSTS_FILES = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf")


@routes.post("/containers/create")
async def create(request: web.Request) -> web.Response:
    engine, given = engine_of(request), NewContainer.parse(await request.read())
    engine.check_platform(request.query.get("platform", ""))
    container = await finish(request, engine.create(request.query.get("name", ""), given))
    return reply({"Id": container.id, "Warnings": []}, 201)


@routes.get("/containers/json")
async def list_(request: web.Request) -> web.Response:
    engine, filters, limit = engine_of(request), filters_of(request), max(number(request, "limit") or 0, 0)
    matches = lookup.matcher(filters, _tests(engine))
    any_state = flag(request, "all") or limit or filters.keys() & {"status", "exited", "before", "since"}
    found = [
        it for it in engine.by_id.values() if any_state or it.is_running or it.state.status == "restarting"
    ]
    found = sorted(filter(matches, found), key=lambda it: -it.record.created)
    return reply([views.listed_container(it) for it in found[: limit or None]])


@routes.get("/containers/{id}/json")
async def inspect(request: web.Request) -> web.Response:
    container = container_of(request)
    await engine_of(request).load_variables(container)
    container.check()
    return reply(views.container(container, engine_of(request).execs.running_in(container)))


@routes.post("/containers/{id}/start")
async def start(request: web.Request) -> web.Response:
    return await done(request, container_of(request).start())


@routes.post("/containers/{id}/stop")
async def stop(request: web.Request) -> web.Response:
    return await done(
        request, container_of(request).stop(request.query.get("signal", ""), number(request, "t"))
    )


@routes.post("/containers/{id}/restart")
async def restart(request: web.Request) -> web.Response:
    signal, seconds = request.query.get("signal", ""), number(request, "t")
    return await done(request, container_of(request).restart(signal, seconds))


@routes.post("/containers/{id}/kill")
async def kill(request: web.Request) -> web.Response:
    return await done(request, container_of(request).kill(request.query.get("signal", "")))


@routes.post("/containers/{id}/pause")
async def pause(request: web.Request) -> web.Response:
    return await done(request, container_of(request).pause())


@routes.post("/containers/{id}/unpause")
async def unpause(request: web.Request) -> web.Response:
    return await done(request, container_of(request).unpause())


@routes.post("/containers/{id}/rename")
async def rename(request: web.Request) -> web.Response:
    return await done(
        request, engine_of(request).rename(container_of(request), request.query.get("name", ""))
    )


@routes.delete("/containers/{id}")
async def remove(request: web.Request) -> web.Response:
    if flag(request, "link"):
        raise refusal("removing a link")
    return await done(request, container_of(request).remove(force=flag(request, "force")))


@routes.post("/containers/{id}/wait")
async def wait(request: web.Request) -> web.StreamResponse:
    """Its head must arrive first, since a client starts the container only then."""
    container = container_of(request)
    exits, condition = container.exits, request.query.get("condition") or "not-running"
    tests: dict[str, Callable[[], bool]] = {
        "not-running": lambda: container.exits > exits or container.state.status in ("created", "exited"),
        "next-exit": lambda: container.exits > exits,
        "removed": lambda: False,
    }
    if condition not in tests:
        raise InvalidArgument(f"invalid condition: {condition[:40]!r}")

    async def fill(write: Write) -> None:
        while not tests[condition]() and not container.is_removed and container.state.status != "dead":
            await container.changed()
        try:
            container.check()
        except Broken as error:
            # Docker's command shows a body that is no JSON as its error.
            await write(str(error).encode())
            raise
        await write(line({"StatusCode": container.state.exit_code}))

    container.check()
    return await stream(request, "application/json", fill)


@routes.get("/containers/{id}/changes")
async def changes(request: web.Request) -> web.Response:
    container = container_of(request)
    found = await container.sandbox.api("GET", "/changes")
    kinds = {it["path"]: _CHANGE_KINDS[it["kind"]] for it in found if it["path"] not in _HOSTS_FILES}
    for path in list(kinds):
        while (path := posixpath.dirname(path)) != "/":
            kinds.setdefault(path, _CHANGE_KINDS["modified"])
    return reply([{"Path": path, "Kind": kind} for path, kind in sorted(kinds.items())] or None)


@routes.post("/containers/prune")
async def prune(request: web.Request) -> web.Response:
    engine, removed = engine_of(request), []
    tests = {name: test for name, test in _tests(engine).items() if name in ("label", "label!", "until")}
    for container in list(filter(lookup.matcher(filters_of(request), tests), engine.by_id.values())):
        with contextlib.suppress(WrongState, NotFound):
            await finish(request, container.remove(force=False))
            removed.append(container.id)
    return reply({"ContainersDeleted": removed or None, "SpaceReclaimed": 0})


def _tests(engine: Engine) -> lookup.Tests[Container]:
    def has_image(it: Container, text: str) -> bool:
        names = (it.config.image, it.config.image.removesuffix(":latest"), f"{it.config.image}:latest")
        return text in names or it.record.image_id.removeprefix("sha256:").startswith(
            text.removeprefix("sha256:")
        )

    def is_in(it: Container, text: str) -> bool:
        return any(
            text == name or each.network.id.startswith(text) for name, each in it.state.endpoints.items()
        )

    return {
        "id": lambda it, text: it.id.startswith(text),
        "name": lambda it, text: lookup.searches(text, it.name, f"/{it.name}"),
        "label": lambda it, text: lookup.has_label(it.config.labels, text),
        "label!": lambda it, text: not lookup.has_label(it.config.labels, text),
        "status": lambda it, text: it.state.status == text,
        "exited": lambda it, text: it.state.status == "exited" and str(it.state.exit_code) == text,
        "health": lambda it, text: (it.health.status if it.health else "none") == text,
        "ancestor": has_image,
        "network": is_in,
        "before": lambda it, text: it.record.created < engine.find(text).record.created,
        "since": lambda it, text: it.record.created > engine.find(text).record.created,
        "until": lambda it, text: it.record.created < times.parse(text),
    }
