"""Manifests, each stored under the digest of its protobuf encoding once all of its blobs are there."""

import contextlib
import hashlib

from aenv_core.errors import Corrupt, InvalidArgument, NotFound, Unsupported, WrongState
from aenv_core.manifests import layers_of
from aenv_core.v1.store_pb2 import Blob, Manifest
from aenv_store import layout
from aenv_store.backends.interface import Backend
from aenv_store.blobs import Blobs

FORMAT_VERSION = 1
MAX_MANIFEST_BYTES = 4 << 20


async def put(backend: Backend, blobs: Blobs, manifest: Manifest) -> str:
    if manifest.format_version != FORMAT_VERSION:
        raise InvalidArgument(
            f"cannot store a manifest of format version {manifest.format_version}: expected {FORMAT_VERSION}"
        )
    data = manifest.SerializeToString(deterministic=True)
    if len(data) > MAX_MANIFEST_BYTES:
        raise InvalidArgument("cannot store the manifest: it is larger than 4 MiB")
    digest = _digest(data)
    await _protect(blobs, digest, manifest, "the manifest")
    await backend.put(layout.manifest_key(digest), data)
    return digest


async def get(backend: Backend, digest: str) -> Manifest:
    if (data := await backend.get(layout.manifest_key(digest))) is None:
        raise NotFound(f"the repository has no manifest {digest}")
    if _digest(data) != digest:
        raise Corrupt(f"manifest {digest} is damaged in the repository")
    manifest = Manifest.FromString(data)
    if manifest.format_version != FORMAT_VERSION:
        raise Unsupported(
            f"cannot read manifest {digest}: its format version is {manifest.format_version}, "
            f"and this release reads {FORMAT_VERSION}"
        )
    return manifest


async def protect(backend: Backend, blobs: Blobs, digest: str, subject: str) -> None:
    """Makes sure that a manifest is whole, and stays so until a ref can name it."""
    with contextlib.suppress(NotFound):
        await _protect(blobs, digest, await get(backend, digest), subject)
        if await backend.size(layout.manifest_key(digest)) is not None:
            return
    raise WrongState(f"cannot store {subject}: the repository lacks its manifest {digest}")


async def _protect(blobs: Blobs, digest: str, manifest: Manifest, subject: str) -> None:
    named = named_blobs(manifest)
    await blobs.rounds.protect([digest, *(blob.digest for blob in named)])
    for blob, size in zip(named, await blobs.sizes([blob.digest for blob in named]), strict=True):
        if size is None:
            raise WrongState(f"cannot store {subject}: the repository lacks its blob {blob.digest}")
        if size != blob.size:
            raise WrongState(f"cannot store {subject}: blob {blob.digest} has {size} bytes, not {blob.size}")


def named_blobs(manifest: Manifest) -> list[Blob]:
    machine = manifest.machine
    layers = [layer for layer in layers_of(manifest) if not layer.blob.origin]
    for layer in layers:
        if not layer.HasField("blob"):
            raise WrongState(f"cannot store the manifest: its layer {layer.id!r:.60} is not published")
    others = (machine.state, *machine.pages, machine.tools, manifest.archive)
    return [layer.blob for layer in layers] + [blob for blob in others if blob.digest]


def _digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"
