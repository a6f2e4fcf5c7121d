"""Templates and their tags. They are refs in the store, so they outlive the database.

templates/<name>:<tag>   a tag, labelled with its build; snapshots' names are here too
builds/<name>:<id>       a ready build, which the store drops after a week
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from functools import partial

from sqlalchemy import Connection

from aenv_core.errors import AlreadyExists, InvalidArgument, NotFound
from aenv_core.v1 import templates_pb2 as pb
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_core.v1.store_pb2 import PutRefRequest, Ref, RefName
from aenv_scheduler import limits, names
from aenv_scheduler.db import builds
from aenv_scheduler.parts import Parts
from aenv_scheduler.templates import Shape, Template, build_id

_POLL_SECONDS = 0.2
# The builds that a create looks through for one to wait for.
_RECENT = 100


def resources(shape: Shape) -> Resources:
    return Resources(cpu_count=shape.cpu_count, memory_mib=shape.memory_mib, disk_mib=shape.disk_mib)


async def check_free(parts: Parts, name: names.Name) -> None:
    if name.is_snapshot_id:
        raise InvalidArgument(f"cannot name a template {name.name}: that has the form of a snapshot's id")
    if any(map(_is_snapshot, await parts.templates.tagged(name.name))):
        raise AlreadyExists(f"cannot name a template {name.name}: a snapshot has that name")


async def publish(parts: Parts, build: pb.Build, manifest: str) -> None:
    """Of two builds for one tag, the one that was asked for later has it, whichever ends first."""
    asked = build.created_at.ToNanoseconds()
    labels = {"template_id": build.template, "build_id": build.id, "built": str(asked), "asked": str(asked)}
    await check_free(parts, names.Name(build.template, ""))
    await _put(parts, Ref(name=f"builds/{build.template}:{build.id}", manifest=manifest, labels=labels))
    for tag in build.tags:
        place = names.Name(build.template, tag).ref
        holder = await parts.templates.find(place)
        if holder is None or int(holder.labels.get("asked", "0")) <= asked:
            await _put(parts, Ref(name=place, manifest=manifest, labels=labels))


async def resolve_when_built(parts: Parts, text: str, hung_up: asyncio.Event) -> Template:
    """What a name stands for. If that is nothing yet, waits for a build that would give it a meaning."""
    with contextlib.suppress(NotFound):
        return await parts.templates.resolve(text)
    name = names.parse(text)
    while True:
        recent = await parts.database.read(partial(builds.of_template, template=name.name, limit=_RECENT))
        recent = [build for build in recent if (name.tag or names.DEFAULT_TAG) in (*build.tags, build.id)]
        try:
            return await parts.templates.resolve(text)
        except NotFound as error:
            if hung_up.is_set() or not any(_is_under_way(build, parts.timing.call) for build in recent):
                if recent and recent[0].state == pb.BUILD_STATE_FAILED:
                    raise NotFound(f"{error}, as its build failed: {recent[0].failure.message}") from None
                raise
        await asyncio.sleep(_POLL_SECONDS)


async def get(parts: Parts, text: str) -> pb.Template:
    name = names.parse(text)
    if name.tag:
        await _target(parts, text)
    if not (refs := await _tags(parts, name.name)):
        raise _not_found(text)
    return await _describe(parts, refs)


async def page(parts: Parts, request: pb.ListTemplatesRequest) -> pb.ListTemplatesResponse:
    size = limits.page_size(request.page_size)
    response = pb.ListTemplatesResponse()
    found: list[list[Ref]] = []
    async for refs in _by_template(parts, names.parse(request.page_token).name if request.page_token else ""):
        if len(found) == size:
            response.next_page_token = _name(found[-1][0]).name
            break
        found.append(refs)
    response.templates.extend(await asyncio.gather(*(_describe(parts, refs) for refs in found)))
    return response


async def builds_page(parts: Parts, request: pb.ListBuildsRequest) -> pb.ListBuildsResponse:
    size, name = limits.page_size(request.page_size), _untagged(request.template)
    known = {b.id: b for b in await parts.database.read(partial(builds.of_template, template=name))}
    for build in known.values():
        del build.tags[:]
    for ref in await _tags(parts, name):
        known.setdefault(build_id(ref), await _build(parts, ref)).tags.append(_name(ref).tag)
    if not known:
        raise _not_found(name)

    def place(build: pb.Build) -> str:
        return f"{build.created_at.ToNanoseconds():020}-{build.id}"

    found = [
        build
        for build in sorted(known.values(), key=place, reverse=True)
        if (not request.page_token or place(build) < request.page_token)
        and (not request.states or build.state in request.states)
        and (not request.tags or set(build.tags) & set(request.tags))
    ]
    return pb.ListBuildsResponse(
        builds=found[:size], next_page_token=place(found[size - 1]) if len(found) > size else ""
    )


async def delete(parts: Parts, text: str) -> None:
    name = names.parse(text)
    if name.tag:
        await remove_tags(parts, name.name, [name.tag])
        return
    had_builds = await parts.database.write(partial(builds.remove_template, template=name.name))
    await _remove(parts, [ref async for ref in parts.templates.walk("builds/", f"{name.name}:")])
    if not await _remove(parts, await _tags(parts, name.name)) and not had_builds:
        raise _not_found(text)


async def assign_tags(parts: Parts, text: str, tags: Sequence[str]) -> pb.Build:
    name, target = names.parse(text), await _target(parts, text)
    build = await _build(parts, target)
    labels = {"template_id": name.name, "build_id": build.id, "built": str(build.created_at.ToNanoseconds())}
    build.tags.extend(names.parse_tags(name.name, tags))
    for tag in build.tags:
        place = names.Name(name.name, tag).ref
        await _put(
            parts, Ref(name=place, manifest=target.manifest, labels=labels | {"asked": str(time.time_ns())})
        )
    return build


async def remove_tags(parts: Parts, text: str, tags: Sequence[str]) -> None:
    name = _untagged(text)
    wanted = names.parse_tags(name, tags)
    if not await _remove(parts, [ref for ref in await _tags(parts, name) if _name(ref).tag in wanted]):
        raise _not_found(f"{name}:{wanted[0]}")


def _is_under_way(build: pb.Build, patience: float) -> bool:
    """A client may have died between asking for a build and starting it."""
    fresh = time.time() - build.created_at.seconds < patience
    return build.state == pb.BUILD_STATE_BUILDING or (build.state == pb.BUILD_STATE_WAITING and fresh)


async def _target(parts: Parts, text: str) -> Ref:
    if (ref := await parts.templates.ref(names.parse(text))) is None or _is_snapshot(ref):
        raise _not_found(text)
    return ref


async def _tags(parts: Parts, name: str) -> list[Ref]:
    return [ref for ref in await parts.templates.tagged(name) if not _is_snapshot(ref)]


async def _by_template(parts: Parts, after: str) -> AsyncIterator[list[Ref]]:
    group: list[Ref] = []
    async for ref in parts.templates.walk("templates/", after=after and f"{after}:"):
        if group and _name(ref).name != _name(group[0]).name:
            yield group
            group = []
        if not _is_snapshot(ref) and _name(ref).name != after:
            group.append(ref)
    if group:
        yield group


async def _describe(parts: Parts, refs: list[Ref]) -> pb.Template:
    template = pb.Template(name=_name(refs[0]).name)
    for ref in refs:
        template.tags.add(name=_name(ref).tag, build=await _build(parts, ref), assigned_at=ref.created_at)
    tagged = {tag.build.id for tag in template.tags}

    def look(connection: Connection) -> tuple[int, list[pb.Build]]:
        return builds.count(connection, template.name, tagged), builds.of_template(
            connection, template.name, 1
        )

    untagged, newest = await parts.database.read(look)
    template.build_count = len(tagged) + untagged
    template.latest_state = newest[0].state if newest else pb.BUILD_STATE_READY
    return template


async def _build(parts: Parts, ref: Ref) -> pb.Build:
    size = resources(await parts.templates.shape(ref.manifest))
    build = pb.Build(id=build_id(ref), template=_name(ref).name, resources=size, state=pb.BUILD_STATE_READY)
    build.created_at.FromNanoseconds(int(ref.labels.get("built") or ref.created_at.ToNanoseconds()))
    return build


async def _put(parts: Parts, ref: Ref) -> None:
    await parts.store.PutRef(PutRefRequest(ref=ref), timeout=parts.timing.call)


async def _remove(parts: Parts, refs: Iterable[Ref]) -> bool:
    removed = False
    for ref in refs:
        with contextlib.suppress(NotFound):
            await parts.store.DeleteRef(RefName(name=ref.name), timeout=parts.timing.call)
            removed = True
    return removed


def _untagged(text: str) -> str:
    if (name := names.parse(text)).tag:
        raise InvalidArgument(f"{text} has a tag: expected a template's name alone")
    return name.name


def _name(ref: Ref) -> names.Name:
    name, _, tag = ref.name.partition("/")[2].partition(":")
    return names.Name(name, tag)


def _is_snapshot(ref: Ref) -> bool:
    return names.is_snapshot_id(ref.labels.get("template_id", ""))


def _not_found(text: str) -> NotFound:
    return NotFound(f"the template {text} was not found")
