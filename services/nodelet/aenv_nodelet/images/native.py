"""Images whose layers are overlaybd already. They stay in their registry, and are read there by range."""

import asyncio
import re
import uuid
from pathlib import Path

from aenv_core.errors import AenvError, Corrupt, Unsupported
from aenv_core.references import Reference
from aenv_core.v1.store_pb2 import Blob, Layer, LayerStack, Manifest
from aenv_nodelet.layers import remote
from aenv_nodelet.layers.cache import Cache
from aenv_nodelet.layers.registry import oci
from aenv_nodelet.layers.repository import Repository
from overlaybd import CorruptLayer, Stack

PREFIX = "containerd.io/snapshot/overlaybd/"
EXT4_MAGIC_AT, EXT4_MAGIC = 1080, b"\x53\xef"
OPEN_SECONDS = 30


def layers_of(image: oci.Image) -> list[oci.Descriptor]:
    """Those that hold its disk. Empty for an ordinary image."""
    found, ordinary = [], False
    for layer in image.layers:
        marks = {key.removeprefix(PREFIX): text for key, text in layer.annotations.items() if PREFIX in key}
        indexes_a_tar = any(key.startswith(("turbo-oci/", "fastoci/")) for key in marks)
        if indexes_a_tar or "turbo" in marks.get("version", ""):
            raise Unsupported("it is a turbo-OCI image: pull the ordinary image that it was made from")
        if marks.get("blob-digest", layer.digest) != layer.digest:
            raise Unsupported(
                "its layers only point to overlaybd blobs: push it with the blobs as its layers"
            )
        if marks.get("acceleration-layer") == "yes":
            continue  # a trace for prefetching
        if "blob-digest" in marks or re.search("[./+](overlaybd|zfile)", layer.media_type):
            found.append(layer)
        else:
            ordinary = True
    if found and ordinary:
        raise Unsupported("it mixes overlaybd layers with ordinary ones")
    return found


async def disk_of(
    reference: Reference, layers: list[oci.Descriptor], cache: Cache, repository: Repository, scale: float
) -> LayerStack:
    """Reads each layer's index, which the first start would anyway."""
    origin = f"{reference.registry}/{reference.repository}"
    manifest = Manifest()
    for layer in layers:
        blob = Blob(digest=layer.digest, size=layer.size, origin=origin)
        layer_id = uuid.uuid5(uuid.NAMESPACE_URL, f"{origin}@{layer.digest} {layer.size}")
        manifest.disk.layers.append(Layer(id=str(layer_id), blob=blob))
    with cache.lease(manifest):
        await repository.fetch(manifest)
        manifest.disk.size = await asyncio.to_thread(_size, cache.parts(manifest), OPEN_SECONDS * scale)
    return manifest.disk


def _size(parts: list[Path], patience: float) -> int:
    try:
        stack = Stack.of(remote.open_layer(part, patience) for part in parts)
        if stack.read(EXT4_MAGIC_AT, len(EXT4_MAGIC)) != EXT4_MAGIC:
            raise AenvError("its overlaybd layers hold no ext4 file system")
    except CorruptLayer as error:
        raise Corrupt(str(error)) from None
    return stack.size
