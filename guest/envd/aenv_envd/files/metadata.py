"""A file's metadata: X-Metadata-<key> headers on upload, kept as extended attributes."""

import errno
import os

from aenv_envd import limits
from aenv_envd.errors import INVALID, Refusal

_HEADER = "x-metadata-"
_ATTRIBUTE = "user.e2b."
_KEY_BYTES = 255 - len(_ATTRIBUTE)


def from_headers(headers: dict[str, str]) -> dict[str, str]:
    found = {name.removeprefix(_HEADER): value for name, value in headers.items() if name.startswith(_HEADER)}
    if not all(0 < len(key) <= _KEY_BYTES for key in found):
        raise Refusal(INVALID, f"a metadata key must have 1 to {_KEY_BYTES} characters")
    if (
        sum(len(os.fsencode(_ATTRIBUTE + key + value)) for key, value in found.items())
        > limits.METADATA_BYTES
    ):
        raise Refusal(INVALID, f"a file's metadata must not be over {limits.METADATA_BYTES} bytes")
    return found


def _attributes(file: str | int) -> list[str]:
    try:
        return [name for name in os.listxattr(file) if name.startswith(_ATTRIBUTE)]
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []


def read(path: str) -> dict[str, str]:
    try:
        return {
            name.removeprefix(_ATTRIBUTE): os.fsdecode(os.getxattr(path, name)) for name in _attributes(path)
        }
    except OSError:
        return {}


def replace(fd: int, metadata: dict[str, str]) -> None:
    for name in _attributes(fd):
        os.removexattr(fd, name)
    for key, value in metadata.items():
        os.setxattr(fd, _ATTRIBUTE + key, os.fsencode(value))
