"""Moving a manifest's parts between the node's cache and the snapshot store.

A manifest made on this node names its parts by id. Publishing adds their digests.
"""

import asyncio
import os
import shutil
import tarfile
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from pathlib import Path

from aenv_core import blobs
from aenv_core.assets import Assets
from aenv_core.errors import AenvError, AlreadyExists, Corrupt, NotFound, Unsupported
from aenv_core.tasks import Tasks
from aenv_core.v1.store_pb2 import Blob, Digest, Digests, Manifest, PutRefRequest, Ref, RefName
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_nodelet.storage.cache import Cache

FORMAT_VERSION = 1
CALL_SECONDS = 30
MAX_MANIFESTS = 1024
MAX_KNOWN_BLOBS = 65536
TRANSFERS_AT_ONCE = 4


class Repository:
    def __init__(self, store: StoreStub, cache: Cache, assets: Assets, deadline_scale: float) -> None:
        self._store = store
        self._cache = cache
        self._timeout = CALL_SECONDS * deadline_scale
        # What `aenv setup` put on this host need not come from the store.
        self._installed = {assets.base.digest: assets.base.path, assets.tools.digest: assets.tools.path}
        self.tools = Blob(digest=assets.tools.digest, size=assets.tools.path.stat().st_size)
        self._manifests: OrderedDict[str, Manifest] = OrderedDict()
        self._blobs: OrderedDict[Path, Blob] = OrderedDict()
        self._tasks = Tasks()
        self._downloads: dict[Path, asyncio.Task[None]] = {}
        self._uploads: dict[Path, asyncio.Task[None]] = {}
        # Apart, so that a backlog of uploads never holds up a start.
        self._download_turns = asyncio.Semaphore(TRANSFERS_AT_ONCE)
        self._upload_turns = asyncio.Semaphore(TRANSFERS_AT_ONCE)

    async def manifest(self, digest: str) -> Manifest:
        """The result is shared, and must not be changed."""
        if digest not in self._manifests:
            manifest = await self._store.GetManifest(Digest(digest=digest), timeout=self._timeout)
            if manifest.format_version != FORMAT_VERSION:
                raise Unsupported(
                    f"manifest {digest} has format {manifest.format_version}: upgrade this node"
                )
            self._remember(digest, manifest)
        return self._manifests[digest]

    async def resolve(self, ref: str) -> Manifest | None:
        try:
            found = await self._store.GetRef(RefName(name=ref), timeout=self._timeout)
        except NotFound:
            return None
        return await self.manifest(found.manifest)

    async def name(self, ref: str, digest: str, *, if_absent: bool = False) -> None:
        request = PutRefRequest(ref=Ref(name=ref, manifest=digest), if_absent=if_absent)
        try:
            await self._store.PutRef(request, timeout=self._timeout)
        except AlreadyExists:
            return

    async def fetch(self, manifest: Manifest) -> None:
        """Returns once the cache has every part. The caller holds a lease on them."""
        missing = [(part, blob) for part, blob in self._blobs_of(manifest) if not part.exists()]
        await _all([self._once(self._downloads, part, blob, self._download) for part, blob in missing])

    async def publish(self, manifest: Manifest) -> str:
        """Fills in the manifest's blobs, and returns its digest once the store has it whole."""
        with self._cache.lease(manifest):
            parts = self._blobs_of(manifest)
            for part, blob in parts:
                if not blob.digest and part in self._blobs:
                    blob.CopyFrom(self._blobs[part])
            asked = Digests(digests=[blob.digest for _, blob in parts if blob.digest])
            lacking = {"", *(await self._store.FindMissingBlobs(asked, timeout=self._timeout)).digests}
            unsent = [(part, blob) for part, blob in parts if blob.digest in lacking]
            await _all([self._once(self._uploads, part, blob, self._upload) for part, blob in unsent])
            for part, blob in unsent:
                blob.CopyFrom(self._blobs[part])
            digest: str = (await self._store.PutManifest(manifest, timeout=self._timeout)).digest
        self._remember(digest, manifest)
        return digest

    async def close(self) -> None:
        await self._tasks.cancel()

    def _blobs_of(self, manifest: Manifest) -> list[tuple[Path, Blob]]:
        machine = manifest.machine
        found = [layer.blob for layer in (*manifest.disk.layers, *machine.memory.layers)]
        found += [machine.state] if machine.id else []
        found += [machine.tools] if machine.HasField("tools") else []
        return list(zip(self._cache.parts(manifest), found, strict=True))

    def _remember(self, digest: str, manifest: Manifest) -> None:
        self._manifests[digest] = Manifest()
        self._manifests[digest].CopyFrom(manifest)
        if len(self._manifests) > MAX_MANIFESTS:
            self._manifests.popitem(last=False)

    def _once(
        self,
        under_way: dict[Path, asyncio.Task[None]],
        part: Path,
        blob: Blob,
        transfer: Callable[[Path, Blob], Awaitable[None]],
    ) -> Awaitable[None]:
        """One transfer for all who want it, which goes on if they give up."""
        if part not in under_way:
            lease = self._cache.lease()
            lease.add(part)

            async def run() -> None:
                with lease:
                    try:
                        await transfer(part, blob)
                    finally:
                        del under_way[part]

            under_way[part] = self._tasks.start(run())
        return asyncio.shield(under_way[part])

    async def _download(self, part: Path, blob: Blob) -> None:
        if not blob.digest:
            raise Corrupt(f"{part} is gone, and was never published")
        async with self._download_turns:
            with self._cache.lease() as lease:
                draft = lease.add(self._cache.draft())
                if blob.digest in self._installed:
                    await asyncio.to_thread(_link_or_copy, self._installed[blob.digest], draft)
                else:
                    await blobs.download(self._store, blob, draft)
                if part.parent == self._cache.states:
                    archive, draft = draft, lease.add(self._cache.draft())
                    await asyncio.to_thread(_unpack, archive, draft)
                draft.rename(part)
                self._cache.keep([part])

    async def _upload(self, part: Path, _: Blob) -> None:
        async with self._upload_turns:
            with self._cache.lease() as lease:
                source = part
                if part.is_dir():
                    source = lease.add(self._cache.draft())
                    await asyncio.to_thread(_pack, part, source)
                self._blobs[part] = await blobs.upload(self._store, source)
        self._blobs.move_to_end(part)
        if len(self._blobs) > MAX_KNOWN_BLOBS:
            self._blobs.popitem(last=False)


async def _all(work: list[Awaitable[None]]) -> None:
    for result in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(result, OSError):
            raise AenvError(f"cannot use the node's cache: {result}")
        if isinstance(result, BaseException):
            raise result


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        target.chmod(0o644)


def _pack(folder: Path, archive: Path) -> None:
    with tarfile.open(archive, "w", copybufsize=1 << 20) as tar:  # type: ignore[call-overload]
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name)


def _unpack(archive: Path, folder: Path) -> None:
    folder.mkdir()
    with tarfile.open(archive, "r:") as tar:
        for member in tar:
            content = tar.extractfile(member) if member.isfile() else None
            if content is None or "/" in member.name or member.name in (".", ".."):
                raise Corrupt(f"a runtime's state holds {member.name[:80]!r}, which is no plain file")
            with (folder / member.name).open("wb") as file:
                shutil.copyfileobj(content, file, 1 << 20)
            (folder / member.name).chmod(member.mode & 0o755)
