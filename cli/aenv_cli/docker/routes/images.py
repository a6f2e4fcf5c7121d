"""Routes for images."""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from fnmatch import fnmatchcase
from typing import Any

from aiohttp import web

from aenv_cli.docker import lookup, settings, times, views
from aenv_cli.docker.building import Say
from aenv_cli.docker.engine import Engine
from aenv_cli.docker.errors import refusal
from aenv_cli.docker.images import Image, familiar, parse
from aenv_cli.docker.models import Config
from aenv_cli.docker.routes import (
    Write,
    done,
    engine_of,
    filters_of,
    finish,
    flag,
    line,
    reply,
    stream,
    uploaded,
)
from aenv_core.errors import AenvError, InvalidArgument, WrongState
from aenv_core.references import IMAGES_NAMESPACE, Reference

routes = web.RouteTableDef()

# A pull that fails within this time gets an error's status, which is all that docker-py looks at.
_EARLY_SECONDS = 10
_AT_ONCE = 32
# `docker build` ends with the same code.
_STEP_FAILED = re.compile(r"exit status ([0-9]{1,3})\b")
_BUILD_REFUSES = ("remote", "extrahosts", "squash", "outputs", "cgroupparent", "session", "ulimits")

Message = dict[str, Any]


@routes.get("/images/json")
async def list_(request: web.Request) -> web.Response:
    filters = filters_of(request)
    filters.setdefault("reference", []).extend(request.query.getall("filter", []))
    found = await _matching(engine_of(request), {name: values for name, values in filters.items() if values})
    return reply([views.listed_image(same, config) for same, config in found])


@routes.get("/images/{name:.+}/json")
async def inspect(request: web.Request) -> web.Response:
    engine = engine_of(request)
    image = await engine.images.find(request.match_info["name"])
    return reply(
        views.image(engine.images.same_as(image), await engine.images.config(image), engine.architecture)
    )


@routes.post("/images/create")
async def pull(request: web.Request) -> web.StreamResponse:
    engine, query = engine_of(request), request.query
    if "fromSrc" in query:
        raise refusal("`docker import`", "use `docker load`, or build FROM scratch")
    engine.check_platform(query.get("platform", ""))
    reference = _reference(query.get("fromImage", ""), query.get("tag", ""))

    async def work(say: Say) -> list[Message]:
        image = await engine.builder.pull(reference, request.headers.get("X-Registry-Auth", ""), say)
        return [{"status": f"Status: Downloaded newer image for {image.name}"}]

    return await _with_progress(request, work, lambda text: {"status": text}, _EARLY_SECONDS)


@routes.post("/build")
async def build(request: web.Request) -> web.StreamResponse:
    engine, query, quiet = engine_of(request), request.query, flag(request, "q")
    engine.check_platform(query.get("platform", ""))
    for name in _BUILD_REFUSES:
        if flag(request, name) and query[name] not in ("null", "[]"):
            raise refusal(f"the build option {name}")
    if query.get("networkmode", "") not in ("", "default", "bridge"):
        raise refusal(f"a build with the network mode {query['networkmode'][:80]}")
    if query.get("version") == "2":
        raise refusal(
            "BuildKit's protocol", "set DOCKER_BUILDKIT=0; Dockerfiles still mean what they do to it"
        )
    names = [_tag(text) for text in query.getall("t", []) if text]
    options = {"buildArgs": _pairs(request, "buildargs"), "labels": _pairs(request, "labels")}
    more = {"target": query.get("target"), "force": flag(request, "nocache")}

    async def work(say: Say) -> list[Message]:
        image = await engine.builder.build(names, context, query.get("dockerfile", ""), options | more, say)
        lines = [
            f"Successfully built {image.id[7:19]}",
            *(f"Successfully tagged {familiar(it)}" for it in names),
        ]
        return [
            {"aux": {"ID": image.id}},
            *({"stream": f"{it}\n"} for it in ([image.id] if quiet else lines)),
        ]

    async with uploaded(request) as context:
        return await _with_progress(request, work, lambda text: {} if quiet else {"stream": f"{text}\n"}, 0)


@routes.post("/images/load")
async def load(request: web.Request) -> web.Response:
    async with uploaded(request) as archive:
        image, names = await engine_of(request).builder.load(archive)
    lines = [f"Loaded image: {familiar(it)}\n" for it in names] or [f"Loaded image ID: {image.id}\n"]
    return web.Response(body=b"".join(line({"stream": it}) for it in lines), content_type="application/json")


@routes.post("/images/{name:.+}/tag")
async def tag(request: web.Request) -> web.Response:
    engine, query = engine_of(request), request.query
    name = _tag(str(_reference(query.get("repo", ""), query.get("tag", ""))))
    return await done(
        request, engine.builder.tag(await engine.images.find(request.match_info["name"]), name), 201
    )


@routes.post("/commit")
async def commit(request: web.Request) -> web.Response:
    engine, query = engine_of(request), request.query
    container, given = engine.find(query.get("container", "")), Config.parse(await request.read())
    names = [_tag(str(_reference(query["repo"], query.get("tag", ""))))] if query.get("repo") else []
    container.check_reachable()
    await engine.load_variables(container)

    async def work() -> Image:
        config = settings.merged(given, container.config)
        async with container.sandbox.used():
            return await engine.builder.commit(container.sandbox, config, query.getall("changes", []), names)

    image = await finish(request, work())
    container.tell("commit")
    return reply({"Id": image.id}, 201)


@routes.delete("/images/{name:.+}")
async def remove(request: web.Request) -> web.Response:
    engine, text, force = engine_of(request), request.match_info["name"], flag(request, "force")
    image = await engine.images.find(text)
    if not image.template.startswith(f"{IMAGES_NAMESPACE}/"):
        raise WrongState(
            f"conflict: {text} is a template of the cluster: remove it with `aenv template delete`"
        )
    if by_id := image.id.removeprefix("sha256:").startswith(text.removeprefix("sha256:")):
        await engine.images.all()
    same, short = engine.images.same_as(image), image.id[7:19]
    named = [it for it in same if it.name]
    if not by_id and len(named) > 1:
        return reply(await _delete(engine, [image], whole=False))
    if len({it.name.rpartition(":")[0] for it in named}) > 1 and not force:
        raise WrongState(
            f"conflict: unable to delete {short} (must be forced) - image is referenced in multiple "
            "repositories"
        )
    for user in (it for it in engine.by_id.values() if it.record.image_id == image.id and not force):
        raise WrongState(
            f'conflict: unable to remove repository reference "{text}" (must force) - container '
            f"{user.id[:12]} is using its referenced image {short}"
        )
    return reply(await _delete(engine, same, whole=True))


@routes.post("/images/prune")
async def prune(request: web.Request) -> web.Response:
    """Other sockets may be about to use any image that has a name, so only those with none go."""
    engine, filters = engine_of(request), filters_of(request)
    if not all(map(lookup.is_true, filters.setdefault("dangling", ["true"]))):
        raise refusal("pruning images that have a name", "the whole cluster shares them; use `docker rmi`")
    used, deleted = {it.record.image_id for it in engine.by_id.values()}, []
    for same, _ in await _matching(engine, filters):
        deleted += [] if same[0].id in used else await _delete(engine, same, whole=True)
    return reply({"ImagesDeleted": deleted or None, "SpaceReclaimed": 0})


async def _delete(engine: Engine, images: Sequence[Image], *, whole: bool) -> list[Message]:
    for image in images:
        await engine.images.delete(image)
        engine.events.add("image", "delete" if whole else "untag", image.id, {"name": image.name})
    return [{"Untagged": it.name} for it in images if it.name] + [{"Deleted": images[0].id}] * whole


async def _matching(engine: Engine, filters: dict[str, list[str]]) -> list[tuple[list[Image], Config]]:
    """Newest first, each under all its names that match."""

    def is_named(image: Image, pattern: str) -> bool:
        names = (image.name, re.sub(r"(:[^/]*|@.*)$", "", image.name))
        return any(fnmatchcase(it, pattern) and it.count("/") == pattern.count("/") for it in names if it)

    async def described(same: list[Image]) -> tuple[list[Image], Config]:
        async with turns:
            return same, await engine.images.config(same[0])

    patterns, by_id, turns = filters.pop("reference", []), defaultdict(list), asyncio.Semaphore(_AT_ONCE)
    tests: lookup.Tests[tuple[list[Image], Config]] = {
        "dangling": lambda it, text: lookup.is_true(text) != any(image.name for image in it[0]),
        "label": lambda it, text: lookup.has_label(it[1].labels, text),
        "label!": lambda it, text: not lookup.has_label(it[1].labels, text),
        "until": lambda it, text: it[0][0].created < times.parse(text),
    }
    matches = lookup.matcher(filters, tests)
    for image in sorted(await engine.images.all(), key=lambda it: -it.created):
        if not patterns or any(is_named(image, pattern) for pattern in patterns):
            by_id[image.id].append(image)
    return list(filter(matches, await asyncio.gather(*map(described, by_id.values()))))


async def _with_progress(
    request: web.Request,
    work: Callable[[Say], Coroutine[Any, Any, list[Message]]],
    shown: Callable[[str], Message],
    early_seconds: float,
) -> web.StreamResponse:
    """An error that comes late is in the stream, in the forms that the various clients read."""
    lines: asyncio.Queue[str | None] = asyncio.Queue()
    working = asyncio.create_task(work(lines.put_nowait))
    working.add_done_callback(lambda _: lines.put_nowait(None))

    async def fill(write: Write) -> None:
        while (text := await lines.get()) is not None:
            if message := shown(text):
                await write(line(message))
        try:
            last = working.result()
        except AenvError as error:
            failed = _STEP_FAILED.search(str(error))
            detail = {"message": str(error), "code": int(failed[1]) if failed else 0}
            last = [{"errorDetail": detail, "error": str(error)}]
        await write(b"".join(map(line, last)))

    try:
        if early_seconds and (await asyncio.wait([working], timeout=early_seconds))[0]:
            working.result()
        return await stream(request, "application/json", fill)
    finally:
        working.cancel()


def _reference(name: str, tag: str) -> Reference:
    """A tag, which may be a digest, replaces any that the name has."""
    given = parse(name)
    return parse(f"{given.registry}/{given.repository}{'@' if ':' in tag else ':'}{tag}") if tag else given


def _tag(text: str) -> Reference:
    if (reference := parse(text)).digest:
        raise InvalidArgument("refusing to create a tag with a digest reference")
    return reference


def _pairs(request: web.Request, name: str) -> dict[str, str]:
    try:
        given = json.loads(request.query.get(name) or "null") or {}
        return {key: str(value) for key, value in given.items() if value is not None}
    except (ValueError, AttributeError, RecursionError):
        raise InvalidArgument(f"{name} is not a JSON object") from None
