"""The repository's keys, and the checksummed envelope of objects that have no digest.

A digest or a ref's name becomes a key only here, after a check that leaves it no way out of its folder.
docs/internals/repository.md describes the layout.
"""

import hashlib
import re

from aenv_core.errors import Corrupt, InvalidArgument, Unsupported
from aenv_store.backends.interface import Backend

VERSION = 1
MAX_NAME_BYTES = 800
BLOBS, CHUNKS, MANIFESTS = "blobs/", "chunks/", "manifests/"
REFS, LEASES, ROUNDS = "refs/", "leases/", "rounds/"
BALLAST = "ballast"

_DIGEST = re.compile(r"sha256:([0-9a-f]{64})")
_PART = re.compile(r"[A-Za-z0-9_:-][A-Za-z0-9._:-]{0,199}")
_BY_DIGEST = re.compile(r"(?:blobs|chunks|manifests)/([0-9a-f]{2})/(\1[0-9a-f]{62})")
_LEASE = re.compile(r"leases/(node|write)/[a-z0-9][a-z0-9.-]{0,62}")
_ROUND = re.compile(r"rounds/([0-9]{12})")
# A comma is in no name and sorts before all that is, so keys sort as names do, and "a" and "a/b" coexist.
_REF_SUFFIX = ",ref"


async def claim(backend: Backend) -> None:
    """Marks a new repository with the layout's version, and refuses one that has another."""
    mark = f"aenv repository {VERSION}\n".encode()
    found = await backend.get("layout")
    if found is None and not await backend.put("layout", mark, if_absent=True):
        found = await backend.get("layout")
    if found not in (None, mark):
        raise Unsupported(
            f"cannot open the repository: its layout is {found!r:.60}, and not version {VERSION}"
        )


def blob_key(digest: str) -> str:
    return key_in(BLOBS, digest)


def chunks_key(digest: str) -> str:
    return key_in(CHUNKS, digest)


def manifest_key(digest: str) -> str:
    return key_in(MANIFESTS, digest)


def key_in(folder: str, digest: str) -> str:
    if not (match := _DIGEST.fullmatch(digest)):
        raise InvalidArgument(
            f'{digest!r:.90} is not a digest: expected "sha256:" and 64 lower-case hex digits'
        )
    return f"{folder}{match[1][:2]}/{match[1]}"


def digest(key: str) -> str | None:
    """None for an object that is not named by a digest."""
    return f"sha256:{match[2]}" if (match := _BY_DIGEST.fullmatch(key)) else None


def lease_key(holder: str) -> str:
    if not is_lease(key := LEASES + holder):
        raise InvalidArgument(f"{holder!r:.90} cannot hold a lease: expected a node's id")
    return key


def is_lease(key: str) -> bool:
    return bool(_LEASE.fullmatch(key))


def round_key(number: int) -> str:
    return f"{ROUNDS}{number:012}"


def round_number(key: str) -> int | None:
    return int(match[1]) if (match := _ROUND.fullmatch(key)) else None


def ref_key(name: str) -> str:
    if not _is_name(name):
        raise InvalidArgument(
            f"{name!r:.90} is not a ref's name: expected parts of [A-Za-z0-9._:-] joined by slashes, each of "
            f"at most 200 bytes and not starting with a dot, and at most {MAX_NAME_BYTES} bytes in all"
        )
    return REFS + name + _REF_SUFFIX


def ref_folder(prefix: str) -> str:
    if prefix and not (prefix.endswith("/") and _is_name(prefix[:-1])):
        raise InvalidArgument(
            f"{prefix!r:.90} is not a prefix of refs: expected whole parts, ending in a slash"
        )
    return REFS + prefix


def ref_name(key: str) -> str | None:
    """None for a stray object, such as one that an editor or NFS left."""
    name = key.removeprefix(REFS).removesuffix(_REF_SUFFIX)
    return name if key.endswith(_REF_SUFFIX) and _is_name(name) else None


def _is_name(name: str) -> bool:
    return len(name) <= MAX_NAME_BYTES and all(_PART.fullmatch(part) for part in name.split("/"))


def seal(key: str, body: bytes) -> bytes:
    """The checksum covers the key too, so an object that was copied to another's place is refused."""
    checksum = hashlib.sha256(key.encode() + b"\n" + body).hexdigest()
    return f"aenv {VERSION} {checksum}\n".encode() + body


def unseal(key: str, data: bytes) -> bytes:
    body = data.partition(b"\n")[2]
    if seal(key, body) != data:
        raise Corrupt(f"the repository's object {key} is damaged")
    return body
