"""The Templates service of templates.proto."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from functools import partial

from google.protobuf.empty_pb2 import Empty

from aenv_core.errors import InvalidArgument, NotFound
from aenv_core.tasks import Tasks
from aenv_core.v1 import templates_pb2 as pb
from aenv_core.v1.nodelet_pb2 import BuildOrder
from aenv_core.v1.sandbox_pb2 import Resources, SandboxSpec
from aenv_core.v1.store_pb2 import Digest
from aenv_core.v1.templates_pb2_grpc import TemplatesServicer
from aenv_scheduler import limits, names
from aenv_scheduler.builds import catalog, inputs
from aenv_scheduler.builds.runs import Runs
from aenv_scheduler.checkpoints import resolve_in_store
from aenv_scheduler.db import builds
from aenv_scheduler.dependencies import Dependencies


class TemplatesService(TemplatesServicer):
    def __init__(self, deps: Dependencies, runs: Runs, tasks: Tasks, build_seconds: int) -> None:
        self._deps = deps
        self._runs = runs
        self._finish = tasks.finish
        self._build_seconds = build_seconds

    async def CreateBuild(self, request: pb.CreateBuildRequest, context: object) -> pb.Build:
        name = names.parse(request.name)
        tags = [name.tag, *request.tags] if name.tag else request.tags or [names.DEFAULT_TAG]
        build = pb.Build(
            id=str(uuid.uuid4()),
            template=name.name,
            tags=names.parse_tags(name.name, tags),
            resources=Resources(cpu_count=request.cpu_count, memory_mib=request.memory_mib),
            min_free_disk_mib=request.min_free_disk_mib,
            max_cpu_count=request.max_cpu_count,
            max_memory_mib=request.max_memory_mib,
            metadata=request.metadata,
            state=pb.BUILD_STATE_WAITING,
        )
        limits.check_labels(request.metadata)
        build.created_at.GetCurrentTime()
        for size in (build.resources, catalog.largest_size(build)):
            limits.check_spec(SandboxSpec(resources=size))
        await catalog.check_free(self._deps, name)
        await self._deps.database.write(partial(builds.add, build=build))
        return build

    async def FindFiles(self, request: pb.FilesHash, context: object) -> Empty:
        await inputs.renew_upload(self._deps, request.hash)
        return Empty()

    async def PutFiles(self, request_iterator: AsyncIterator[pb.FilesPiece], context: object) -> Empty:
        await inputs.put_upload(self._deps, request_iterator)
        return Empty()

    async def StartBuild(self, request: pb.StartBuildRequest, context: object) -> Empty:
        deps, blueprint = self._deps, request.blueprint
        await asyncio.to_thread(inputs.check_blueprint, blueprint)
        build = await deps.database.read(partial(builds.get, build_id=_checked(request.build_id)))
        for files_hash in inputs.upload_hashes(blueprint):
            await inputs.renew_upload(deps, files_hash)
        base = await resolve_in_store(deps, blueprint.template) if blueprint.template else None
        usual = base.info if base else deps.templates.default
        order = BuildOrder(
            blueprint=blueprint,
            base_manifest=base.manifest if base else "",
            base_disk_mib=base.info.disk_mib if base else 0,
            cpu_count=build.resources.cpu_count or usual.cpu_count,
            memory_mib=build.resources.memory_mib or usual.memory_mib,
            min_free_disk_mib=build.min_free_disk_mib,
            timeout_seconds=self._build_seconds,
        )
        size = Resources(cpu_count=order.cpu_count, memory_mib=order.memory_mib)
        limits.check_within(size, catalog.largest_size(build), f"build {build.template}")
        await self._finish(self._runs.start(build.id, order))
        return Empty()

    async def GetBuild(self, request: pb.GetBuildRequest, context: object) -> pb.GetBuildResponse:
        _checked(request.build_id)
        limits.page_size(request.log_limit)
        if not set(request.log_levels) <= {"info", "warn", "error"}:
            raise InvalidArgument("a build's log has only the levels info, warn and error")
        return await self._deps.database.read(partial(builds.with_log, request=request))

    async def ListBuilds(self, request: pb.ListBuildsRequest, context: object) -> pb.ListBuildsResponse:
        return await catalog.builds_page(self._deps, request)

    async def GetTemplate(self, request: pb.TemplateName, context: object) -> pb.Template:
        return await catalog.get(self._deps, request.name)

    async def GetTemplateConfig(self, request: pb.TemplateName, context: object) -> pb.TemplateConfig:
        deps = self._deps
        digest = Digest(digest=(await resolve_in_store(deps, request.name)).manifest)
        recipe = (await deps.store.GetManifest(digest, timeout=deps.timeouts.lookup)).recipe
        return pb.TemplateConfig(
            env=recipe.env, user=recipe.user or "root", workdir=recipe.workdir, image=recipe.config
        )

    async def ListTemplates(
        self, request: pb.ListTemplatesRequest, context: object
    ) -> pb.ListTemplatesResponse:
        return await catalog.page(self._deps, request)

    async def DeleteTemplate(self, request: pb.TemplateName, context: object) -> Empty:
        await self._finish(catalog.delete(self._deps, request.name))
        return Empty()

    async def AssignTags(self, request: pb.TagsRequest, context: object) -> pb.Build:
        return await self._finish(catalog.assign_tags(self._deps, request.name, request.tags))

    async def RemoveTags(self, request: pb.TagsRequest, context: object) -> Empty:
        await self._finish(catalog.remove_tags(self._deps, request.name, request.tags))
        return Empty()


def _checked(build_id: str) -> str:
    if not names.is_build_id(build_id):
        raise NotFound(f"the build {build_id[:64]!r} was not found: a build's id is a UUID")
    return build_id
