"""Serving an engine on a Unix socket that only its user can open."""

import contextlib
import os
import socket
import stat
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from aenv_cli.docker.engine import Engine
from aenv_cli.docker.errors import NotModified, status_of
from aenv_cli.docker.routes import ENGINE, containers, images, networks, reply, streams, system
from aenv_core.errors import AenvError, AlreadyExists, InvalidArgument

MAX_BODY_BYTES = 4 << 20
# For a request's line, which has a build's arguments, and for each header.
MAX_LINE_BYTES = 1 << 20
TABLES = (system.routes, containers.routes, streams.routes, images.routes, networks.routes)
_VERSION = "/v{version:[0-9.]+}"


@contextlib.asynccontextmanager
async def serving(engine: Engine, listener: socket.socket) -> AsyncIterator[None]:
    app = web.Application(middlewares=[_answer], client_max_size=MAX_BODY_BYTES)
    app[ENGINE] = engine
    app.on_response_prepare.append(_add_headers)
    for route in (route for table in TABLES for route in table if isinstance(route, web.RouteDef)):
        for path in (_VERSION + route.path, route.path):
            app.add_routes([web.route(route.method, path, route.handler)])
    runner = web.AppRunner(
        app,
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=0.1,
        max_line_size=MAX_LINE_BYTES,
        max_field_size=MAX_LINE_BYTES,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        yield
    finally:
        await runner.cleanup()


@contextlib.contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    """It replaces a socket that nobody serves any more, and nothing else."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if os.path.lexists(path):
                with socket.socket(socket.AF_UNIX) as probe:
                    if not stat.S_ISSOCK(path.lstat().st_mode) or not probe.connect_ex(str(path)):
                        raise AlreadyExists(f"cannot listen on {path}: it is in use, or is no socket")
                path.unlink()
            listener.bind(str(path))
        except OSError as error:
            raise InvalidArgument(f"cannot listen on {path}: {error.strerror or error}") from None
        try:
            path.chmod(0o600)  # nobody can connect before it listens
            listener.listen(socket.SOMAXCONN)
            yield listener
        finally:
            path.unlink(missing_ok=True)


@web.middleware
async def _answer(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except NotModified:
        return web.Response(status=304)
    except AenvError as error:
        return reply({"message": str(error)}, status_of(error))
    except (web.HTTPNotFound, web.HTTPMethodNotAllowed):
        # By these words `docker inspect` knows to try the next kind of object.
        return reply({"message": f"{request.method} {request.path[:200]} is not supported by aenv"}, 501)
    except web.HTTPRequestEntityTooLarge:
        return reply({"message": f"the request's body is over {MAX_BODY_BYTES >> 20} MiB"}, 413)


async def _add_headers(_: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(system.HEADERS)
