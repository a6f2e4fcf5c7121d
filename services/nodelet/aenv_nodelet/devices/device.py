"""One open disk or memory file, whatever shows it to the kernel."""

import asyncio
import errno
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

from aenv_nodelet.devices.trim import Trim
from aenv_nodelet.layers.remote import Missing, once_loaded
from overlaybd import Disk

T = TypeVar("T")

# A write waits this long for the host's full disk. The control loop ends a writer sooner than that.
ROOM_SECONDS = 15
RETRY_SECONDS = 0.1


class NoRoom(OSError):
    """The host's disk is full. Like Missing, it puts a request off."""


def failure_file(home: Path, name: str) -> Path:
    """A server makes this file before it first fails a request of the device, and writes the cause in it."""
    return home / f"failed-{hashlib.sha256(name.encode()).hexdigest()[:32]}"


@dataclass(eq=False)
class Device:
    name: str
    disk: Disk
    layer_ids: list[str]
    writable: bool
    report: Callable[[str, Exception], None]
    # The first, whose traceback is dropped as it holds the request's data.
    trouble: Exception | None = None
    abandoned: bool = False
    # How many reads and writes the kernel has asked for.
    requests: int = 0
    # From when its file system is asked for free blocks, until they are dropped.
    trim: Trim | None = None
    _waiting: set[asyncio.Task[object]] = field(default_factory=set)

    @property
    def waits(self) -> bool:
        """Whether a request waits for the loader, or for room."""
        return bool(self._waiting)

    def write(self, offset: int, data: memoryview) -> None:
        if self.trim:
            self.trim.note_write(offset, len(data))
        try:
            self.disk.write(offset, data)
        except OSError as error:
            raise (NoRoom(*error.args) if error.errno in (errno.ENOSPC, errno.EDQUOT) else error) from None

    def put_off(
        self, cause: Missing | NoRoom, attempt: Callable[[], T], answer: Callable[[T | None], None]
    ) -> None:
        """Answers a request once it can be served, or with None if it fails. Others go on meanwhile."""

        def finish(task: asyncio.Task[T]) -> None:
            self._waiting.remove(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.failed(error)
            answer(None if task.cancelled() or task.exception() else task.result())

        task = asyncio.create_task(_once_possible(cause, attempt))
        task.add_done_callback(finish)
        self._waiting.add(task)
        if self.abandoned:
            task.cancel()

    def abandon(self) -> None:
        """No request waits for blocks any more: a process that is in one cannot be killed."""
        self.abandoned = True
        for task in self._waiting:
            task.cancel()

    def failed(self, error: Exception) -> int:
        """The errno for a request that raised. Only the first is reported: a guest can repeat it at will."""
        if not self.trouble:
            self.trouble = error.with_traceback(None)
            self.report(self.name, error)
        return errno.EIO


async def _once_possible(cause: Missing | NoRoom, attempt: Callable[[], T]) -> T:
    for _ in range(int(ROOM_SECONDS / RETRY_SECONDS)):
        try:
            if isinstance(cause, Missing):
                return await once_loaded(cause, attempt)
            await asyncio.sleep(RETRY_SECONDS)
            return attempt()
        except (Missing, NoRoom) as error:
            cause = error
    raise cause


class Transport(Protocol):
    async def show(self, device: Device) -> Path: ...

    def withdraw(self, path: Path) -> None:
        """From now on the device is not touched, and whoever still holds the path open gets no more data."""
