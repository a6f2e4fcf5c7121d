"""Objects as files in one folder, which replicas may share.

An object is written under drafts/, flushed, and then renamed or linked into place, so no lock is needed.
"""

import asyncio
import contextlib
import errno
import itertools
import os
import secrets
import shutil
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import BinaryIO, ParamSpec, TypeVar

from aenv_core.errors import NoCapacity, Unavailable

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Another replica may remove a folder, which it has just emptied, between our making it and using it.
_PLACING_ATTEMPTS = 100
# Blobs leave the smaller of these free, as a node and the scheduler may share the disk. Small objects may use
# the reserve, since collection must write some before it frees anything.
_RESERVE_SHARE = 0.05
_RESERVE_BYTES = 1 << 30
_WRITE_BEHIND_BYTES = 16 << 20


class PosixFs:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._drafts = root / "drafts"

    async def get(self, key: str) -> bytes | None:
        return await self._run(_unless_missing, (self._root / key).read_bytes)

    async def size(self, key: str) -> int | None:
        status = await self._run(_unless_missing, (self._root / key).stat)
        return status.st_size if status else None

    async def read(self, key: str, start: int, stop: int, step: int) -> AsyncGenerator[bytes, None]:
        file = await self._run(_unless_missing, lambda: (self._root / key).open("rb"))
        if file is None:
            return
        with file:
            file.seek(start)
            for offset in range(start, stop, step):
                if data := await self._run(file.read, min(step, stop - offset)):
                    yield data

    async def put(self, key: str, data: bytes, *, if_absent: bool = False) -> bool:
        def write() -> bool:
            file = self._begin()
            try:
                file.write(data)
                return self._commit(file, key, if_absent)
            finally:
                _discard(file)

        return await self._run(write)

    async def put_stream(self, key: str, size: int, pieces: AsyncIterator[bytes]) -> None:
        def append(data: bytes) -> None:
            # At each piece, as others write to the disk meanwhile.
            self._check_room(size - file.tell())
            file.write(data)
            if file.tell() % _WRITE_BEHIND_BYTES < len(data):
                # Starts writing what is new, and drops what has been written. So the flush at the end is
                # short, and a large blob does not push the guests' files out of the page cache.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        file = await self._run(self._begin)
        try:
            async for data in pieces:
                await self._run(append, data)
            await self._run(self._commit, file, key, False)
        finally:
            await asyncio.shield(self._run(_discard, file))

    async def delete(self, key: str) -> bool:
        def remove() -> bool:
            path = self._root / key
            try:
                path.unlink()
            except FileNotFoundError:
                return False
            with contextlib.suppress(FileNotFoundError):
                _flush_folder(path.parent)
            with contextlib.suppress(OSError):  # up to the first folder that is not empty
                for folder in Path(key).parents[:-2]:
                    (self._root / folder).rmdir()
            return True

        return await self._run(remove)

    async def keys(self, prefix: str, after: str, limit: int) -> list[str]:
        def walk(folder: str) -> Iterator[str]:
            entries = _unless_missing(lambda: list(os.scandir(self._root / folder))) or []
            for key in sorted(folder + entry.name + "/" * entry.is_dir() for entry in entries):
                if key.endswith("/") and (key > after or after.startswith(key)):
                    yield from walk(key)
                elif key > after:
                    yield key

        return await self._run(lambda: list(itertools.islice(walk(prefix), limit)))

    async def sweep(self, idle_seconds: float) -> None:
        def remove_idle() -> None:
            for draft in self._drafts.glob("*"):
                with contextlib.suppress(FileNotFoundError):
                    if draft.stat().st_mtime <= time.time() - idle_seconds:
                        draft.unlink()

        await self._run(remove_idle)

    def _begin(self) -> BinaryIO:
        # The repository holds guests' memory, so it is closed to other users.
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._drafts.mkdir(exist_ok=True)
        return (self._drafts / secrets.token_hex(16)).open("xb")

    def _check_room(self, wanted: int) -> None:
        disk = shutil.disk_usage(self._drafts)
        reserve = min(int(disk.total * _RESERVE_SHARE), _RESERVE_BYTES)
        if disk.total and disk.free - wanted < reserve:  # some file systems give no size
            raise NoCapacity(
                f"cannot write to the repository in {self._root}: its disk is full, "
                f"as {wanted >> 20} MiB more would leave less than {reserve >> 20} MiB free"
            )

    def _commit(self, file: BinaryIO, key: str, if_absent: bool) -> bool:
        file.flush()
        os.fsync(file.fileno())
        path = self._root / key
        for attempts_left in reversed(range(_PLACING_ATTEMPTS)):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
            except (FileNotFoundError, FileExistsError):
                if attempts_left:
                    continue
                raise
            try:
                (os.link if if_absent else os.replace)(file.name, path)
                break
            except FileExistsError:
                # Over NFS, a link that was made can be reported as a conflict with itself.
                if os.fstat(file.fileno()).st_nlink == 1:
                    return False
                break
            except FileNotFoundError:
                if not attempts_left:
                    raise
        # Every folder on the way, as one that another replica has just made may not be on disk yet.
        for folder in Path(key).parents:
            with contextlib.suppress(FileNotFoundError):
                _flush_folder(self._root / folder)
        return True

    async def _run(
        self, work: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        try:
            return await asyncio.to_thread(work, *args, **kwargs)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise NoCapacity(
                    f"cannot write to the repository in {self._root}: its disk is full"
                ) from None
            raise Unavailable(f"cannot use the repository in {self._root}: {error.strerror}") from None


def _unless_missing(work: Callable[[], Result]) -> Result | None:
    try:
        return work()
    except FileNotFoundError:
        return None


def _discard(draft: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # closing flushes, which fails again on a full disk
        draft.close()
    Path(draft.name).unlink(missing_ok=True)


def _flush_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
