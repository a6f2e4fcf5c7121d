"""Routes that carry a container's bytes: exec, attach, logs and archives."""

import contextlib
import functools

from aiohttp import web

from aenv_cli.docker import archives, output, times, views, wire
from aenv_cli.docker.errors import refusal
from aenv_cli.docker.execs import Exec
from aenv_cli.docker.models import ExecStart, NewExec
from aenv_cli.docker.routes import Write, container_of, engine_of, flag, number, reply, stream
from aenv_core.errors import AenvError, InvalidArgument

routes = web.RouteTableDef()

_STREAMS = ("stdin", "stdout", "stderr")
_TAR = "application/x-tar"


@routes.post("/containers/{id}/exec")
async def create_exec(request: web.Request) -> web.Response:
    engine, given = engine_of(request), NewExec.parse(await request.read())
    if given.privileged:
        engine.check_runtime("Privileged")
    engine.execs.add(new := Exec(container_of(request), given))
    return reply({"Id": new.id}, 201)


@routes.post("/exec/{id}/start")
async def start_exec(request: web.Request) -> web.Response:
    given, it = ExecStart.parse(await request.read()), _exec_of(request)
    it.claim(given.console_size)
    if not given.detach:
        it.container.spawn(wire.hijack(request, it.run, raw=given.tty))
        return web.Response()
    it.container.spawn(it.run(None))
    if not await it.started():
        raise it.failure or AenvError(it.complaint)
    return web.Response()


@routes.get("/exec/{id}/json")
async def inspect_exec(request: web.Request) -> web.Response:
    it = _exec_of(request)
    it.container.check()
    if it.failure:
        raise it.failure.with_traceback(None)
    return reply(views.exec_(it))


@routes.post("/exec/{id}/resize")
async def resize_exec(request: web.Request) -> web.Response:
    if process := await _exec_of(request).started():
        await process.resize(*_size_of(request))
    return web.Response()


@routes.post("/containers/{id}/resize")
async def resize(request: web.Request) -> web.Response:
    container = container_of(request)
    container.check_running()
    await container.main.resize(*_size_of(request))
    return web.Response()


@routes.post("/containers/{id}/attach")
async def attach(request: web.Request) -> web.Response:
    container, streams = container_of(request), [name for name in _STREAMS if flag(request, name)]
    container.check_reachable()
    attachment = output.Attachment(
        container, streams, past=flag(request, "logs"), live=flag(request, "stream")
    )
    container.spawn(wire.hijack(request, attachment.serve, raw=container.config.tty))
    return web.Response()


@routes.get("/containers/{id}/logs")
async def logs(request: web.Request) -> web.StreamResponse:
    container, tail = container_of(request), request.query.get("tail", "")
    wanted = output.Selection(
        [name for name in _STREAMS[1:] if flag(request, name)],
        follow=flag(request, "follow"),
        timestamps=flag(request, "timestamps"),
        since=times.parse(request.query.get("since", "")),
        until=times.parse(request.query.get("until", "")),
        tail=int(tail) if tail.isdecimal() and len(tail) < 10 else None,
    )
    if not wanted.streams:
        raise InvalidArgument("Bad parameters: you must choose at least one stream")
    if container.host.log_config.type == "none":
        raise refusal("the log of a container whose logging driver is none")
    container.check_reachable()
    container.sandbox.raise_if_over()
    # Taken now, or the container could be removed between the reply's head and the first read.
    async with container.sandbox.used():
        fill = functools.partial(output.read_log, container, wanted)
        return await stream(request, wire.content_type(raw=container.config.tty), fill)


@routes.get("/containers/{id}/archive")
@routes.get("/containers/{id}/export")
async def get_archive(request: web.Request) -> web.StreamResponse:
    """Also serves HEAD."""
    path = "/" if request.path.endswith("/export") else request.query.get("path", "")
    with_content = request.method == "GET"
    name = request.match_info["id"]
    async with archives.reading(container_of(request), name, path, with_content=with_content) as (
        facts,
        pieces,
    ):

        async def fill(write: Write) -> None:
            async for piece in pieces:
                await write(piece)

        headers = {"X-Docker-Container-Path-Stat": facts}
        return await stream(request, _TAR, fill, **headers) if with_content else web.Response(headers=headers)


@routes.put("/containers/{id}/archive")
async def put_archive(request: web.Request) -> web.Response:
    options = {"as_user": flag(request, "copyUIDGID"), "merge": not flag(request, "noOverwriteDirNonDir")}
    try:
        await archives.put(
            container_of(request),
            request.match_info["id"],
            request.query.get("path", ""),
            request.content.iter_any(),
            **options,
        )
    finally:
        # Most clients look at a reply only once they have sent all.
        with contextlib.suppress(ConnectionError):
            await request.release()
    return web.Response()


def _exec_of(request: web.Request) -> Exec:
    return engine_of(request).execs.find(request.match_info["id"])


def _size_of(request: web.Request) -> tuple[int, int]:
    return number(request, "h") or 0, number(request, "w") or 0
