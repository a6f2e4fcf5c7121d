"""Warm snapshots: a template booted once for each runtime and size, so that every create is a restore."""

import asyncio
import hashlib
from collections.abc import Callable

import structlog

from aenv_core.errors import AenvError
from aenv_core.ids import new_token
from aenv_core.tasks import Tasks
from aenv_core.v1.sandbox_pb2 import EgressPolicy, Resources
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.guests import rehearsal
from aenv_nodelet.guests.envd import Identity
from aenv_nodelet.guests.host import Host
from aenv_nodelet.guests.startup import start_up
from aenv_nodelet.runtimes.interface import LazyMachine
from aenv_nodelet.storage.cache import Cache, Lease
from aenv_nodelet.storage.repository import Repository

log = structlog.get_logger()

MAX_REMEMBERED = 4096
RETRY_SECONDS = 5
# Then the store is asked again: another node's may have won the ref, and what no ref names is collected.
REMEMBER_SECONDS = 30


class Templates:
    def __init__(self, host: Host, repository: Repository, cache: Cache, boot_recipe: str) -> None:
        """`boot_recipe` changes with anything else that makes a boot come out differently."""
        self._host = host
        self._repository = repository
        self._cache = cache
        self._boot_recipe = boot_recipe
        self._tasks = Tasks()
        # By ref, least lately used first.
        self._warm: dict[str, asyncio.Task[Manifest]] = {}

    async def startable(
        self, digest: str, resources: Resources, say: Callable[[str], object] = lambda _: None
    ) -> Manifest:
        """The manifest itself if it holds a machine, or else its warm snapshot. The result is shared.

        `say` is given the start command's output, if this call makes the snapshot.
        """
        manifest = await self._repository.manifest(digest)
        if not manifest.HasField("machine"):
            ref = self._ref(digest, resources)
            task = self._warm.pop(ref, None)
            if task is None or (task.done() and task.exception()):
                task = self._tasks.start(self._find_or_make(ref, manifest, resources, say))
            self._warm[ref] = task
            if len(self._warm) > MAX_REMEMBERED:
                del self._warm[next(iter(self._warm))]
            manifest = await asyncio.shield(task)
            self._host.standby.expect(manifest)
        self._cache.keep(self._cache.parts(manifest))
        return manifest

    async def close(self) -> None:
        await self._tasks.cancel()

    def _forget_soon(self, ref: str) -> None:
        asyncio.get_running_loop().call_later(REMEMBER_SECONDS, self._warm.pop, ref, None)

    def _ref(self, digest: str, resources: Resources) -> str:
        runtime = self._host.runtime
        facts = (runtime.version, runtime.cpu, self._repository.tools.digest, self._boot_recipe)
        key = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        size = f"{resources.cpu_count}-{resources.memory_mib}"
        return f"warm/{digest.removeprefix('sha256:')}/{runtime.name}-{size}-{key}"

    async def _find_or_make(
        self, ref: str, template: Manifest, resources: Resources, say: Callable[[str], object]
    ) -> Manifest:
        if found := await self._repository.resolve(ref):
            self._forget_soon(ref)
            return found
        source = Manifest()
        source.CopyFrom(template)
        source.disk.template_layers = source.disk.template_layers or len(source.disk.layers)
        nobody = Identity(sandbox_id="", template_id="", access_token=new_token())
        # A start command reaches what a build's steps do.
        egress = EgressPolicy(deny_all=not source.recipe.HasField("startup"))
        guest = await self._host.start(source, resources, nobody, egress)
        lazy = isinstance(guest.machine, LazyMachine)
        try:
            await start_up(guest, nobody.access_token, say)
            if lazy:
                await rehearsal.rehearse(guest, nobody.access_token, rehearsal.WITHOUT_EFFECTS)
            warm, lease = await guest.capture(disk_only=False, commit=lambda _: None)
        finally:
            await self._host.stop(guest)
        try:
            if lazy:
                await self._record_working_set(warm, nobody)
        except BaseException:
            lease.release()
            raise
        warm.machine.memory.template_layers = len(warm.machine.memory.layers)
        self._tasks.spawn(self._publish(ref, warm, lease))
        log.info("template warmed", ref=ref)
        return warm

    async def _record_working_set(self, warm: Manifest, nobody: Identity) -> None:
        """From a clone that is thrown away after its first command."""
        clone = await self._host.start(warm, warm.resources, nobody, EgressPolicy(deny_all=True))
        try:
            await rehearsal.rehearse(clone, nobody.access_token, rehearsal.AS_THE_SDK_DOES)
            assert isinstance(clone.machine, LazyMachine)
            await clone.machine.record_working_set(self._cache.state(warm.machine.id))
        finally:
            await self._host.stop(clone)

    async def _publish(self, ref: str, warm: Manifest, lease: Lease) -> None:
        with lease:
            while True:
                try:
                    await self._repository.name(ref, await self._repository.publish(warm), if_absent=True)
                    self._forget_soon(ref)
                    return
                except AenvError as error:
                    log.warning("cannot publish a warm snapshot", ref=ref, error=str(error))
                    await asyncio.sleep(RETRY_SECONDS)
