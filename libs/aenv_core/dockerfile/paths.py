"""Paths that an instruction names."""

import posixpath

from aenv_core.errors import InvalidArgument

# As in Linux.
MAX_CHARACTERS = 4096


def checked(path: str) -> str:
    if len(path) > MAX_CHARACTERS:
        raise InvalidArgument(f"{path[:60]!r} is longer than {MAX_CHARACTERS} characters")
    return path


def clean(path: str) -> str:
    """As Go does it. POSIX would keep two slashes at the start."""
    return posixpath.normpath("/." + path if path.startswith("/") else path)


def in_sandbox(path: str, workdir: str) -> str:
    """Without a working directory, a relative path starts at the home, and the guest resolves its ".."."""
    joined = posixpath.join(workdir or "~", path)
    return checked(clean(joined) if joined.startswith("/") else joined)


def in_origin(path: str) -> str:
    """From the root of a context, a stage or an image. No ".." leads out of it."""
    return checked(clean(f"/{path}"))
