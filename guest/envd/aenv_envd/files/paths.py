"""What a client's path means. Files are handled as root: the user picks the home and the owner, no more."""

import errno
import os

from aenv_envd.errors import INVALID, Refusal
from aenv_envd.system.accounts import User

_PATH_BYTES = 4096


def resolve(path: str, user: User, workdir: str) -> str:
    """A relative path starts at the home. Only an empty one means the working directory."""
    path = path or workdir
    if "\0" in path:
        raise Refusal(INVALID, "a path must not hold a NUL character")
    if len(path) > _PATH_BYTES:
        raise Refusal(INVALID, f"a path must not be over {_PATH_BYTES} bytes")
    if path == "~" or path.startswith("~/"):
        path = f".{path[1:]}"
    elif path.startswith("~"):
        raise Refusal(INVALID, f"cannot expand {path}: only ~ and ~/ name a home")
    return "/" + os.path.normpath(os.path.join(user.home, path)).lstrip("/")


def make_folders(path: str, user: User) -> None:
    """Like `mkdir -p`, and the new folders are the user's."""
    missing = []
    while not os.path.isdir(path):
        missing.append(path)
        path = os.path.dirname(path)
    for folder in reversed(missing):
        try:
            os.mkdir(folder, 0o755)
        except FileExistsError:
            if not os.path.isdir(folder):
                raise OSError(errno.ENOTDIR, os.strerror(errno.ENOTDIR)) from None
        else:
            os.chown(folder, user.uid, user.gid)
