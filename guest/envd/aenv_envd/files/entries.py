"""Describes a file as an EntryInfo."""

import os
import stat
import time

from aenv_envd.files import metadata
from aenv_envd.system import accounts
from aenv_envd.web.connection import Request

_TYPES = {stat.S_IFREG: "FILE_TYPE_FILE", stat.S_IFDIR: "FILE_TYPE_DIRECTORY"}
# A protobuf Timestamp holds the years 1 to 9999.
_EARLIEST, _LATEST = -62_135_596_800, 253_402_300_799


def _timestamp(nanoseconds: int) -> str:
    seconds, fraction = divmod(nanoseconds, 10**9)
    moment = time.gmtime(min(max(seconds, _EARLIEST), _LATEST))
    return f"{moment.tm_year:04}{time.strftime('-%m-%dT%H:%M:%S', moment)}.{fraction:09}Z"


class Describer:
    """Lasts for one reply, as it reads the names of users and groups once."""

    def __init__(self, request: Request) -> None:
        self._users, self._groups = accounts.names()
        # The Python SDK up to 1.5.2 fails on any field that it does not know.
        self._minimal = request.headers.get("user-agent") == "connect-python"

    def describe(self, path: str) -> dict[str, object]:
        own = target = os.lstat(path)
        permissions = stat.filemode(own.st_mode)
        link: dict[str, object] = {}
        if stat.S_ISLNK(own.st_mode):
            permissions = f"L{permissions[1:]}"
            link["symlinkTarget"] = os.path.realpath(path)
            if os.path.exists(path):
                target = os.stat(path)
        # A link has its target's type. The SDKs would leave a dangling one with no type out of a listing.
        other_type = "FILE_TYPE_SYMLINK" if link else "FILE_TYPE_UNSPECIFIED"
        entry: dict[str, object] = {
            "name": os.path.basename(path) or "/",
            "type": _TYPES.get(stat.S_IFMT(target.st_mode), other_type),
            "path": path,
        }
        if self._minimal:
            return entry
        if found := metadata.read(path):
            entry["metadata"] = found
        return entry | {
            "size": str(own.st_size),
            "mode": target.st_mode & 0o777,
            "permissions": permissions,
            "owner": self._users.get(own.st_uid, str(own.st_uid)),
            "group": self._groups.get(own.st_gid, str(own.st_gid)),
            "modifiedTime": _timestamp(own.st_mtime_ns),
            **link,
        }
