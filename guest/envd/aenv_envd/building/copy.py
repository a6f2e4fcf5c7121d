"""A build's COPY step. Takes its order as JSON, prints a port, and reads the archive from a connection to it.

The archive is unpacked beside the image's files and then moved into place, as where a file goes depends on
what else there is. No copy of it is ever written, so the step's layer holds only the files.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import stat
import sys
import tarfile
import zlib
from typing import BinaryIO

from aenv_envd.errors import INVALID, Refusal, attempt
from aenv_envd.files import paths
from aenv_envd.system import accounts
from aenv_envd.system.accounts import User

_STAGE = "/.aenv-copy"
_WILDCARD = re.compile(r"(?<!\\)[*?\[]")


def unpack(stream: BinaryIO, stage: str, owner: User, mode: int | None) -> None:
    def adjust(member: tarfile.TarInfo, _: str) -> tarfile.TarInfo:
        for name in (member.name, member.linkname if member.islnk() else ""):
            if name.startswith("/") or ".." in name.split("/"):
                raise Refusal(INVALID, f"the archive holds {name!r}, which is outside the build's context")
        parent = os.path.dirname(os.path.normpath(os.path.join(stage, member.name, "x")))
        if os.path.realpath(parent) != parent:
            raise Refusal(INVALID, f"the archive holds {member.name!r}, which leads through a link")
        member.uid, member.gid = owner.uid, owner.gid
        member.mode = member.mode if mode is None else mode
        return member

    try:
        with tarfile.open(fileobj=stream, mode="r|*", bufsize=1 << 18, errorlevel=2) as archive:
            archive.extractall(stage, numeric_owner=True, filter=adjust)
    except (tarfile.TarError, zlib.error, EOFError, KeyError) as error:
        raise Refusal(INVALID, f"the upload is not a whole tar archive: {error}") from None


def place(stage: str, source: str, destination: str, owner: User, *, into: bool) -> None:
    """A folder gives its content. What a pattern matches keeps its path below the part with no wildcard."""
    parts = os.path.normpath(source).split("/")
    fixed = next((index for index, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
    if os.path.lexists(os.path.join(stage, *parts)):
        fixed = len(parts)
    root = os.path.join(stage, *(re.sub(r"\\(.)", r"\1", part) for part in parts[:fixed]))
    if not os.path.lexists(root):
        raise Refusal(INVALID, f"the upload does not hold {source}")
    if fixed < len(parts) and len(names := os.listdir(root)) == 1 and not _is_folder(f"{root}/{names[0]}"):
        root = f"{root}/{names[0]}"

    if _is_folder(root):
        paths.make_folders(destination, owner)
        _merge(root, destination)
    else:
        if into or os.path.isdir(destination):
            destination = os.path.join(destination, os.path.basename(root))
        paths.make_folders(os.path.dirname(destination), owner)
        _replace(root, destination)


def _is_folder(path: str) -> bool:
    return stat.S_ISDIR(os.lstat(path).st_mode)


def _merge(source: str, target: str) -> None:
    """A folder that is there already, or a link to one, stays as it is and gains the new files."""
    for name in os.listdir(source):
        old, new = os.path.join(source, name), os.path.join(target, name)
        if _is_folder(old) and os.path.isdir(new):
            _merge(old, new)
        else:
            _replace(old, new)


def _replace(old: str, new: str) -> None:
    with attempt(f"write {new}"):
        if os.path.lexists(new):
            os.unlink(new)
        os.rename(old, new)


def _owner(name: str) -> User:
    if name.partition(":")[0] == accounts.E2B_USER:
        accounts.ensure(accounts.E2B_USER)
    owner = accounts.find(name)
    if name.isdecimal() and owner.uid not in accounts.names()[0]:
        owner.gid = owner.uid
    return owner


def main() -> None:
    order = json.loads(sys.argv[1])
    user = accounts.find(order["user"] or "root")
    owner = _owner(order["owner"] or order["user"] or "root")
    given = order["destination"]
    at_home = given == "~" or given.startswith("~/")
    destination = paths.resolve(given if at_home else os.path.join(order["workdir"] or "~", given), user, "")
    with socket.create_server(("", 0)) as server:
        print(server.getsockname()[1], flush=True)
        connection, _ = server.accept()
    os.umask(0o022)
    with attempt("unpack the files"), connection, connection.makefile("rb") as stream:
        os.mkdir(_STAGE)
        try:
            unpack(stream, _STAGE, owner, order["mode"])
            while stream.read(1 << 16):
                pass
            with attempt(f"copy to {destination}"):
                place(_STAGE, order["source"], destination, owner, into=given.endswith(("/", "/.")))
        finally:
            with contextlib.suppress(OSError):
                shutil.rmtree(_STAGE)


if __name__ == "__main__":
    try:
        main()
    except Refusal as refusal:
        sys.exit(refusal.message)
