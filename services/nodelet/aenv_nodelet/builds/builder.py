"""Taking a build from its base, through its steps, to a published manifest and a warm snapshot.

A Dockerfile makes a base, with no steps after it. E2B's steps are cached in stages. A stage ends with a step
that runs or copies, or with the last step, and its key covers those steps and the disk that they began with:
so a stage that runs again invalidates all after it.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncGenerator, Sequence

from aenv_core import blobs
from aenv_core.errors import AenvError, NoCapacity, Unavailable
from aenv_core.tasks import Tasks
from aenv_core.v1.build_pb2 import BuildFailure, BuildStep
from aenv_core.v1.nodelet_pb2 import BuildOrder, BuildProgress
from aenv_core.v1.sandbox_pb2 import EgressPolicy, Resources
from aenv_core.v1.store_pb2 import Manifest, Startup
from aenv_nodelet.builds import dockerfile, steps
from aenv_nodelet.builds.deps import BuildDeps, is_for_want_of_room
from aenv_nodelet.builds.log import BuildLog
from aenv_nodelet.envd.control import Identity
from aenv_nodelet.guests import capturing
from aenv_nodelet.guests.guest import ENVD_SECONDS
from aenv_nodelet.layers.repository import FORMAT_VERSION
from aenv_nodelet.linux.processes import cores

# Raised when a step comes to mean something else, so that no older result is used.
STEP_VERSION = 1
GATHER_SECONDS = 0.1


class Builder:
    def __init__(self, deps: BuildDeps) -> None:
        self._deps = deps
        self._tasks = Tasks()
        # Unlike most sandboxes, a build uses all the CPU that it gets.
        self._turns = asyncio.Semaphore(max(8, 2 * cores()))

    async def build(self, order: BuildOrder) -> AsyncGenerator[BuildProgress, None]:
        build = _Build(self._deps, order)
        release = self._deps.admit(Resources(cpu_count=order.cpu_count, memory_mib=order.memory_mib))
        task = self._tasks.start(self._run(build, order.timeout_seconds))
        task.add_done_callback(lambda _: release())
        task.add_done_callback(lambda _: build.log.news.set())
        try:
            yield BuildProgress()
            while not task.done():
                await build.log.news.wait()
                await asyncio.wait([task], timeout=GATHER_SECONDS)
                yield BuildProgress(log=build.log.take())
            yield BuildProgress(log=build.log.take())
            if not task.cancelled():
                yield task.result()
        finally:
            task.cancel()

    async def close(self) -> None:
        await self._tasks.cancel()

    async def _run(self, build: "_Build", seconds: int) -> BuildProgress:
        if self._turns.locked():
            build.log.note("Waiting for other builds on this node")
        try:
            async with self._turns, asyncio.timeout(seconds):
                return BuildProgress(manifest=await build.run())
        except (Unavailable, NoCapacity) as error:
            raise Unavailable(str(error)) from None
        except TimeoutError:
            cause = f"the build took more than {seconds} s (scheduler.build_seconds)"
        except (AenvError, OSError) as error:
            cause = str(error)
        if is_for_want_of_room(cause):
            cause += "; for a larger disk, set minFreeDiskMb, which is --free-disk in `aenv build`"
        message = f"{build.log.doing} failed: {cause}" if build.log.doing else cause
        return BuildProgress(failure=BuildFailure(step=build.log.step, message=message))


class _Build:
    def __init__(self, deps: BuildDeps, order: BuildOrder) -> None:
        self._deps = deps
        self._order = order
        self._steps = order.blueprint.steps
        self._workshop: steps.Workshop | None = None
        self.log = BuildLog()

    async def run(self) -> str:
        base = await self._base()
        disk = Manifest(format_version=FORMAT_VERSION, recipe=base.recipe, disk=base.disk)
        disk.recipe.ClearField("startup")
        disk.disk.template_layers = len(disk.disk.layers)
        size = Resources(
            cpu_count=self._order.cpu_count, memory_mib=self._order.memory_mib, disk_mib=disk.disk.size >> 20
        )
        async with contextlib.AsyncExitStack() as stack:
            first = 0
            for end, step in enumerate(self._steps, 1):
                if step.HasField("run") or step.HasField("copy") or end == len(self._steps):
                    disk = await self._stage(disk, range(first, end), size, stack)
                    first = end
            self.log.begin("finalize")
            if self._order.min_free_disk_mib:
                await self._check_room(await self._open(disk, size, stack))
        return await self._finalize(disk, size, base.recipe.startup)

    async def _base(self) -> Manifest:
        blueprint = self._order.blueprint
        if blueprint.HasField("dockerfile"):
            return await dockerfile.build(self._deps, self._order, self.log)
        self.log.note(f"FROM {blueprint.image or blueprint.template}")
        disk_mib = max(self._order.base_disk_mib, self._deps.disk_mib(self._order.min_free_disk_mib))
        if self._order.base_manifest:
            return await self._deps.images.disks.at_least(self._order.base_manifest, disk_mib)
        return await self._deps.image(blueprint.image, self._order, disk_mib, self.log)

    async def _stage(
        self, disk: Manifest, indexes: range, size: Resources, stack: contextlib.AsyncExitStack
    ) -> Manifest:
        repository, stage = self._deps.repository, [self._steps[index] for index in indexes]
        ref = f"steps/{_key(disk, stage)}"
        # Once a guest runs, the disk is a new one, from which nothing can have been built.
        usable = self._workshop is None and not any(step.force for step in stage)
        if usable and (found := await repository.resolve(ref)):
            for index in indexes:
                self._begin(index, " (cached)")
            result = Manifest()
            result.CopyFrom(found)
        else:
            for index in indexes:
                self._begin(index)
                workshop = await self._open(disk, size, stack)
                await workshop.guest.unless_it_ends(workshop.perform(self._steps[index]))
            result, lease = await capturing.capture(workshop.guest, disk_only=True)
            stack.enter_context(lease)
            self._deps.cache.keep(lease.parts)
        # After a hit too, which keeps it from being collected.
        await repository.name(ref, await repository.publish(result))
        return result

    def _begin(self, index: int, remark: str = "") -> None:
        text = steps.describe(self._steps[index])
        self.log.begin(str(index + 1), f"step {index + 1} ({text})")
        self.log.note(f"[{index + 1}/{len(self._steps)}] {text}{remark}")

    async def _open(
        self, disk: Manifest, size: Resources, stack: contextlib.AsyncExitStack
    ) -> steps.Workshop:
        """Boots the build's one guest, when a step first needs it."""
        if self._workshop is None:
            nobody = Identity.nobody()
            guest = await self._deps.boot(disk, size, nobody, EgressPolicy())
            stack.push_async_callback(self._deps.guests.stop, guest)
            self._workshop = steps.Workshop(guest, nobody, self.log, self._read_upload)
        return self._workshop

    async def _check_room(self, workshop: steps.Workshop) -> None:
        async with workshop.guest.deadline(ENVD_SECONDS, "envd did not answer"):
            usage = await workshop.guest.envd.usage()
        free = usage.disk_total - usage.disk_used >> 20
        if free < self._order.min_free_disk_mib:
            raise AenvError(
                f"the steps leave {free} MiB of the disk free, and minFreeDiskMb asks for "
                f"{self._order.min_free_disk_mib}"
            )

    async def _finalize(self, template: Manifest, size: Resources, inherited: Startup) -> str:
        blueprint, recipe = self._order.blueprint, template.recipe
        template.resources.CopyFrom(size)
        template.disk.template_layers = len(template.disk.layers)
        argv = [*recipe.config.entrypoint, *recipe.config.cmd]
        if blueprint.HasField("dockerfile"):
            recipe.runs_command = bool(argv) and not blueprint.dockerfile.manual_start
        if blueprint.start_command or blueprint.ready_command:
            # What is to be ready before a sandbox exists must start before that too.
            recipe.startup.argv[:] = argv if recipe.runs_command and not blueprint.start_command else []
            recipe.runs_command = False
            recipe.startup.command = blueprint.start_command
            recipe.startup.ready_command = blueprint.ready_command
            recipe.startup.user, recipe.startup.workdir = recipe.user or "root", recipe.workdir or "~"
        elif inherited.ByteSize() and not recipe.runs_command:
            recipe.startup.CopyFrom(inherited)
        digest = await self._deps.repository.publish(template)
        self.log.note("Starting the template")
        await self._deps.warm_snapshots.startable(digest, size, self.log.output)
        return digest

    async def _read_upload(self, files_hash: str) -> AsyncGenerator[bytes, None]:
        digest = (await self._deps.upload(files_hash)).digest
        async with contextlib.aclosing(blobs.read(self._deps.store, digest)) as pieces:
            async for data in pieces:
                yield data


def _key(disk: Manifest, stage: Sequence[BuildStep]) -> str:
    facts = [STEP_VERSION, disk.disk.size, [layer.id for layer in disk.disk.layers]]
    facts.append(disk.recipe.SerializeToString(deterministic=True))
    for step in stage:
        unforced = BuildStep()
        unforced.CopyFrom(step)
        unforced.force = False
        facts.append(unforced.SerializeToString(deterministic=True))
    return hashlib.sha256(repr(facts).encode()).hexdigest()
