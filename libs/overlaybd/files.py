"""Writing to local files."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

FALLOC_FL_KEEP_SIZE = 0x1
FALLOC_FL_PUNCH_HOLE = 0x2

_libc = ctypes.CDLL(None)


def write_fully(fd: int, offset: int, data: bytes | memoryview) -> None:
    done = os.pwrite(fd, data, offset)
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)


def punch_hole(fd: int, offset: int, length: int) -> None:
    """Gives the room back where the file system can. The range's content is undefined afterwards."""
    mode = FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE
    _libc.fallocate(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length))


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[int]:
    """A descriptor of an empty file at `path`, which is removed if the block fails."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    try:
        yield fd
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    finally:
        os.close(fd)
