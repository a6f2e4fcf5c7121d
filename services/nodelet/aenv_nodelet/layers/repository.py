"""Moving a manifest's parts between the node's cache and the snapshot store.

A manifest made on this node names its parts by id. Publishing adds their digests. A layer is never
downloaded: a `Remote` stands in for it, and its blocks are loaded as they are read.
"""

import asyncio
import contextlib
import errno
import functools
import os
import shutil
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import structlog
from cachetools import LRUCache, TTLCache

from aenv_core import blobs, metrics
from aenv_core.assets import Assets
from aenv_core.errors import AenvError, AlreadyExists, Corrupt, NotFound, Unsupported
from aenv_core.manifests import layers_of
from aenv_core.tasks import SingleFlight
from aenv_core.v1.sandbox_pb2 import Sandbox
from aenv_core.v1.store_pb2 import Blob, Digest, Digests, MachineState, Manifest, PutRefRequest, Ref, RefName
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_nodelet.layers import remote
from aenv_nodelet.layers.backlog import Backlog
from aenv_nodelet.layers.cache import Cache, Damaged, Lease
from aenv_nodelet.layers.pages import BLOCK_BYTES
from aenv_nodelet.layers.remote import Remote
from aenv_nodelet.layers.states import States, upload_draft
from aenv_nodelet.linux.processes import cores
from overlaybd import CorruptLayer, FileSource, Layer, Source, lsmt, zfile

log = structlog.get_logger()

FORMAT_VERSION = 1
MAX_RETRY_SECONDS = 30
CALL_SECONDS = 30
MAX_MANIFESTS = 1024
MAX_KNOWN_BLOBS = 65536
TRANSFERS_AT_ONCE = 4
END_BYTES = 128 << 10
# The kernel reads a tools drive past aenv, so its digest is checked at a start, this often.
TOOLS_CHECK_SECONDS = 300
MAX_TOOLS_DRIVES = 64
# A layer of at least this size is sent as it is, unless compression would leave less than this share of it.
LARGE_LAYER_BYTES = 16 << 20
WORTHWHILE_RATIO = 0.9


class Repository:
    def __init__(self, store: StoreStub, cache: Cache, assets: Assets, deadline_scale: float) -> None:
        self._store = store
        self._cache = cache
        self._timeout = CALL_SECONDS * deadline_scale
        self._patience = remote.START_WAIT_SECONDS * deadline_scale
        # What `aenv setup` put on this host need not come from the store.
        self._installed = {assets.base.digest: assets.base.path, assets.tools.digest: assets.tools.path}
        self.tools = Blob(digest=assets.tools.digest, size=assets.tools.path.stat().st_size)
        self._manifests: LRUCache[str, Manifest] = LRUCache(MAX_MANIFESTS)
        # What each part was published as. A state has several blobs, of which the last is its own.
        self._blobs: LRUCache[Path, list[Blob]] = LRUCache(MAX_KNOWN_BLOBS)
        self._whole_tools: TTLCache[Path, bool] = TTLCache(MAX_TOOLS_DRIVES, TOOLS_CHECK_SECONDS)
        self._states = States(store, cache, self._timeout, deadline_scale)
        self.backlog = Backlog(cache, deadline_scale)
        self._downloads = SingleFlight[Path, None]()
        self._uploads = SingleFlight[Path, None]()
        # Apart, so that a backlog of uploads never holds up a start.
        self._download_turns = asyncio.Semaphore(max(TRANSFERS_AT_ONCE, cores() // 8))
        self._upload_turns = asyncio.Semaphore(max(TRANSFERS_AT_ONCE, cores() // 8))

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

    async def name(
        self,
        ref: str,
        digest: str,
        *,
        if_absent: bool = False,
        sandbox: Sandbox | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        named = Ref(name=ref, manifest=digest, sandbox=sandbox, labels=labels)
        request = PutRefRequest(ref=named, if_absent=if_absent)
        try:
            await self._store.PutRef(request, timeout=self._timeout)
        except AlreadyExists:
            return

    async def fetch(self, manifest: Manifest) -> None:
        """Returns once every part can be used. The caller holds a lease on them."""
        self._states.note(manifest.machine)
        doubtful = [
            (part, blob)
            for part, blob in self._blobs_of(manifest)
            # A layer is checked as it is read.
            if not (part.exists() and (part.parent == self._cache.layers or part in self._whole_tools))
        ]
        with metrics.stage("fetch"):
            await self._each_once(
                self._downloads, doubtful, functools.partial(self._obtain, manifest.machine)
            )

    async def find_damage(self, manifest: Manifest) -> Damaged | None:
        """Reads all the parts that only this node has."""
        for part in self.unpublished(manifest):
            try:
                with contextlib.suppress(OSError):
                    if part.parent == self._cache.states:
                        await self._cache.verify_state(part)
                    elif not Remote.noted_on(part):
                        await asyncio.to_thread(_read_through, part)
            except CorruptLayer as error:
                return Damaged(part, error)
        return None

    async def publish(self, manifest: Manifest) -> str:
        """Fills in the manifest's blobs, and returns its digest once the store has it whole."""
        machine = manifest.machine
        with self._cache.lease(manifest):
            parts = [(part, blob) for part, blob in self._blobs_of(manifest) if not blob.origin]
            self._fill_in(machine, [(part, blob) for part, blob in parts if not blob.digest])
            named = [*(blob for _, blob in parts), *machine.pages]
            asked = Digests(digests=[blob.digest for blob in named if blob.digest])
            lacking = {"", *(await self._store.FindMissingBlobs(asked, timeout=self._timeout)).digests}
            if any(blob.digest in lacking for blob in machine.pages):
                lacking.add(machine.state.digest)
            unsent = [(part, blob) for part, blob in parts if blob.digest in lacking]
            with metrics.stage("upload"):
                await self._each_once(self._uploads, unsent, functools.partial(self._upload, machine))
            self._fill_in(machine, unsent)
            digest: str = (await self._store.PutManifest(manifest, timeout=self._timeout)).digest
        self._remember(digest, manifest)
        return digest

    async def publish_as(
        self,
        ref: str,
        manifest: Manifest,
        then: Callable[[str], Awaitable[object]] = lambda _: asyncio.sleep(0),
        *,
        if_absent: bool = False,
        sandbox: Sandbox | None = None,
    ) -> None:
        """Publishes the manifest, names it, and gives its digest to `then`.

        It tries until all that works, or raises Damaged.
        """
        delay = 1
        while True:
            try:
                digest = await self.publish(manifest)
                await self.name(ref, digest, if_absent=if_absent, sandbox=sandbox)
                await then(digest)
                return
            except Damaged:
                raise
            except (AenvError, OSError) as error:
                log.warning("cannot publish yet", ref=ref, error=str(error))
                await asyncio.sleep(delay := min(2 * delay, MAX_RETRY_SECONDS))

    async def check_reach(self, manifest: Manifest) -> None:
        """Raises unless the store can tell which of the manifest's parts it has."""
        asked = Digests(digests=[blob.digest for _, blob in self._blobs_of(manifest) if blob.digest])
        await self._store.FindMissingBlobs(asked, timeout=self._timeout)

    def unpublished(self, manifest: Manifest) -> list[Path]:
        """The parts that, for all this node knows, only it has."""
        unknown = (
            part for part, blob in self._blobs_of(manifest) if not (blob.digest or part in self._blobs)
        )
        return list(dict.fromkeys(unknown))

    async def close(self) -> None:
        await self._downloads.cancel()
        await self._uploads.cancel()

    def _blobs_of(self, manifest: Manifest) -> list[tuple[Path, Blob]]:
        machine = manifest.machine
        found = [layer.blob for layer in layers_of(manifest)]
        found += [machine.state] if machine.id else []
        found += [machine.tools] if machine.HasField("tools") else []
        return list(zip(self._cache.parts(manifest), found, strict=True))

    def _remember(self, digest: str, manifest: Manifest) -> None:
        self._manifests[digest] = Manifest()
        self._manifests[digest].CopyFrom(manifest)

    def _fill_in(self, machine: MachineState, parts: list[tuple[Path, Blob]]) -> None:
        for part, blob in parts:
            if part in self._blobs:
                *earlier, own = self._blobs[part]
                blob.CopyFrom(own)
                if part.parent == self._cache.states:
                    del machine.pages[:]
                    machine.pages.extend(earlier)

    async def _each_once(
        self,
        under_way: SingleFlight[Path, None],
        parts: list[tuple[Path, Blob]],
        transfer: Callable[[Path, Blob], Awaitable[None]],
    ) -> None:
        """One transfer of a part for all who want it, which goes on if they give up."""

        async def run(part: Path, blob: Blob, lease: Lease) -> None:
            with lease:
                try:
                    await transfer(part, blob)
                except OSError as error:
                    raise AenvError(f"cannot use the node's cache: {error}") from None
                except CorruptLayer as error:
                    raise Corrupt(f"the part {part.name} is damaged: {error}") from None

        transfers = []
        for part, blob in parts:
            # Taken before any wait, since the caller's own lease may end before the transfer begins.
            lease = self._cache.lease()
            if part not in under_way:
                lease.add(part)
            transfers.append(under_way.run(part, functools.partial(run, part, blob, lease)))
        for result in await asyncio.gather(*transfers, return_exceptions=True):
            if isinstance(result, BaseException):
                raise result

    async def _obtain(self, machine: MachineState, part: Path, blob: Blob) -> None:
        """A state or a tools drive is checked whole, and a damaged one is replaced with the repository's."""
        if not part.exists():
            await self._download(machine, part, blob)
        try:
            await self._verify(part, blob)
        except CorruptLayer as error:
            if not blob.digest:
                raise Damaged(part, error) from None
            log.error("a part is damaged on the node's disk", part=str(part), cause=str(error))
            # What `aenv setup` installed is the same file, under another name.
            self._installed.pop(blob.digest, None)
            self._cache.drop_damaged(part)
            try:
                await self._download(machine, part, blob)
            except NotFound:
                raise Damaged(part, error) from None
            await self._verify(part, blob)

    async def _verify(self, part: Path, blob: Blob) -> None:
        try:
            if part.parent == self._cache.states:
                await self._cache.verify_state(part)
            elif part.parent != self._cache.layers:
                if (await asyncio.to_thread(blobs.describe, part)).digest != blob.digest:
                    raise CorruptLayer("it does not match its digest")
                self._whole_tools[part] = True
        except OSError as error:
            if error.errno != errno.EIO or not blob.digest:
                raise
            raise CorruptLayer(error.strerror) from None

    async def _download(self, machine: MachineState, part: Path, blob: Blob) -> None:
        if not blob.digest:
            raise Corrupt(f"{part} is gone, and was never published")
        with self._cache.lease() as lease:
            draft = lease.add(self._cache.draft())
            if blob.digest in self._installed and not blob.origin:
                await asyncio.to_thread(_link_or_copy, self._installed[blob.digest], draft)
                if part.parent == self._cache.layers:
                    Remote(blob.digest, blob.size).note_on(draft)
            elif part.parent == self._cache.layers:
                await self._stand_in(Remote(blob.digest, blob.size, blob.origin), draft)
            else:
                async with self._download_turns:
                    if part.parent == self._cache.states:
                        await asyncio.to_thread(self._states.unpack, machine, draft)
                    else:
                        await asyncio.to_thread(_copy, self._states.source(blob), draft)
            draft.rename(part)
            self._cache.keep([part])

    async def _stand_in(self, layer: Remote, path: Path) -> None:
        """Opening a stack reads both ends of each layer, one after another. Here all are loaded at once."""
        length = min(layer.size, END_BYTES)
        ends = (layer.request(offset, length) for offset in {0, layer.size - length})
        await asyncio.gather(*(remote.load(self._cache.layers, end, self._patience) for end in ends))
        layer.save(path)

    async def _upload(self, machine: MachineState, part: Path, blob: Blob) -> None:
        async with self._upload_turns:
            try:
                if part.parent == self._cache.states:
                    self._blobs[part] = await self._states.upload(machine)
                elif part.parent == self._cache.layers and blob.digest not in self._installed:
                    self._blobs[part] = [await self._upload_layer(part)]
                else:
                    self._blobs[part] = [await blobs.upload(self._store, part, blob.digest)]
            except CorruptLayer as error:
                raise Damaged(part, error) from None

    async def _upload_layer(self, part: Path) -> Blob:
        # An earlier nodelet may have published it, in which case the file need not even be whole.
        if copy := Remote.noted_on(part):
            asked = Digests(digests=[copy.digest])
            if not (await self._store.FindMissingBlobs(asked, timeout=self._timeout)).digests:
                return Blob(digest=copy.digest, size=copy.size)
        with self._cache.lease() as lease:
            draft = lease.add(self._cache.draft())
            if await asyncio.to_thread(_compress, part, draft):
                blob = await upload_draft(self._store, draft)
            else:
                blob = await blobs.upload(self._store, part)
                # No manifest names the blob yet, so if it has damage it is only garbage.
                await asyncio.to_thread(_read_through, part)
        Remote(blob.digest, blob.size).note_on(part)
        return blob


def _read_through(layer: Path) -> None:
    source = Layer.read(FileSource(layer)).source
    for offset in range(0, source.size, blobs.PIECE_BYTES):
        source.pread(offset, min(blobs.PIECE_BYTES, source.size - offset))


def _compress(layer: Path, draft: Path) -> bool:
    """False if the layer's own file has to be sent. Raises CorruptLayer if that is damaged."""
    file = FileSource(layer)
    if found := Remote.read(file):
        raise Corrupt(f"the repository has lost blob {found.digest}, and this node has no whole copy")
    if file.pread(0, len(lsmt.MAGIC)) != lsmt.MAGIC:
        Layer.read(file)
        return False
    source = Layer.read(file).source
    if source.size >= LARGE_LAYER_BYTES and zfile.estimate_ratio(source, BLOCK_BYTES) > WORTHWHILE_RATIO:
        return False
    try:
        zfile.compress(source, draft, "lz4", BLOCK_BYTES)
    except OSError as error:
        # Publishing is how a full disk gets emptied.
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return False
        raise
    # The index has been read a second time, with no check.
    Layer.read(file)
    return True


def _copy(source: Source, target: Path) -> None:
    with target.open("xb") as file:
        for offset in range(0, source.size, blobs.PIECE_BYTES):
            file.write(source.pread(offset, min(blobs.PIECE_BYTES, source.size - offset)))


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
        target.chmod(0o644)
