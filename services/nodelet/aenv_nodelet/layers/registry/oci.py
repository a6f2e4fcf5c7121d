"""The JSON documents that describe an image, as OCI and Docker both write them."""

import hashlib
import platform
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, Protocol, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.alias_generators import to_camel, to_pascal

from aenv_core.errors import Corrupt, InvalidArgument, Unsupported
from aenv_core.guest import DEFAULT_PATH
from aenv_core.references import DIGEST
from aenv_core.v1 import build_pb2
from aenv_core.v1.store_pb2 import Recipe

MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
MAX_DOCUMENT_BYTES = 8 << 20
MAX_RECIPE_BYTES = 512 << 10
# Raised when the same image would give another recipe.
RECIPE_VERSION = 2
# Docker stops at 127.
MAX_LAYERS = 255
MAX_INDEX_DEPTH = 4
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())

Nanoseconds = Annotated[int, Field(ge=0, lt=1 << 63)]
# Docker also takes one string.
Words = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]
Digest = Annotated[str, Field(pattern=f"^{DIGEST}$")]


class Document(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        """Go writes an empty list as null."""
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields


class Platform(Document):
    os: str = "linux"
    architecture: str = ARCHITECTURE
    variant: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))[:60]

    @property
    def fits(self) -> bool:
        return (self.os, self.architecture) == ("linux", ARCHITECTURE)


class Descriptor(Document):
    media_type: str = ""
    digest: Digest
    size: int = Field(ge=0)
    annotations: dict[str, str] = {}
    platform: Platform = Platform()


class ImageManifest(Document):
    """An index has `manifests`, and an image has the rest."""

    schema_version: int = 2
    manifests: list[Descriptor] = []
    config: Descriptor | None = None
    layers: list[Descriptor] = []


class Healthcheck(Document):
    model_config = ConfigDict(alias_generator=to_pascal)

    test: list[str] = []
    interval: Nanoseconds = 0
    timeout: Nanoseconds = 0
    start_period: Nanoseconds = 0
    start_interval: Nanoseconds = 0
    retries: int = Field(0, ge=0, lt=1 << 32)


class RunConfig(Document):
    model_config = ConfigDict(alias_generator=to_pascal)

    env: list[str] = []
    user: str = ""
    working_dir: str = ""
    entrypoint: Words = []
    cmd: Words = []
    shell: Words = []
    healthcheck: Healthcheck = Healthcheck()
    on_build: list[str] = []
    labels: dict[str, str | None] = {}
    exposed_ports: dict[str, object] = {}
    volumes: dict[str, object] = {}
    stop_signal: str = ""


class RootFs(Document):
    diff_ids: list[Digest] = []


class ImageConfig(Platform):
    author: str = ""
    config: RunConfig = RunConfig()
    rootfs: RootFs


@dataclass(frozen=True)
class Image:
    config: ImageConfig
    # Lowest first.
    layers: list[Descriptor]

    def __post_init__(self) -> None:
        if not self.config.fits:
            raise _no_platform([self.config])
        if len(self.layers) != len(self.config.rootfs.diff_ids):
            raise InvalidArgument("its manifest and its config list different numbers of layers")
        if len(self.layers) > MAX_LAYERS:
            raise InvalidArgument(f"it has {len(self.layers)} layers, and the most is {MAX_LAYERS}")
        if self.recipe.ByteSize() > MAX_RECIPE_BYTES:
            raise InvalidArgument(f"its configuration takes more than {MAX_RECIPE_BYTES >> 10} KiB")

    @property
    def recipe(self) -> Recipe:
        run = self.config.config
        pairs = (entry.partition("=") for entry in run.env)
        env = {"PATH": DEFAULT_PATH} | {name: value for name, equals, value in pairs if name and equals}
        config = build_pb2.ImageConfig(
            **run.model_dump(include={"entrypoint", "cmd", "shell", "on_build", "stop_signal"}),
            labels={name: value or "" for name, value in run.labels.items()},
            exposed_ports=sorted(run.exposed_ports),
            volumes=sorted(run.volumes),
            author=self.config.author,
        )
        if (check := run.healthcheck).test:
            times = {f"{name}_ns": value for name, value in check if name not in ("test", "retries")}
            config.healthcheck.CopyFrom(
                build_pb2.Healthcheck(test=check.test, retries=check.retries, **times)
            )
        workdir = "/" + run.working_dir.lstrip("/")
        return Recipe(env=env, user=run.user or "root", workdir=workdir, config=config)

    @property
    def chain_ids(self) -> list[str]:
        """For each layer, a digest of its content and of all the content below it."""
        ids: list[str] = []
        for diff_id in self.config.rootfs.diff_ids:
            ids.append(digest_of(f"{ids[-1]} {diff_id}".encode()) if ids else diff_id)
        return ids


class Span(NamedTuple):
    """Where a layer's bytes are on this node."""

    path: Path
    offset: int
    size: int
    # Empty if only the unpacked content has one.
    digest: str


class Origin(Protocol):
    """A registry, or an archive."""

    async def image(self) -> Image: ...

    async def layer(self, layer: Descriptor, scratch: Path) -> Span:
        """Unchecked. It may be written to `scratch`, which the caller deletes."""


D = TypeVar("D", bound=BaseModel)


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def parse(kind: type[D], data: bytes, what: str, digest: str = "") -> D:
    if digest and digest_of(data) != digest:
        raise Corrupt(f"its {what} does not match the digest {digest}")
    try:
        return kind.model_validate_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:100]
        raise InvalidArgument(f"its {what} is malformed: {place} {first['msg']}".replace("  ", " ")) from None


async def descend(top: ImageManifest, read: Callable[[str, Descriptor], Awaitable[bytes]]) -> Image:
    """Follows indexes to this host's image. `read` takes "manifests" or "blobs", and what to read there."""
    manifest = top
    for _ in range(MAX_INDEX_DEPTH):
        if not manifest.manifests:
            break
        # A variant such as amd64/v3 asks more of the CPU, so the plainest wins.
        fitting = [entry for entry in manifest.manifests if entry.platform.fits]
        if not fitting:
            raise _no_platform([entry.platform for entry in manifest.manifests])
        chosen = min(fitting, key=lambda entry: entry.platform.variant)
        manifest = parse(ImageManifest, await read("manifests", chosen), "manifest", chosen.digest)
    if manifest.schema_version != 2:
        raise Unsupported(
            f"its manifest has schema {manifest.schema_version}: push it again with a newer tool"
        )
    if not manifest.config or not any(kind in manifest.config.media_type for kind in ("image", "octet")):
        raise InvalidArgument("it is not a container image")
    config = parse(ImageConfig, await read("blobs", manifest.config), "config", manifest.config.digest)
    return Image(config, manifest.layers)


def _no_platform(offered: list[Platform]) -> InvalidArgument:
    names = sorted({str(entry) for entry in offered if entry.os != "unknown"})[:20]
    return InvalidArgument(f"it has no platform linux/{ARCHITECTURE}, only {', '.join(names)}")
