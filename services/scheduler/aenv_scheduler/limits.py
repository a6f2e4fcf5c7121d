"""Validation of requests. docs/reference/e2b.md lists the limits."""

import re
from collections.abc import Mapping, Sequence
from itertools import permutations

from aenv_core import egress, networks
from aenv_core.errors import InvalidArgument
from aenv_core.guest import HIBERNATE_KEY
from aenv_core.tables import MAX_CPU_COUNT, MAX_DISK_MIB, MAX_MEMORY_MIB, MIN_MEMORY_MIB
from aenv_core.v1.sandbox_pb2 import Drive, Expiry, Resources, SandboxSpec

DEFAULT_TIMEOUT_SECONDS = 300
MAX_TIMEOUT_SECONDS = 365 * 86400
MAX_METADATA_PAIRS = 256
MAX_METADATA_KEY_BYTES = 1024
MAX_METADATA_BYTES = 64 << 10
MAX_VARIABLES = 4096
# Linux refuses to start a program with a longer NAME=value, and by default with over 2 MiB of them.
MAX_VARIABLE_BYTES = (128 << 10) - 1
MAX_ENV_BYTES = 512 << 10
MAX_DRIVES = 8
MAX_PATH_BYTES = 1024
MAX_FORKS = 128
# Over all copies of a private network.
MAX_FORKED_MEMBERS = 512
# Each pair of a snapshot's is a ref in the store.
MAX_SNAPSHOT_PAIRS = 32
MAX_SNAPSHOT_METADATA_BYTES = 16 << 10
MAX_GUEST_PATH_BYTES = 4096
MAX_BATCH = 100
DEFAULT_PAGE = 100
MAX_PAGE = 1000

# The value goes into a header, so it has no space and no control character.
_REQUEST_HOST = re.compile(r"(?:[A-Za-z0-9._:\[\]-]|\$\{PORT\}){0,255}")


def check_spec(spec: SandboxSpec) -> None:
    check_metadata(spec.metadata)
    if (choice := spec.metadata.get(HIBERNATE_KEY, "true")) not in ("true", "false"):
        raise InvalidArgument(f'the metadata {HIBERNATE_KEY} is {choice[:40]!r}, not "true" or "false"')
    _check_env(spec.env)
    _check_size(spec.resources)
    check_drives(spec.drives)
    check_expiry(spec.on_expiry)
    if spec.HasField("retention_seconds"):
        check_retention(spec.retention_seconds)
    if not _REQUEST_HOST.fullmatch(spec.request_host):
        raise InvalidArgument(
            f"the request host {spec.request_host[:80]!r} is not a host of up to 255 characters with an "
            "optional port, in which only ${PORT} is replaced"
        )
    egress.validate(spec.egress)
    if spec.private_network.ByteSize():
        networks.validate(spec.private_network)


def check_labels(metadata: Mapping[str, str]) -> None:
    """A snapshot's or a build's."""
    check_metadata(metadata, MAX_SNAPSHOT_PAIRS, MAX_SNAPSHOT_METADATA_BYTES)


def check_metadata(
    metadata: Mapping[str, str], pairs: int = MAX_METADATA_PAIRS, most: int = MAX_METADATA_BYTES
) -> None:
    if len(metadata) > pairs:
        raise InvalidArgument(f"the metadata has {len(metadata)} pairs, and the most is {pairs}")
    for key in metadata:
        if not 0 < len(key.encode()) <= MAX_METADATA_KEY_BYTES:
            raise InvalidArgument(
                f"the metadata key {key[:40]!r} is not 1 to {MAX_METADATA_KEY_BYTES} bytes long"
            )
    if (size := _bytes(metadata)) > most:
        raise InvalidArgument(f"the metadata takes {size} bytes, and the most is {most}")


def check_path(path: str) -> None:
    if path[:1] != "/" or ".." in parts_of(path) or "\0" in path or len(path.encode()) > MAX_GUEST_PATH_BYTES:
        raise InvalidArgument(
            f'the path {path[:80]!r} is not absolute, holds ".." or a NUL, '
            f"or is over {MAX_GUEST_PATH_BYTES} bytes"
        )


def check_expiry(expiry: int) -> None:
    if expiry not in Expiry.values():
        raise InvalidArgument(f"{expiry} is not one of the things that can happen on expiry")


def check_retention(seconds: int) -> None:
    if not seconds:
        raise InvalidArgument("the retention is 0 seconds, and the least is 1: leave it out for the default")


def check_fork_count(count: int) -> None:
    if not 1 <= count <= MAX_FORKS:
        raise InvalidArgument(f"cannot fork {count} children: the count must be from 1 to {MAX_FORKS}")


def check_within(size: Resources, largest: Resources, action: str) -> None:
    """In `largest`, 0 means no limit."""
    if 0 < largest.cpu_count < size.cpu_count:
        raise InvalidArgument(
            f"cannot {action} with {size.cpu_count} CPUs: its maxCpuCount is {largest.cpu_count}"
        )
    if 0 < largest.memory_mib < size.memory_mib:
        raise InvalidArgument(
            f"cannot {action} with {size.memory_mib} MiB: its maxMemoryMB is {largest.memory_mib}"
        )


def timeout(seconds: int, given: bool = True) -> int:
    if seconds > MAX_TIMEOUT_SECONDS:
        raise InvalidArgument(
            f"the timeout is {seconds} seconds, and the most is {MAX_TIMEOUT_SECONDS} (a year)"
        )
    return seconds if given else DEFAULT_TIMEOUT_SECONDS


def page_size(size: int) -> int:
    if size > MAX_PAGE:
        raise InvalidArgument(f"the page size is {size}, and the most is {MAX_PAGE}")
    return size or DEFAULT_PAGE


def _check_env(env: Mapping[str, str]) -> None:
    if len(env) > MAX_VARIABLES:
        raise InvalidArgument(f"the environment has {len(env)} variables, and the most is {MAX_VARIABLES}")
    for name, value in env.items():
        if not name or "=" in name or "\0" in name:
            # What follows an equals sign may be a secret.
            shown = "".join(name.partition("=")[:2])[:40]
            raise InvalidArgument(f'the variable name {shown!r} is empty, or holds "=" or a NUL')
        if "\0" in value:
            raise InvalidArgument(f"the value of the variable {name[:40]!r} holds a NUL")
        if len(f"{name}={value}".encode()) > MAX_VARIABLE_BYTES:
            raise InvalidArgument(f"the variable {name[:40]!r} takes more than {MAX_VARIABLE_BYTES} bytes")
    if (size := _bytes(env)) > MAX_ENV_BYTES:
        raise InvalidArgument(f"the environment takes {size} bytes, and the most is {MAX_ENV_BYTES}")


def parts_of(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def check_drives(drives: Sequence[Drive]) -> None:
    if len(drives) > MAX_DRIVES:
        raise InvalidArgument(f"there are {len(drives)} drives, and the most is {MAX_DRIVES}")
    for drive in drives:
        for what, path in (("mount path", drive.mount_path), ("sub path", drive.sub_path)):
            # CRIU names a mount as mnt[<path>].
            plain = path.isprintable() and "]" not in path and ".." not in parts_of(path)
            if not plain or len(path.encode()) > MAX_PATH_BYTES:
                raise InvalidArgument(
                    f'the {what} {path[:80]!r} is over {MAX_PATH_BYTES} bytes, or holds "..", "]" or a '
                    "control character"
                )
        top = "".join(parts_of(drive.mount_path)[:1])
        if not drive.mount_path.startswith("/") or top in ("", "dev", "proc", "sys"):
            raise InvalidArgument(
                f"the mount path {drive.mount_path[:80]!r} must be below /, outside /dev, /proc and /sys"
            )
    for outer, inner in permutations([parts_of(drive.mount_path) for drive in drives], 2):
        if inner[: len(outer)] == outer:
            raise InvalidArgument(f"a drive's mount path is within another's, /{'/'.join(outer)}")


def _check_size(size: Resources) -> None:
    if size.cpu_count > MAX_CPU_COUNT:
        raise InvalidArgument(f"the CPU count is {size.cpu_count}, and the most is {MAX_CPU_COUNT}")
    if size.memory_mib and not MIN_MEMORY_MIB <= size.memory_mib <= MAX_MEMORY_MIB:
        raise InvalidArgument(
            f"the memory is {size.memory_mib} MiB, and must be from {MIN_MEMORY_MIB} to {MAX_MEMORY_MIB}"
        )
    if size.disk_mib > MAX_DISK_MIB:
        raise InvalidArgument(f"the disk is {size.disk_mib} MiB, and the most is {MAX_DISK_MIB}")


def _bytes(pairs: Mapping[str, str]) -> int:
    return sum(len(key.encode()) + len(value.encode()) for key, value in pairs.items())
