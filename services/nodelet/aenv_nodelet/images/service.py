"""The nodelet's one door to images."""

import asyncio
import copy
import functools
import hashlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from weakref import WeakValueDictionary

from aenv_core.config import Settings
from aenv_core.errors import AenvError, InvalidArgument, NotFound, Unsupported
from aenv_core.references import Reference
from aenv_core.tables import ARCHIVE, MAX_DISK_MIB, MIN_DISK_MIB, TEMPLATE
from aenv_core.v1.store_pb2 import Blob, LayerStack, Manifest
from aenv_nodelet.devices.growth import GrownDisks
from aenv_nodelet.devices.service import BlockService
from aenv_nodelet.images import native
from aenv_nodelet.images.archive import Archive
from aenv_nodelet.images.chains import Chains, Log, file_system
from aenv_nodelet.layers.cache import Cache
from aenv_nodelet.layers.packers import Packers
from aenv_nodelet.layers.registry.client import Registry
from aenv_nodelet.layers.registry.logins import Login
from aenv_nodelet.layers.registry.oci import ARCHITECTURE, RECIPE_VERSION
from aenv_nodelet.layers.registry.transport import Client
from aenv_nodelet.layers.repository import FORMAT_VERSION, Repository


class Images:
    def __init__(
        self,
        settings: Settings,
        blocks: BlockService,
        disks: GrownDisks,
        packers: Packers,
        cache: Cache,
        repository: Repository,
    ) -> None:
        self._settings = settings.images
        self._disk_mib = settings.image_disk_mib
        self._scale = settings.deadline_scale
        self.disks = disks
        self._cache = cache
        self._repository = repository
        self._chains = Chains(blocks, packers, cache, repository, self._scale)
        self._pulls: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def convert(
        self,
        reference: str,
        *,
        login: Login | None = None,
        disk_mib: int = 0,
        log: Log = lambda _: None,
        archive: Path | None = None,
    ) -> str:
        """The digest of a template that the repository has whole, the same each time for the same image.

        With `archive`, the image is read from that file, and `reference` is only what errors call it.
        """
        try:
            if disk_mib and not MIN_DISK_MIB <= disk_mib <= MAX_DISK_MIB:
                raise InvalidArgument(f"a disk has {MIN_DISK_MIB} to {MAX_DISK_MIB} MiB, and not {disk_mib}")
            target = f"{ARCHIVE}{archive}" if archive else self._follow_alias(reference, log)
            if target.startswith(TEMPLATE):
                return await self.of_template(target.removeprefix(TEMPLATE), disk_mib)
            if target.startswith(ARCHIVE):
                with self._cache.lease() as lease:
                    file = Archive(
                        Path(target.removeprefix(ARCHIVE)), lease.add(self._cache.draft()), self._scale
                    )
                    manifest = await self._of_image(file, disk_mib, log)
            else:
                source = Reference.parse(target)
                # A login goes only to the registry that its owner named.
                login = login if source.registry == Reference.parse(reference).registry else None
                registry = Registry(self._client, self._settings, source, login)
                manifest = await self._of_registry(registry, disk_mib, log)
            return await self._publish(manifest, disk_mib)
        except (AenvError, OSError) as error:
            kind = type(error) if isinstance(error, AenvError) else AenvError
            raise kind(f"cannot {'import' if archive else 'pull'} {reference[:512]}: {error}") from None

    async def of_template(self, name: str, disk_mib: int = 0) -> str:
        """As `convert`, for a template that serves as an image: only its disk and its recipe count."""
        template = await self._repository.resolve(f"templates/{name if ':' in name else f'{name}:default'}")
        if not template:
            raise NotFound(f"it stands for the template {name}, which was not found")
        image = Manifest(format_version=FORMAT_VERSION, recipe=template.recipe, disk=template.disk)
        return await self._publish(image, self._size(disk_mib) >> 20)

    async def grown(self, disk: LayerStack, disk_mib: int) -> LayerStack:
        digest = await self._publish(Manifest(format_version=FORMAT_VERSION, disk=disk), disk_mib)
        return (await self._repository.manifest(digest)).disk

    async def empty(self, disk_mib: int) -> LayerStack:
        return (await self._chains.empty(self._size(disk_mib))).disk

    async def files(
        self, archive: Blob, disk_mib: int, fetch: Callable[[Path], Awaitable[None]]
    ) -> LayerStack:
        """A disk with only the files of a tar archive, which `fetch` writes if there is none yet."""
        return await self._chains.unpack(archive, self._size(disk_mib), fetch)

    async def close(self) -> None:
        if "_client" in vars(self):
            await self._client.aclose()

    @functools.cached_property
    def _client(self) -> Client:
        """Made on first use, as loading the certificate authorities would slow each start of a node."""
        return Client(self._settings, self._scale)

    def _follow_alias(self, reference: str, log: Log) -> str:
        name = str(Reference.parse(reference))
        if target := self._settings.aliases.get(name):
            log(f"{reference} stands for {target}")
        return target or name

    def _size(self, disk_mib: int) -> int:
        return (disk_mib or self._disk_mib) << 20

    async def _publish(self, manifest: Manifest, disk_mib: int) -> str:
        """A ready-made disk may have to grow. That is kept as long as the original, which so gets a ref."""
        manifest.resources.disk_mib = manifest.disk.size >> 20
        manifest.disk.template_layers = len(manifest.disk.layers)
        with self._cache.lease(manifest):
            digest = await self._repository.publish(manifest)
        if manifest.resources.disk_mib >= disk_mib:
            return digest
        await self._repository.name(f"images/{digest.removeprefix('sha256:')}", digest)
        return await self._repository.publish(copy.deepcopy(await self.disks.at_least(digest, disk_mib)))

    async def _of_registry(self, registry: Registry, disk_mib: int, log: Log) -> Manifest:
        """A ref keeps the result for each digest, so the cluster fetches an image's manifests once."""
        pinned = registry.reference._replace(tag="", digest=await registry.digest())
        key = f"{pinned} {RECIPE_VERSION} {ARCHITECTURE} {file_system(self._size(disk_mib))}"
        ref = f"images/{hashlib.sha256(key.encode()).hexdigest()}"
        async with self._pulls.setdefault(ref, asyncio.Lock()):
            if manifest := await self._repository.resolve(ref):
                log(f"{pinned}: already converted")
            else:
                manifest = await self._of_image(registry, disk_mib, log)
            # Putting the ref again renews it.
            await self._repository.name(ref, await self._repository.publish(manifest))
        return copy.deepcopy(manifest)

    async def _of_image(self, origin: Archive | Registry, disk_mib: int, log: Log) -> Manifest:
        image = await origin.image()
        if not (layers := native.layers_of(image)):
            disk = await self._chains.convert(origin, image, self._size(disk_mib), log)
        elif isinstance(origin, Registry):
            log("its layers are overlaybd: nodes will read them from the registry, with their own logins")
            disk = await native.disk_of(origin.reference, layers, self._cache, self._repository, self._scale)
        else:
            raise Unsupported("its layers are overlaybd, which are read by range: push it to a registry")
        return Manifest(format_version=FORMAT_VERSION, recipe=image.recipe, disk=disk)
