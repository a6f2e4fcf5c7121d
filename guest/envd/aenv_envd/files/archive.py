"""Copying files in and out as a tar stream, as Docker's daemon does. A client runs this as a command.

Its arguments are VERB PATH OWNER MERGE, and then any folders to make first. The verbs:

    stat  prints a line of JSON about the path
    get   prints that line, and then the archive
    put   unpacks its input there. An empty OWNER keeps the archive's. With an empty MERGE, a folder does not
          replace a file, nor a file a folder

It exits with 2 if the path does not exist, and with 3 if the request is wrong.
"""

import contextlib
import io
import json
import lzma
import os
import shutil
import stat
import sys
import tarfile
import zlib
from typing import Any

from aenv_envd.errors import Refusal
from aenv_envd.system import accounts

MISSING, WRONG = 2, 3
_KERNELS = ("/dev", "/proc", "/sys")


class _Wrong(Exception):
    pass


class _Archive(tarfile.TarFile):
    def chown(self, member: tarfile.TarInfo, path: Any, numeric_owner: bool) -> None:
        """A container has fewer ids than a host, so a file whose owner does not fit stays root's."""
        with contextlib.suppress(OSError, OverflowError):
            os.lchown(path, member.uid, member.gid)


def _describe(path: str) -> None:
    status = os.lstat(path)
    target = os.path.realpath(path) if stat.S_ISLNK(status.st_mode) else ""
    facts = {"size": status.st_size, "mode": status.st_mode, "mtimeNs": status.st_mtime_ns, "target": target}
    print(json.dumps(facts), flush=True)


def _get(path: str) -> None:
    def admit(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.mtime, member.name = int(member.mtime), member.name.removeprefix("./" * (path == "/"))
        is_hidden = source == "/" and os.path.normpath(f"/{os.path.dirname(member.name)}") in _KERNELS
        return None if is_hidden else member

    _describe(path)
    name = os.path.basename(path.rstrip("/")) or "."
    source = os.path.realpath(path) if path.endswith(("/", "/.")) else path
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", bufsize=1 << 16) as archive:
        archive.add(source, name, filter=admit)


def _put(folder: str, owner: str, merge: bool) -> None:
    def admit(member: tarfile.TarInfo, _: str) -> tarfile.TarInfo | None:
        member.name = _within(member.name)
        member.linkname = _within(member.linkname) if member.islnk() else member.linkname
        if user:
            member.uid, member.gid = user.uid, user.gid
        if member.name == ".":
            return None
        if os.path.lexists(member.name):
            is_folder = stat.S_ISDIR(os.lstat(member.name).st_mode)
            if is_folder != member.isdir() and not merge:
                kinds = ("directory", "non-directory")[:: 1 if is_folder else -1]
                path = os.path.join(folder, member.name)
                raise _Wrong(f'cannot overwrite {kinds[0]} "{path}" with {kinds[1]} "{folder}"')
            if not is_folder:
                os.unlink(member.name)
            elif not member.isdir():
                shutil.rmtree(member.name)
        return member

    if not stat.S_ISDIR(os.stat(folder).st_mode):
        raise _Wrong("extraction point is not a directory")
    os.chdir(folder)
    user = accounts.find(owner) if owner else None
    source = io.BufferedReader(io.FileIO(0))
    if source.peek():
        with _Archive.open(fileobj=source, mode="r|*", bufsize=1 << 16, errorlevel=2) as archive:
            archive.extractall(filter=admit)


def _within(name: str) -> str:
    if (relative := os.path.normpath(name.lstrip("/"))).split("/")[0] == "..":
        raise _Wrong(f"the archive's {name!r} is outside its folder")
    return relative


def main(verb: str, path: str, owner: str, merge: str, *folders: str) -> int:
    # The C library would look names up with the image's modules.
    vars(tarfile).update(pwd=None, grp=None)
    for folder in folders:
        with contextlib.suppress(OSError):  # the container's start will tell
            os.makedirs(folder)
    try:
        os.stat(path, follow_symlinks=verb == "put")
    except (FileNotFoundError, NotADirectoryError):
        return MISSING
    try:
        if verb == "put":
            _put(path, owner, bool(merge))
        else:
            (_get if verb == "get" else _describe)(path)
    except (_Wrong, Refusal, tarfile.ReadError, EOFError, zlib.error, lzma.LZMAError) as error:
        print(error, file=sys.stderr)
        return WRONG
    except (OSError, tarfile.TarError, KeyError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
