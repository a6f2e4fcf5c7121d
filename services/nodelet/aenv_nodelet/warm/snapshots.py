"""Warm snapshots: a template booted once for each runtime and size, so that every create is a restore.

Nodes whose CPUs differ only in features share one ref. A node that lacks a feature of the snapshot there uses
a second ref, which is named for its own features.
"""

import functools
import hashlib
from collections.abc import Callable

import structlog
from cachetools import TTLCache

from aenv_core.errors import AenvError
from aenv_core.runtimes import runtime_of
from aenv_core.tasks import SingleFlight, Tasks
from aenv_core.v1.sandbox_pb2 import EgressPolicy, Resources
from aenv_core.v1.store_pb2 import Manifest
from aenv_nodelet.devices.growth import GrownDisks
from aenv_nodelet.envd import commands
from aenv_nodelet.envd.control import Identity
from aenv_nodelet.guests import capturing
from aenv_nodelet.guests.guest import Guest
from aenv_nodelet.guests.lifecycle import Guests
from aenv_nodelet.guests.startup import start_up
from aenv_nodelet.layers.cache import Cache, Lease
from aenv_nodelet.layers.repository import Repository
from aenv_nodelet.runtimes.interface import LazyMachine
from aenv_nodelet.warm.pool import WarmPool

log = structlog.get_logger()

MAX_REMEMBERED = 4096
# Then the store is asked again: another node's may have won the ref, and what no ref names is collected.
REMEMBER_SECONDS = 30
COMMAND_SECONDS = 10
# Only brings the shell into the guest's page cache: what a profile does must not become the template's.
WITHOUT_EFFECTS = ["--noprofile", "--norc", "-c", "true"]
AS_THE_SDK_DOES = ["-l", "-c", "true"]


class WarmSnapshots:
    def __init__(
        self,
        guests: Guests,
        pool: WarmPool,
        disks: GrownDisks,
        repository: Repository,
        cache: Cache,
        boot_recipe: str,
    ) -> None:
        """`boot_recipe` changes with anything else that makes a boot come out differently."""
        self._guests = guests
        self._pool = pool
        self._disks = disks
        self._repository = repository
        self._cache = cache
        self._boot_recipe = boot_recipe
        self._tasks = Tasks()
        # All three by the shared ref.
        self._making = SingleFlight[str, Manifest]()
        self._unpublished: dict[str, Manifest] = {}
        self._published: TTLCache[str, Manifest] = TTLCache(MAX_REMEMBERED, REMEMBER_SECONDS)

    async def startable(
        self, digest: str, resources: Resources, say: Callable[[str], object] = lambda _: None
    ) -> Manifest:
        """The manifest itself if it holds a machine, or else its warm snapshot. The result is shared.

        `say` is given the start command's output, if this call makes the snapshot.
        """
        manifest = await self._repository.manifest(digest)
        if not manifest.HasField("machine"):
            ref = self._ref(digest, manifest, resources)
            make = functools.partial(self._find_or_make, ref, digest, resources, say)
            manifest = (
                self._unpublished.get(ref) or self._published.get(ref) or await self._making.run(ref, make)
            )
            self._pool.expect(manifest)
        self._cache.keep(self._cache.parts(manifest))
        return manifest

    async def owes_command(self, digest: str) -> bool:
        """Whether a Dockerfile's command has yet to start in what `startable` gives."""
        manifest = await self._repository.manifest(digest)
        return manifest.recipe.runs_command and not manifest.HasField("machine")

    async def close(self) -> None:
        await self._making.cancel()
        await self._tasks.cancel()

    def _ref(self, digest: str, template: Manifest, resources: Resources) -> str:
        runtime = self._guests.runtime
        cpu = list(runtime.cpu_traits) or runtime.cpu
        facts = (runtime.version, cpu, self._repository.tools.digest, self._boot_recipe)
        key = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
        size = f"{resources.cpu_count}-{resources.memory_mib}"
        if resources.disk_mib > template.disk.size >> 20:
            size += f"-{resources.disk_mib}"
        return f"warm/{digest.removeprefix('sha256:')}/{runtime.name}-{size}-{key}"

    async def _find_or_make(
        self, ref: str, digest: str, resources: Resources, say: Callable[[str], object]
    ) -> Manifest:
        node, stored_as = runtime_of(self._guests.runtime), ref
        found = await self._repository.resolve(ref)
        if found and not node.restores(runtime_of(found.machine.runtime)):
            stored_as = f"{ref}-{hashlib.sha256(repr(node.cpu_features).encode()).hexdigest()[:16]}"
            found = await self._repository.resolve(stored_as)
        if found:
            self._published[ref] = found
            return found
        source = Manifest()
        source.CopyFrom(await self._disks.at_least(digest, resources.disk_mib))
        source.disk.template_layers = source.disk.template_layers or len(source.disk.layers)
        nobody = Identity.nobody()
        # A start command reaches what a build's steps do.
        egress = EgressPolicy(deny_all=not source.recipe.HasField("startup"))
        guest = await self._guests.start(source, resources, nobody, egress)
        lazy = isinstance(guest.machine, LazyMachine)
        try:
            await start_up(guest, nobody.access_token, say)
            if lazy:
                await _rehearse(guest, nobody.access_token, WITHOUT_EFFECTS)
            warm, lease = await capturing.capture(guest, disk_only=False, commit=lambda _: None)
        finally:
            await self._guests.stop(guest)
        try:
            if lazy:
                await self._record_working_set(warm, nobody)
        except BaseException:
            lease.release()
            raise
        warm.machine.memory.template_layers = len(warm.machine.memory.layers)
        self._unpublished[ref] = warm
        self._tasks.spawn(self._publish(ref, stored_as, warm, lease))
        log.info("template warmed", ref=stored_as)
        return warm

    async def _record_working_set(self, warm: Manifest, nobody: Identity) -> None:
        """From a clone that is thrown away after its first command."""
        clone = await self._guests.start(warm, warm.resources, nobody, EgressPolicy(deny_all=True))
        try:
            await _rehearse(clone, nobody.access_token, AS_THE_SDK_DOES)
            assert isinstance(clone.machine, LazyMachine)
            await clone.machine.record_working_set(state := self._cache.state(warm.machine.id))
            await self._cache.verify_state(state, changed=True)
        finally:
            await self._guests.stop(clone)

    async def _publish(self, ref: str, stored_as: str, warm: Manifest, lease: Lease) -> None:
        with lease:
            try:
                await self._repository.publish_as(stored_as, warm, if_absent=True)
                self._published[ref] = warm
            finally:
                # If it is damaged, the next start makes another.
                del self._unpublished[ref]


async def _rehearse(guest: Guest, token: str, shell_arguments: list[str]) -> None:
    """Runs a first command before any user does. That only saves time, so it may fail, as with no bash."""
    try:
        async with guest.deadline(COMMAND_SECONDS, "the command did not end"):
            await commands.run(guest, token, commands.Command(["/bin/bash", *shell_arguments]))
    except AenvError as error:
        log.warning("cannot rehearse a template's first command", error=str(error))
