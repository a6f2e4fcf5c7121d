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
from aenv_scheduler import limits, names, snapshot_refs
from aenv_scheduler.db import builds, checkpoints
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.snapshot_refs import is_snapshot
from aenv_scheduler.templates import ManifestInfo, Template, build_id

_POLL_SECONDS = 0.2
# The builds that a create looks through for one to wait for.
_RECENT = 100


def resources(info: ManifestInfo) -> Resources:
    return Resources(cpu_count=info.cpu_count, memory_mib=info.memory_mib, disk_mib=info.disk_mib)


def largest_size(build: pb.Build) -> Resources:
    return Resources(cpu_count=build.max_cpu_count, memory_mib=build.max_memory_mib)


async def check_size(deps: Dependencies, text: str, template: Template, asked: Resources) -> None:
    """A template's own size is within its largest, so only a larger sandbox costs a look-up."""
    grows = asked.cpu_count > template.info.cpu_count or asked.memory_mib > template.info.memory_mib
    if grows and not template.node_id and (ref := await deps.templates.ref(names.parse(text))):
        limits.check_within(asked, largest_size(await _build(deps, ref)), f"start {text}")


async def check_free(deps: Dependencies, name: names.Name) -> None:
    if name.is_snapshot_id:
        raise InvalidArgument(f"cannot name a template {name.name}: that has the form of a snapshot's id")
    if any(map(is_snapshot, await deps.templates.tagged(name.name))):
        raise AlreadyExists(f"cannot name a template {name.name}: a snapshot has that name")


async def publish(deps: Dependencies, build: pb.Build, manifest: str) -> None:
    """Of two builds for one tag, the later request gets the tag, whichever build ends first."""
    asked = build.created_at.ToNanoseconds()
    labels = _labels(build, asked)
    await check_free(deps, names.Name(build.template, ""))
    await _put(deps, Ref(name=f"builds/{build.template}:{build.id}", manifest=manifest, labels=labels))
    for tag in build.tags:
        place = names.Name(build.template, tag).ref
        holder = await deps.templates.find(place)
        if holder is None or int(holder.labels.get("asked", "0")) <= asked:
            await _put(deps, Ref(name=place, manifest=manifest, labels=labels))
            # From a checkpoint that was lost.
            await deps.database.write(partial(checkpoints.take_name, name=f"{build.template}:{tag}"))


async def resolve_when_built(deps: Dependencies, text: str, hung_up: asyncio.Event) -> Template:
    """The template of a name. If there is none yet, waits for a build of that name to end."""
    with contextlib.suppress(NotFound):
        return await deps.templates.resolve(text)
    name = names.parse(text)
    while True:
        recent = await deps.database.read(partial(builds.of_template, template=name.name, limit=_RECENT))
        recent = [build for build in recent if (name.tag or names.DEFAULT_TAG) in (*build.tags, build.id)]
        try:
            return await deps.templates.resolve(text)
        except NotFound as error:
            if hung_up.is_set() or not any(_is_under_way(build, deps.timeouts.call) for build in recent):
                if recent and recent[0].state == pb.BUILD_STATE_FAILED:
                    raise NotFound(f"{error}, as its build failed: {recent[0].failure.message}") from None
                raise
        await asyncio.sleep(_POLL_SECONDS)


async def get(deps: Dependencies, text: str) -> pb.Template:
    name = names.parse(text)
    if name.tag:
        await _target(deps, text)
    if not (refs := await _tags(deps, name.name)):
        raise _not_found(text)
    return await _describe(deps, refs)


async def page(deps: Dependencies, request: pb.ListTemplatesRequest) -> pb.ListTemplatesResponse:
    size = limits.page_size(request.page_size)
    response = pb.ListTemplatesResponse()
    found: list[list[Ref]] = []
    after = names.parse(request.page_token).name if request.page_token else ""
    stem = request.namespace and names.parse(f"{request.namespace}/-").name.removesuffix("-")
    async for refs in _by_template(deps, stem, after):
        if len(found) == size:
            response.next_page_token = _name(found[-1][0]).name
            break
        found.append(refs)
    response.templates.extend(await asyncio.gather(*(_describe(deps, refs) for refs in found)))
    return response


async def builds_page(deps: Dependencies, request: pb.ListBuildsRequest) -> pb.ListBuildsResponse:
    size, name = limits.page_size(request.page_size), _untagged(request.template)
    known = {b.id: b for b in await deps.database.read(partial(builds.of_template, template=name))}
    for build in known.values():
        del build.tags[:]
    for ref in await _tags(deps, name):
        build = known.setdefault(build_id(ref), await _build(deps, ref))
        build.tags.append(_name(ref).tag)
        build.digest = ref.manifest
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


async def delete(deps: Dependencies, text: str) -> None:
    name = names.parse(text)
    if name.tag:
        await remove_tags(deps, name.name, [name.tag])
        return
    had_builds = await deps.database.write(partial(builds.remove_template, template=name.name))
    await _remove(deps, [ref async for ref in deps.templates.walk("builds/", f"{name.name}:")])
    if not await _remove(deps, await _tags(deps, name.name)) and not had_builds:
        raise _not_found(text)


async def assign_tags(deps: Dependencies, text: str, tags: Sequence[str]) -> pb.Build:
    name, target = names.parse(text), await _target(deps, text)
    build = await _build(deps, target)
    build.tags.extend(names.parse_tags(name.name, tags))
    for tag in build.tags:
        place = names.Name(name.name, tag).ref
        await _put(deps, Ref(name=place, manifest=target.manifest, labels=_labels(build, time.time_ns())))
    return build


async def remove_tags(deps: Dependencies, text: str, tags: Sequence[str]) -> None:
    name = _untagged(text)
    wanted = names.parse_tags(name, tags)
    if not await _remove(deps, [ref for ref in await _tags(deps, name) if _name(ref).tag in wanted]):
        raise _not_found(f"{name}:{wanted[0]}")


def _is_under_way(build: pb.Build, patience: float) -> bool:
    """A client may have died between asking for a build and starting it."""
    fresh = time.time() - build.created_at.seconds < patience
    return build.state == pb.BUILD_STATE_BUILDING or (build.state == pb.BUILD_STATE_WAITING and fresh)


async def _target(deps: Dependencies, text: str) -> Ref:
    if (ref := await deps.templates.ref(names.parse(text))) is None or is_snapshot(ref):
        raise _not_found(text)
    return ref


async def _tags(deps: Dependencies, name: str) -> list[Ref]:
    return [ref for ref in await deps.templates.tagged(name) if not is_snapshot(ref)]


async def _by_template(deps: Dependencies, stem: str, after: str) -> AsyncIterator[list[Ref]]:
    group: list[Ref] = []
    async for ref in deps.templates.walk("templates/", stem, after=after and f"{after}:"):
        if group and _name(ref).name != _name(group[0]).name:
            yield group
            group = []
        if not is_snapshot(ref) and _name(ref).name != after:
            group.append(ref)
    if group:
        yield group


async def _describe(deps: Dependencies, refs: list[Ref]) -> pb.Template:
    template = pb.Template(name=_name(refs[0]).name)
    for ref in refs:
        template.tags.add(name=_name(ref).tag, build=await _build(deps, ref), assigned_at=ref.created_at)
    tagged = {tag.build.id for tag in template.tags}

    def look(connection: Connection) -> tuple[int, list[pb.Build]]:
        return builds.count(connection, template.name, tagged), builds.of_template(
            connection, template.name, 1
        )

    untagged, newest = await deps.database.read(look)
    template.build_count = len(tagged) + untagged
    template.latest_state = newest[0].state if newest else pb.BUILD_STATE_READY
    return template


async def _build(deps: Dependencies, ref: Ref) -> pb.Build:
    size = resources(await deps.templates.info_of(ref))
    build = pb.Build(id=build_id(ref), template=_name(ref).name, resources=size, state=pb.BUILD_STATE_READY)
    build.created_at.FromNanoseconds(int(ref.labels.get("built") or ref.created_at.ToNanoseconds()))
    build.max_cpu_count = int(ref.labels.get("max_cpu_count", "0"))
    build.max_memory_mib = int(ref.labels.get("max_memory_mib", "0"))
    build.digest = ref.manifest
    build.metadata.update(snapshot_refs.metadata_of(ref))
    return build


def _labels(build: pb.Build, asked_ns: int) -> dict[str, str]:
    return {
        "template_id": build.template,
        "build_id": build.id,
        "built": str(build.created_at.ToNanoseconds()),
        "asked": str(asked_ns),
        "max_cpu_count": str(build.max_cpu_count),
        "max_memory_mib": str(build.max_memory_mib),
        **snapshot_refs.labels_of(build.metadata),
    }


async def _put(deps: Dependencies, ref: Ref) -> None:
    await deps.store.PutRef(PutRefRequest(ref=ref), timeout=deps.timeouts.call)


async def _remove(deps: Dependencies, refs: Iterable[Ref]) -> bool:
    removed = False
    for ref in refs:
        with contextlib.suppress(NotFound):
            await deps.store.DeleteRef(RefName(name=ref.name), timeout=deps.timeouts.call)
            removed = True
    return removed


def _untagged(text: str) -> str:
    if (name := names.parse(text)).tag:
        raise InvalidArgument(f"{text} has a tag: expected a template's name alone")
    return name.name


def _name(ref: Ref) -> names.Name:
    name, _, tag = ref.name.partition("/")[2].partition(":")
    return names.Name(name, tag)


def _not_found(text: str) -> NotFound:
    return NotFound(f"the template {text} was not found")
