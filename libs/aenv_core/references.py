"""The names of OCI images, read as Docker reads them."""

import hashlib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from aenv_core.errors import InvalidArgument

DOCKER_HUB = "docker.io"
# Says that a name is an image's, where it could be a template's too.
IMAGE_PREFIX = "docker://"
# Of the templates that are images to `aenv docker`.
IMAGES_NAMESPACE = "docker"
MAX_LENGTH = 512
DIGEST = r"sha256:[0-9a-f]{64}"

_LABEL = r"[a-z0-9](?:[a-z0-9-]*[a-z0-9])?"
_HOST = re.compile(rf"(?:{_LABEL}(?:\.{_LABEL})*|\[[0-9a-f:]+\])(?::([0-9]{{1,5}}))?")
_PART = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
_REST = re.compile(rf"({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST}))?", re.ASCII)


class Reference(NamedTuple):
    registry: str
    repository: str
    # One of these two is empty.
    tag: str
    digest: str

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}" + (f"@{self.digest}" if self.digest else f":{self.tag}")

    @classmethod
    def parse(cls, text: str) -> "Reference":
        if len(text) > MAX_LENGTH:
            raise InvalidArgument(f"an image's name has at most {MAX_LENGTH} characters")
        name = text.strip().removeprefix(IMAGE_PREFIX)
        registry, _, rest = name.partition("/") if names_registry(name) else (DOCKER_HUB, "", name)
        host, match = _HOST.fullmatch(registry := canonical_host(registry)), _REST.fullmatch(rest)
        if not host or not match or int(host[1] or 0) > 65535:
            raise InvalidArgument(
                f"{text[:200]!r} is not an image's name: expected [registry/]repository[:tag][@sha256:digest]"
                ", with the repository in lower case"
            )
        repository, tag, digest = match.groups("")
        if registry == DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(registry, repository, "" if digest else tag or "latest", digest)


def names_registry(text: str) -> bool:
    first, slash, _ = text.partition("/")
    return bool(slash) and ("." in first or ":" in first or first == "localhost")


def canonical_host(host: str) -> str:
    host = host.lower()
    return DOCKER_HUB if host in ("index.docker.io", "registry-1.docker.io") else host


def listed(patterns: Iterable[str], registry: str, repository: str) -> bool:
    """A pattern is a host, with or without a port, or a host and the first parts of a repository."""
    names = (registry, re.sub(r":[0-9]+$", "", registry))
    for pattern in patterns:
        host, _, path = pattern.partition("/")
        host_fits = any(name == host or fnmatchcase(name, host) for name in names)
        if host_fits and (not path or fnmatchcase(f"{repository}/", f"{path}/*")):
            return True
    return False


def template_of(image: Reference) -> str:
    """The template that holds this image for `aenv docker`. An image's name is too long and free for one."""
    hint = re.sub(r"[^\w.-]", "-", f"{image.repository.rpartition('/')[2]}-{image.tag}")[:100]
    return f"{IMAGES_NAMESPACE}/{hint}-{hashlib.sha256(str(image).encode()).hexdigest()[:16]}"
