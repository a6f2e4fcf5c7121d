"""One image in a registry, or in that registry's mirror."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

import httpx
import structlog

from aenv_core.errors import AenvError, Corrupt, InvalidArgument, Unavailable, Unsupported
from aenv_core.references import DIGEST, Reference, listed
from aenv_core.tables import ImageSettings
from aenv_nodelet.layers.registry import oci
from aenv_nodelet.layers.registry.endpoint import Endpoint, Passing, read_body
from aenv_nodelet.layers.registry.logins import Login
from aenv_nodelet.layers.registry.transport import Client
from aenv_nodelet.layers.remote import Remote

log = structlog.get_logger()

WRITE_BYTES = 1 << 20
ACCEPT = {"Accept": ", ".join((*oci.MANIFEST_TYPES, "*/*"))}
T = TypeVar("T")


class Registry:
    def __init__(
        self, client: Client, settings: ImageSettings, reference: Reference, login: Login | None
    ) -> None:
        registry, repository = reference.registry, reference.repository
        if not listed(settings.registries, registry, repository):
            raise InvalidArgument(f"the setting images.registries does not allow {registry}/{repository}")
        self.reference = reference
        self._digest = reference.digest
        self._top: bytes | None = None
        self._own = Endpoint(client, settings, registry, repository, login)
        self._mirror = None
        if mirror := settings.mirrors.get(registry):
            host, _, path = f"{mirror}/{repository}".partition("/")
            # The caller's login is for the registry alone.
            self._mirror = Endpoint(client, settings, host, path, attempts=2)

    async def digest(self) -> str:
        """What the name points to. Docker Hub counts a GET of a manifest as a pull, but not a HEAD."""
        path = f"manifests/{self.reference.tag}"

        async def attempt(endpoint: Endpoint) -> str:
            try:
                async with endpoint.get(path, ACCEPT, "HEAD") as response:
                    await response.aread()
                    digest = str(response.headers.get("Docker-Content-Digest", ""))
                    kind = response.headers.get("Content-Type", "").partition(";")[0]
                if kind in oci.MANIFEST_TYPES and re.fullmatch(DIGEST, digest):
                    return digest
            except Unavailable:
                raise
            except AenvError:
                pass  # some registries refuse HEAD, and only the answer to a GET gives a refusal's reason
            self._top = await _read_document(endpoint, path)
            return oci.digest_of(self._top)

        self._digest = self._digest or await self._ask(attempt)
        return self._digest

    async def image(self) -> oci.Image:
        digest = await self.digest()
        data = await self._document(f"manifests/{digest}") if self._top is None else self._top
        top = oci.parse(oci.ImageManifest, data, "manifest", digest)
        return await oci.descend(top, lambda kind, entry: self._document(f"{kind}/{entry.digest}"))

    async def layer(self, layer: oci.Descriptor, scratch: Path) -> oci.Span:
        """A download that breaks off goes on from where it was."""
        with scratch.open("wb") as file:

            async def attempt(endpoint: Endpoint) -> None:
                rest = {"Range": f"bytes={file.tell()}-"} if 0 < file.tell() < layer.size else {}
                async with endpoint.get(f"blobs/{layer.digest}", rest) as response:
                    if response.status_code != 206:
                        file.truncate(file.seek(0))
                    pending = bytearray()
                    try:
                        async for piece in response.aiter_raw():
                            pending += piece
                            if file.tell() + len(pending) > layer.size:
                                raise Corrupt(f"it is longer than its {layer.size} bytes")
                            if len(pending) >= WRITE_BYTES:
                                data, pending = pending, bytearray()
                                await asyncio.to_thread(file.write, data)
                    except httpx.TransportError:
                        pass
                    await asyncio.to_thread(file.write, pending)
                if file.tell() < layer.size:
                    raise Passing(f"it is cut short, at {file.tell()} bytes of {layer.size}")

            await self._ask(attempt)
        return oci.Span(scratch, 0, layer.size, layer.digest)

    async def read(self, digest: str, size: int, offset: int, length: int) -> bytes:
        last = offset + length - 1

        async def attempt(endpoint: Endpoint) -> bytes:
            async with endpoint.get(f"blobs/{digest}", {"Range": f"bytes={offset}-{last}"}) as response:
                sent = response.headers.get("Content-Range", f"bytes 0-{size - 1}/{size}")
                if sent.partition("/")[0] != f"bytes {offset}-{last}":
                    raise Unsupported(f"{response.url.host} does not serve the range that it is asked for")
                data = await read_body(response, length)
            if len(data) < length:
                raise Passing(f"a range of blob {digest} is cut short")
            return data

        return await self._ask(attempt)

    async def _document(self, path: str) -> bytes:
        return await self._ask(lambda endpoint: _read_document(endpoint, path))

    async def _ask(self, attempt: Callable[[Endpoint], Awaitable[T]]) -> T:
        if not (mirror := self._mirror):
            return await self._own.persist(lambda: attempt(self._own))
        try:
            return await mirror.persist(lambda: attempt(mirror))
        except AenvError as error:
            log.info("a mirror is passed over", image=str(self.reference), cause=str(error))
            complaint = error
        try:
            return await self._own.persist(lambda: attempt(self._own))
        except AenvError as error:
            raise type(error)(f"{error}; and of its mirror: {complaint}") from None


async def _read_document(endpoint: Endpoint, path: str) -> bytes:
    async with endpoint.get(path, ACCEPT) as response:
        return await read_body(response, oci.MAX_DOCUMENT_BYTES)


class RegistryOrigin:
    """Registries as an origin of the loader. Only an overlaybd layer's own checksums guard these bytes."""

    def __init__(self, settings: ImageSettings, deadline_scale: float) -> None:
        client = Client(settings, deadline_scale)

        # Each keeps its token.
        @functools.lru_cache(1024)
        def registry(origin: str) -> Registry:
            return Registry(client, settings, Reference.parse(origin), None)

        self._registry = registry

    async def read(self, remote: Remote, offset: int, length: int) -> bytes:
        return await self._registry(remote.origin).read(remote.digest, remote.size, offset, length)
