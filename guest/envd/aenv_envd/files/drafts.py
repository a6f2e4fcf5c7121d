"""A file's new content, kept aside until all of it has come.

Renaming a draft over the old file would part that file from its hard links, mounts, attributes and readers,
and watchers would see another file come. So a whole draft is copied into the old file. A draft has no name,
so nothing is left of it however its upload, or its sandbox, ends.
"""

import asyncio
import contextlib
import ctypes
import errno
import os
import weakref

from aenv_envd import limits
from aenv_envd.errors import INVALID, Refusal
from aenv_envd.files import metadata, paths
from aenv_envd.system.accounts import User
from aenv_envd.system.libc import checked, libc
from aenv_envd.waking import Turns
from aenv_envd.web.multipart import Reader

# CRIU cannot capture a nameless file of 4 GiB, so a draft is in parts. A new file is the first part itself,
# and needs room for a second copy of only one later part at a time.
FIRST_PART_BYTES = 3072 * limits.MIB
LATER_PART_BYTES = 256 * limits.MIB
_FALLOC_FL_KEEP_SIZE = 1

# By real path. Two drafts that were copied into one file at once would be mixed.
_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()


async def write(path: str, read: Reader, user: User, labels: dict[str, str]) -> None:
    draft = _Draft(path, user)
    try:
        await draft.receive(read)
    except BaseException:
        draft.close()
        raise
    # A restore cancels the request. That must not leave half of a copy.
    await asyncio.shield(draft.commit(labels))


class _Draft:
    def __init__(self, path: str, user: User) -> None:
        self._path = path
        self._user = user
        # The content is that of these open files, and then the tail. A small file has only a tail.
        self._parts: list[int] = []
        self._tail = b""
        self._room_in_last_part = 0

    async def receive(self, read: Reader) -> None:
        turns = Turns()
        while piece := await read():
            if len(self._tail) > limits.UPLOAD_MEMORY_BYTES:
                self._spill()
            self._tail += piece
            await turns.give_way()

    async def commit(self, labels: dict[str, str]) -> None:
        with contextlib.closing(self):
            async with _locks.setdefault(os.path.realpath(self._path), asyncio.Lock()):
                self._prepare_place()
                is_new = not os.path.lexists(self._path)
                try:
                    await self._fill(labels, is_new=is_new)
                except OSError:
                    if is_new:
                        with contextlib.suppress(OSError):
                            os.unlink(self._path)
                    raise

    def close(self) -> None:
        while self._parts:
            os.close(self._parts.pop())

    def _prepare_place(self) -> None:
        path = self._path
        paths.make_folders(os.path.dirname(path), self._user)
        if os.path.exists(path) and not os.path.isfile(path):
            raise Refusal(
                INVALID, f"cannot write {path}: it is {'a directory' if os.path.isdir(path) else 'special'}"
            )

    def _spill(self) -> None:
        if self._room_in_last_part <= 0:
            self._prepare_place()
            self._room_in_last_part = LATER_PART_BYTES if self._parts else FIRST_PART_BYTES
            self._parts.append(_open_nameless(self._path))
        _write_all(self._parts[-1], self._tail)
        self._room_in_last_part -= len(self._tail)
        self._tail = b""

    def _name_first_part(self) -> bool:
        """False if there is none, or it lies on another mount, or CRIU has restored it."""
        if not self._parts:
            return False
        try:
            # Only with a `dir_fd`, which an absolute path ignores, does Python follow the link in /proc.
            os.link(f"/proc/self/fd/{self._parts[0]}", self._path, src_dir_fd=self._parts[0])
        except OSError:
            return False
        os.close(self._parts.pop(0))
        return True

    async def _fill(self, labels: dict[str, str], *, is_new: bool) -> None:
        is_begun = is_new and self._name_first_part()
        size = sum(os.fstat(part).st_size for part in self._parts) + len(self._tail)
        fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY, 0o644)
        try:
            old = os.fstat(fd)
            if not is_new:
                _check_room(fd, size)
            if (old.st_uid, old.st_gid) != (self._user.uid, self._user.gid):
                os.fchown(fd, self._user.uid, self._user.gid)
            metadata.replace(fd, labels)
            if is_begun:
                os.lseek(fd, 0, os.SEEK_END)
            elif old.st_size or not size:
                os.ftruncate(fd, 0)
            if self._parts and not is_new:
                _reserve(fd, size)
            turns = Turns()
            while self._parts:
                os.lseek(self._parts[0], 0, os.SEEK_SET)
                while block := os.read(self._parts[0], 256 * limits.KIB):
                    _write_all(fd, block)
                    await turns.give_way()
                os.close(self._parts.pop(0))
            _write_all(fd, self._tail)
        finally:
            os.close(fd)


def _open_nameless(path: str) -> int:
    """Beside the file, or on the root disk if the file's folder is on another disk or takes no such file."""
    folder = os.path.dirname(os.path.realpath(path) if os.path.islink(path) else path)
    if not os.path.exists(path) or os.stat(path).st_dev == os.stat(folder).st_dev:
        try:
            return os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o644)
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EROFS, errno.EACCES, errno.EPERM):
                raise
    return os.open("/", os.O_TMPFILE | os.O_RDWR, 0o644)


def _check_room(fd: int, size: int) -> None:
    """/proc, and some FUSE file systems, have no blocks to count."""
    disk = os.fstatvfs(fd)
    if disk.f_blocks and size > disk.f_bavail * disk.f_frsize + os.fstat(fd).st_blocks * 512:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _reserve(fd: int, size: int) -> None:
    """Keeps other writers from taking the room during the copy, where the file system can."""
    with contextlib.suppress(OSError):
        checked(libc.fallocate(fd, _FALLOC_FL_KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size)))


def _write_all(fd: int, data: bytes) -> None:
    while data:
        data = data[os.write(fd, data) :]
