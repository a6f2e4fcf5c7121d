"""The routes, and what all of them need of a request."""

import asyncio
import contextlib
import json
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import IO, Any, TypeVar

from aiohttp import web

from aenv_cli.docker import lookup
from aenv_cli.docker.container import Container
from aenv_cli.docker.engine import Engine
from aenv_cli.docker.gateway import hung_up
from aenv_core.errors import AenvError, InvalidArgument

T = TypeVar("T")
Write = Callable[[bytes], Awaitable[None]]

ENGINE = web.AppKey("engine", Engine)
MAX_UPLOAD_BYTES = 64 << 30


def engine_of(request: web.Request) -> Engine:
    return request.app[ENGINE]


def container_of(request: web.Request) -> Container:
    return engine_of(request).find(request.match_info["id"])


def flag(request: web.Request, name: str) -> bool:
    return lookup.is_true(request.query.get(name, ""))


def number(request: web.Request, name: str) -> int | None:
    if not (text := request.query.get(name, "")):
        return None
    if not re.fullmatch(r"-?[0-9]{1,9}", text):
        raise InvalidArgument(f"{name} is {text[:40]!r}, which is no whole number")
    return int(text)


def filters_of(request: web.Request) -> dict[str, list[str]]:
    return lookup.read_filters(request.query.get("filters", ""))


def reply(body: object, status: int = 200) -> web.Response:
    """With no charset, which Docker's command would not take."""
    return web.Response(body=line(body), status=status, content_type="application/json")


def line(body: object) -> bytes:
    return json.dumps(body).encode() + b"\n"


async def finish(request: web.Request, work: Coroutine[Any, Any, T]) -> T:
    """Waits for work that runs to its end even if the client hangs up, but then waits for no room."""
    hung_up.set(gone := asyncio.Event())
    try:
        return await engine_of(request).tasks.finish(work)
    except asyncio.CancelledError:
        gone.set()
        raise


async def done(request: web.Request, work: Coroutine[Any, Any, object], status: int = 204) -> web.Response:
    await finish(request, work)
    return web.Response(status=status)


async def stream(
    request: web.Request, content_type: str, fill: Callable[[Write], Awaitable[None]], **headers: str
) -> web.StreamResponse:
    """Sends the head at once. An error from `fill` breaks the connection, so the body is seen to be cut."""
    response = web.StreamResponse(headers={"Content-Type": content_type, **headers})
    await response.prepare(request)
    try:
        await fill(response.write)
    except (AenvError, ConnectionError):
        if request.transport:
            request.transport.close()
    return response


@contextlib.asynccontextmanager
async def uploaded(request: web.Request) -> AsyncIterator[IO[bytes]]:
    with tempfile.TemporaryFile() as file:
        async for piece in request.content.iter_any():
            if file.tell() + len(piece) > MAX_UPLOAD_BYTES:
                raise InvalidArgument(f"the upload is over {MAX_UPLOAD_BYTES >> 30} GiB")
            file.write(piece)
        yield file
