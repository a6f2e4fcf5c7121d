"""Unpacking tar archives for ADD. As in Docker, an archive is told by its content, and not by its name."""

import contextlib
import lzma
import os
import shutil
import tarfile
import zlib
from collections.abc import Iterator

import zstandard

from aenv_envd.building.dockerfile import MOUNT_POINTS, sources
from aenv_envd.errors import INVALID, Refusal
from aenv_envd.system.accounts import User

_DAMAGE = (tarfile.TarError, EOFError, KeyError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
_ATTRIBUTE = "SCHILY.xattr."


def is_the_kernels(path: str) -> bool:
    return path.split("/")[1] in MOUNT_POINTS


def is_archive(path: str) -> bool:
    with contextlib.suppress(*_DAMAGE):
        if os.path.isfile(path):
            with _opened(path) as archive:
                return archive.next() is not None
    return False


def unpack(path: str, destination: str, owner: User | None) -> None:
    unpacked = []

    def admit(member: tarfile.TarInfo, _: str) -> tarfile.TarInfo | None:
        member.name = os.path.normpath(f"/./{member.name}")
        if member.name == "/" or is_the_kernels(os.path.join(destination, member.name[1:])):
            return None
        if member.islnk():
            member.linkname = os.path.normpath(f"/./{member.linkname}")
        if owner:
            member.uid, member.gid = owner.uid, owner.gid
        if not sources.is_folder(member.name):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(member.name)
        elif not member.isdir():
            shutil.rmtree(member.name)
        unpacked.append(member)
        return member

    try:
        with _opened(path) as archive, _rooted_at(destination):
            archive.extractall("/", numeric_owner=True, filter=admit)
            for member in unpacked:
                _set_attributes(member)
    except _DAMAGE as error:
        raise Refusal(INVALID, f"cannot unpack {os.path.basename(path)}: {error}") from None


def _set_attributes(member: tarfile.TarInfo) -> None:
    for key, value in member.pax_headers.items():
        with contextlib.suppress(OSError):
            if key.startswith(_ATTRIBUTE):
                os.setxattr(member.name, key[len(_ATTRIBUTE) :], os.fsencode(value), follow_symlinks=False)


@contextlib.contextmanager
def _opened(path: str) -> Iterator[tarfile.TarFile]:
    """`tarfile` learns zstd only in Python 3.14."""
    with open(path, "rb") as file:
        is_zstd = file.peek().startswith(zstandard.FRAME_HEADER)
        stream = (
            zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True) if is_zstd else file
        )
        with tarfile.open(fileobj=stream, mode="r|" if is_zstd else "r:*", errorlevel=2) as archive:
            yield archive


@contextlib.contextmanager
def _rooted_at(folder: str) -> Iterator[None]:
    """No name or link in an archive leads out of its destination."""
    os.chdir("/")
    os.chroot(folder)
    try:
        yield
    finally:
        os.chroot(".")
