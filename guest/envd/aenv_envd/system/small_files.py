"""Reading and writing files of the kernel and of /etc. In an odd image any of them may be anything."""

import contextlib
import os
import stat

_LARGEST = 16 << 20


def read(path: str) -> str:
    """A regular file's text, or nothing if it cannot be had."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (FileNotFoundError, NotADirectoryError, ProcessLookupError, PermissionError):
        return ""
    data = bytearray()
    try:
        if stat.S_ISREG(os.fstat(fd).st_mode):
            while len(data) < _LARGEST and (piece := os.read(fd, 32768)):
                data += piece
    except ProcessLookupError:
        return ""
    finally:
        os.close(fd)
    return data.decode("utf-8-sig", "surrogateescape")


def tell_kernel(path: str, text: str) -> None:
    """For settings that are good to have, and that the kernel may refuse."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_WRONLY)
        try:
            os.write(fd, text.encode())
        finally:
            os.close(fd)


def replace(path: str, text: str, mode: int = 0o644) -> None:
    """Leaves the old file or the new one, even on a full disk. A link at `path` is replaced, not followed."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    draft = f"{path}.envd"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, mode), "wb") as file:
            if os.path.isfile(path):
                old = os.stat(path)
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            file.write(text.encode(errors="surrogateescape"))
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise


def append_line(path: str, line: str) -> None:
    old = read(path)
    separator = "\n" if old and not old.endswith("\n") else ""
    replace(os.path.realpath(path), f"{old}{separator}{line}\n")
