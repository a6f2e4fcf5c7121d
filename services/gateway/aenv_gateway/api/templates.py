"""Routes for templates, their builds and their tags. Of two that match a path, the earlier wins."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator
from datetime import UTC
from urllib.parse import quote

from starlette.requests import ClientDisconnect

from aenv_core.errors import InvalidArgument, NotFound, Unauthenticated
from aenv_core.ids import same_token
from aenv_core.v1 import scheduler_pb2
from aenv_core.v1 import templates_pb2 as pb
from aenv_gateway.api import template_models as models
from aenv_gateway.api.operations import Call, Operations
from aenv_gateway.errors import HttpError

api = Operations()

LINK_SECONDS = 3600
SILENCE_SECONDS = 60
_FILES = "/templates/{templateID}/files/{hash}"


@api.route("POST", "/v3/templates", 202)
async def create_build(call: Call, body: models.NewBuild) -> models.CreatedBuild:
    """Gives a build its id. Upload its files, and then start it."""
    name = body.name or body.alias or ""
    if body.alias and body.alias not in (name, name.partition(":")[0]):
        raise InvalidArgument("name and alias differ, and a template has one name")
    if name.partition(":")[0] in ("tags", "aliases"):
        raise InvalidArgument(f"cannot name a template {name[:80]}: E2B's routes use that word")
    request = pb.CreateBuildRequest(
        name=name,
        tags=body.tags,
        cpu_count=body.cpu_count or 0,
        memory_mib=body.memory_mb or 0,
        min_free_disk_mib=body.min_free_disk_mb or 0,
        max_cpu_count=body.max_cpu_count or 0,
        max_memory_mib=body.max_memory_mb or 0,
        metadata=body.metadata,
    )
    build = await call.backend.templates.CreateBuild(request, timeout=call.seconds)
    names = [build.template]
    return models.CreatedBuild(
        template_id=build.template, build_id=build.id, names=names, aliases=names, tags=list(build.tags)
    )


@api.route("GET", _FILES, 201)
async def upload_link(call: Call) -> models.Upload:
    """Whether a COPY step's files are there already, and where to send them."""
    files_hash, present = call.path("hash"), True
    try:
        await call.backend.templates.FindFiles(pb.FilesHash(hash=files_hash), timeout=call.seconds)
    except NotFound:
        present = False
    # Behind a proxy that ends TLS, the client must come back through it.
    secure = "https" in (call.request.scope["scheme"], call.request.headers.get("x-forwarded-proto"))
    path = _FILES.format(templateID=quote(call.path("templateID"), safe=""), hash=files_hash)
    expires = int(time.time()) + LINK_SECONDS
    query = f"expires={expires}&signature={_sign(call, expires)}"
    origin = f"{'https' if secure else 'http'}://{call.request.base_url.netloc}"
    return models.Upload(present=present, url=f"{origin}{path}?{query}")


@api.route("PUT", _FILES, 204, keyless=True)
async def upload(call: Call, query: models.Signature) -> None:
    """Takes a tar archive, plain or gzipped, as the body. The URL must be one that GET gave."""
    if not same_token(query.signature, _sign(call, query.expires)) or query.expires < time.time():
        raise Unauthenticated("the upload's URL is wrong, or has expired: ask for a new one")
    broken: Exception | None = None

    async def pieces() -> AsyncIterator[pb.FilesPiece]:
        """gRPC would turn an error here into a cancellation. Ending early makes the scheduler refuse."""
        nonlocal broken
        yield pb.FilesPiece(hash=call.path("hash"))
        chunks = call.request.stream()
        try:
            while True:
                async with asyncio.timeout(SILENCE_SECONDS):
                    chunk = await anext(chunks)
                yield pb.FilesPiece(data=chunk, last=not chunk)
        except StopAsyncIteration:
            return
        except ClientDisconnect as error:
            broken = error
        except TimeoutError:
            message = f"the upload stood still for {SILENCE_SECONDS} s"
            broken = HttpError(408, message, headers={"connection": "close"})

    try:
        await call.backend.templates.PutFiles(pieces())
    except InvalidArgument as error:
        raise broken or error from None


def _sign(call: Call, expires: int) -> str:
    return hmac.digest(
        call.backend.api_key.encode(), f"upload {expires} {call.path('hash')}".encode(), "sha256"
    ).hex()


@api.route("POST", "/v2/templates/{templateID}/builds/{buildID}", 202)
async def start_build(call: Call, body: models.Blueprint) -> None:
    """Starts a build, and returns at once."""
    request = pb.StartBuildRequest(build_id=call.path("buildID"), blueprint=body.blueprint())
    await call.backend.templates.StartBuild(request, timeout=call.seconds)


@api.route("GET", "/templates/{templateID}/builds/{buildID}/status", 200)
async def build_status(call: Call, query: models.LogFilter) -> models.BuildStatus:
    """A build's state, and a page of its log."""
    request = pb.GetBuildRequest(
        build_id=call.path("buildID"),
        log_offset=query.logs_offset,
        log_limit=query.limit,
        log_levels={"warn": ["warn", "error"], "error": ["error"]}.get(query.level),
    )
    return models.BuildStatus.of(await call.backend.templates.GetBuild(request, timeout=call.seconds))


@api.route("GET", "/templates/aliases/{templateID}", 200)
async def alias(call: Call) -> models.Alias:
    """Whether a template or snapshot has this name, and the tag if one is given."""
    try:
        return models.Alias(template_id=(await _get(call)).name)
    except NotFound as missing:
        try:
            snapshot = await call.scheduler.GetSnapshot(_as_snapshot(call), timeout=call.seconds)
        except NotFound:
            raise missing from None
        return models.Alias(template_id=snapshot.id)


@api.route("GET", "/templates/{templateID}/builds", 200)
async def list_builds(call: Call, query: models.BuildFilter) -> list[models.Build]:
    """One page of the builds that have a tag or are under a week old, newest first."""
    request = pb.ListBuildsRequest(
        template=call.path("templateID"),
        states=[models.STATES[status] for status in query.statuses],
        tags=query.tags,
        page_size=query.limit,
        page_token=query.next_token,
    )
    page = await call.backend.templates.ListBuilds(request, timeout=call.seconds)
    call.more_at(page.next_page_token)
    return [models.Build.of(build) for build in page.builds]


@api.route("GET", "/v2/templates", 200)
async def list_page(call: Call, query: models.TemplateFilter) -> list[models.Template]:
    """One page of templates, by name. The header X-Next-Token says that there are more."""
    request = pb.ListTemplatesRequest(
        page_size=query.limit, page_token=query.next_token, namespace=query.namespace
    )
    page = await call.backend.templates.ListTemplates(request, timeout=call.seconds)
    call.more_at(page.next_page_token)
    return [models.Template.of(template) for template in page.templates]


@api.route("GET", "/templates", 200)
async def list_all(call: Call) -> list[models.Template]:
    """Every template, by name."""
    request, found = pb.ListTemplatesRequest(), list[models.Template]()
    while True:
        page = await call.backend.templates.ListTemplates(request, timeout=call.seconds)
        found += map(models.Template.of, page.templates)
        if not page.next_page_token:
            return found
        request.page_token = page.next_page_token


@api.route("GET", "/v2/templates/{templateID}", 200)
async def get(call: Call) -> models.Template:
    """A template that has a ready build."""
    return models.Template.of(await _get(call))


@api.route("GET", "/templates/{templateID}/config", 200)
async def config(call: Call) -> models.Config:
    """How commands run in a template or snapshot, and what its image or Dockerfile configured."""
    name = pb.TemplateName(name=call.path("templateID"))
    return models.Config.of(await call.backend.templates.GetTemplateConfig(name, timeout=call.seconds))


@api.route("GET", "/templates/{templateID}/tags", 200)
async def list_tags(call: Call) -> list[models.Tag]:
    """A template's tags, each with the build that it points at."""
    return [
        models.Tag(tag=tag.name, build_id=tag.build.id, created_at=tag.assigned_at.ToDatetime(UTC))
        for tag in (await _get(call)).tags
    ]


@api.route("POST", "/templates/tags", 201)
async def assign_tags(call: Call, body: models.TagsToAssign) -> models.AssignedTags:
    """Points tags at the build that the target names."""
    request = pb.TagsRequest(name=body.target, tags=body.tags)
    build = await call.backend.templates.AssignTags(request, timeout=call.seconds)
    return models.AssignedTags(build_id=build.id, tags=list(build.tags))


@api.route("DELETE", "/templates/tags", 204)
async def remove_tags(call: Call, body: models.TagsToRemove) -> None:
    """Removes tags. A template with none left is gone."""
    request = pb.TagsRequest(name=body.name, tags=body.tags)
    await call.backend.templates.RemoveTags(request, timeout=call.seconds)


@api.route("DELETE", "/templates/{templateID}", 204)
async def delete(call: Call) -> None:
    """Deletes a template and stops its builds, or deletes a snapshot. No sandbox is affected."""
    try:
        await call.scheduler.DeleteSnapshot(_as_snapshot(call), timeout=call.seconds)
    except NotFound:
        name = pb.TemplateName(name=call.path("templateID"))
        await call.backend.templates.DeleteTemplate(name, timeout=call.seconds)


async def _get(call: Call) -> pb.Template:
    name = pb.TemplateName(name=call.path("templateID"))
    return await call.backend.templates.GetTemplate(name, timeout=call.seconds)


def _as_snapshot(call: Call) -> scheduler_pb2.SnapshotName:
    return scheduler_pb2.SnapshotName(name=call.path("templateID"))
