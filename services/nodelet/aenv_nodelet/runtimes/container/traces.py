"""Removing the traces that a restore leaves in the guest's files.

CRIU makes deleted files again in order to open them, and binds sockets anew, which changes the times of their
folders. It also leaves the links that it made to open files that had lost their name but had another.
"""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from aenv_nodelet.runtimes.container.criu_pb2 import File, Remap
from aenv_nodelet.runtimes.container.state import open_below

# Two magic numbers open an image; each entry follows its length.
IMAGE_HEADER_BYTES = 8
ENTRY_LENGTH = struct.Struct("I")

Names = tuple[bytes, ...]


class Traces:
    def __init__(self, state: Path, root: int) -> None:
        """Notes how things are, before CRIU touches the disk."""
        self._root = root
        remaps = list(map(Remap.FromString, _entries(state / "remap-fpath.img")))
        deleted = {remap.file_id for remap in remaps}
        links = {remap.stand_in_id for remap in remaps if remap.way == Remap.LINKED}
        self._links: list[Names] = []
        touched: set[Names] = set()
        for file in map(File.FromString, _entries(state / "files.img")):
            if file.id in links:
                self._links.append(_names(file.regular.path))
            if file.id in deleted or file.id in links:
                touched.add(_names(file.regular.path)[:-1])
            elif name := file.unix_socket.name.partition(b"\0")[0]:
                touched.add(_names(os.path.join(file.unix_socket.folder, name)))
        self._times: dict[Names, tuple[int, int]] = {}
        for names in {path[:length] for path in touched for length in range(len(path) + 1)}:
            with self._beside(names) as (folder, name):
                status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                self._times[names] = (status.st_atime_ns, status.st_mtime_ns)

    def remove(self) -> None:
        for names in self._links:
            with self._beside(names) as (folder, name):
                os.unlink(name, dir_fd=folder)
        for names, times in self._times.items():
            with self._beside(names) as (folder, name):
                os.utime(name, ns=times, dir_fd=folder, follow_symlinks=False)

    @contextlib.contextmanager
    def _beside(self, names: Names) -> Iterator[tuple[int, bytes]]:
        """The path's folder and last name. If there is no such folder the block fails, which is ignored."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            folder = -1
            with contextlib.suppress(OSError):
                if b".." not in names:
                    folder = open_below(self._root, list(names[:-1]), os.O_PATH | os.O_DIRECTORY)
                    stack.callback(os.close, folder)
            yield folder, names[-1] if names else b"."


def _names(path: bytes) -> Names:
    return tuple(filter(None, path.split(b"/")))


def _entries(image: Path) -> Iterator[bytes]:
    data = image.read_bytes() if image.exists() else b""
    at = IMAGE_HEADER_BYTES
    while at + ENTRY_LENGTH.size <= len(data):
        (length,) = ENTRY_LENGTH.unpack_from(data, at)
        at += ENTRY_LENGTH.size + length
        yield data[at - length : at]
