"""One image in a tar file, as `docker save` writes it or in OCI's layout."""

import asyncio
import os
import posixpath
import tarfile
from pathlib import Path

from pydantic import Field, RootModel

from aenv_core.errors import InvalidArgument
from aenv_nodelet.images import streams, workers
from aenv_nodelet.layers.registry import oci

MAX_BYTES = 64 << 30
MAX_MEMBERS = 10_000


class _Saved(oci.Document):
    config: str = Field(alias="Config")
    layers: list[str] = Field([], alias="Layers")


class Archive:
    def __init__(self, path: Path, scratch: Path, deadline_scale: float) -> None:
        """A compressed archive is inflated to `scratch`, which the caller deletes."""
        self._path = path
        self._scratch = scratch
        self._scale = deadline_scale
        self._members: dict[str, tarfile.TarInfo] = {}
        self._layers: dict[str, oci.Span] = {}

    async def image(self) -> oci.Image:
        with self._path.open("rb") as file:
            compressed = streams.compression(file.read(streams.MAGIC_BYTES))
        if compressed:
            await workers.run(
                "inflate", self._scale, source=str(self._path), target=str(self._scratch), limit=MAX_BYTES
            )
            self._path = self._scratch
        await asyncio.to_thread(self._list)
        if "manifest.json" in self._members:
            return self._saved_image()
        if "index.json" not in self._members:
            raise InvalidArgument("it has no manifest.json or index.json: make it with `docker save`")
        index = oci.parse(oci.ImageManifest, self._read("index.json"), "index.json")
        _check_one(
            {entry.digest for entry in index.manifests if entry.platform.fits and not entry.platform.variant}
        )

        async def read(_: str, entry: oci.Descriptor) -> bytes:
            return self._read(_blob_name(entry))

        return await oci.descend(index, read)

    async def layer(self, layer: oci.Descriptor, scratch: Path) -> oci.Span:
        return self._layers.get(layer.digest) or self._span(_blob_name(layer), layer.digest)

    def _saved_image(self) -> oci.Image:
        entries = oci.parse(RootModel[list[_Saved]], self._read("manifest.json"), "manifest.json").root
        if not entries:
            raise InvalidArgument("it holds no image")
        _check_one({entry.config for entry in entries})
        # Its name is the only digest that the config has.
        name = posixpath.basename(entries[0].config).removesuffix(".json").removeprefix("sha256:")
        digest = f"sha256:{name}" if len(name) == 64 else ""
        config = oci.parse(oci.ImageConfig, self._read(entries[0].config), "config", digest)
        if len(entries[0].layers) != len(config.rootfs.diff_ids):
            raise InvalidArgument("its manifest and its config list different numbers of layers")
        self._layers = dict(zip(config.rootfs.diff_ids, map(self._span, entries[0].layers), strict=True))
        layers = [
            oci.Descriptor(digest=name, size=self._layers[name].size) for name in config.rootfs.diff_ids
        ]
        return oci.Image(config, layers)

    def _list(self) -> None:
        try:
            with self._path.open("rb") as file, tarfile.TarFile(fileobj=file, tarinfo=streams.Entry) as tar:
                for count, member in enumerate(tar):
                    if count >= MAX_MEMBERS:
                        raise InvalidArgument(f"it has over {MAX_MEMBERS} files: make it with `docker save`")
                    self._members[posixpath.normpath(member.name)] = member
        except tarfile.TarError as error:
            raise InvalidArgument(f"it is cut short, or is no tar file: {error}") from None

    def _span(self, name: str, digest: str = "") -> oci.Span:
        member = self._members.get(posixpath.normpath(name))
        # A layer that occurs twice is saved once.
        if member and (member.issym() or member.islnk()):
            folder = posixpath.dirname(name) if member.issym() else ""
            member = self._members.get(posixpath.normpath(posixpath.join(folder, member.linkname)))
        if not member or not member.isreg():
            raise InvalidArgument(f"it lacks the file {name[:200]!r}")
        return oci.Span(self._path, member.offset_data, member.size, digest)

    def _read(self, name: str) -> bytes:
        span = self._span(name)
        if span.size > oci.MAX_DOCUMENT_BYTES:
            raise InvalidArgument(f"its {name[:200]!r} has more than {oci.MAX_DOCUMENT_BYTES >> 20} MiB")
        with self._path.open("rb") as file:
            return os.pread(file.fileno(), span.size, span.offset)


def _blob_name(entry: oci.Descriptor) -> str:
    return f"blobs/{entry.digest.replace(':', '/')}"


def _check_one(images: set[str]) -> None:
    if len(images) > 1:
        raise InvalidArgument(f"it holds {len(images)} images: save one alone")
