"""Commands and log entries on their way to the scheduler.

They wait in files on the node's tmpfs, so that they outlast the nodelet's crash and the scheduler's absence.
"""

import asyncio
import contextlib
import os
import time
from collections import deque
from pathlib import Path

import structlog
from google.protobuf.message import DecodeError

from aenv_core.errors import AenvError
from aenv_core.tasks import set_or_timeout
from aenv_core.v1.nodelet_pb2 import History
from aenv_core.v1.nodelet_pb2_grpc import NodeRegistryStub

log = structlog.get_logger()

SEND_SECONDS = 1
CALL_SECONDS = 10
FILE_BYTES = 1 << 20
# Beyond this the oldest file is dropped.
MAX_BYTES = 256 << 20


class Outbox:
    def __init__(self, folder: Path, registry: NodeRegistryStub, deadline_scale: float) -> None:
        folder.mkdir(exist_ok=True, mode=0o700)
        self._folder = folder
        self._registry = registry
        self._timeout = CALL_SECONDS * deadline_scale
        # Oldest first, each with its size. The one that is being written is not among them.
        self._files = deque((path, path.stat().st_size) for path in sorted(folder.iterdir()))
        self._bytes = sum(size for _, size in self._files)
        self._open: tuple[Path, int] | None = None
        self._written = self._last = 0
        self._sending = asyncio.Lock()
        self._hurried = asyncio.Event()
        self.takes_commands = True

    def now(self) -> int:
        """In nanoseconds since 1970, and never the same twice."""
        self._last = max(time.time_ns(), self._last + 1)
        return self._last

    def add(self, item: History.Item) -> None:
        item.revision = self.now()
        data = History(items=[item]).SerializeToString()
        try:
            if not self._open:
                path = self._folder / f"{item.revision:020}"
                self._open = path, os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            if os.write(self._open[1], data) < len(data):
                os.ftruncate(self._open[1], self._written)
                raise OSError("its tmpfs is full")
        except OSError as error:
            log.error("a sandbox's history has a gap", cause=str(error))
            return
        self._written += len(data)
        if self._written >= FILE_BYTES:
            self._close_file()

    def hurry(self) -> None:
        self._hurried.set()

    async def flush(self) -> None:
        """Returns once the scheduler has all that was added before the call."""
        async with self._sending:
            self._close_file()
            for path, _ in list(self._files):
                with contextlib.suppress(FileNotFoundError, DecodeError):
                    await self._registry.PutHistory(
                        History.FromString(path.read_bytes()), timeout=self._timeout
                    )
                if self._files and self._files[0][0] == path:
                    self._drop_oldest()

    async def send_forever(self) -> None:
        failing = False
        while True:
            await set_or_timeout(self._hurried, SEND_SECONDS)
            self._hurried.clear()
            try:
                await self.flush()
                failing = False
            except AenvError as error:
                if not failing:
                    log.warning("cannot send the history of sandboxes yet", error=str(error))
                failing = True

    def _close_file(self) -> None:
        if self._open:
            os.close(self._open[1])
            self._files.append((self._open[0], self._written))
            self._open, self._bytes, self._written = None, self._bytes + self._written, 0
        while self._bytes > MAX_BYTES:
            log.error("the history of sandboxes has a gap", cause="the scheduler has not taken it in time")
            self._drop_oldest()

    def _drop_oldest(self) -> None:
        path, size = self._files.popleft()
        self._bytes -= size
        path.unlink(missing_ok=True)
