"""The nodelet's hold on its loader, which it starts only once somebody has a request for it."""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import structlog

from aenv_core.config import Settings
from aenv_core.settings_types import Address
from aenv_core.tasks import Tasks
from aenv_nodelet.disks import messages, remote
from aenv_nodelet.disks.children import spawn
from aenv_nodelet.images import logins

log = structlog.get_logger()

STDERR = 2
RETRY_SECONDS = 0.5


class LoaderLink:
    def __init__(self, settings: Settings, token: str, layers: Path, limit: int) -> None:
        self._layers = layers
        # What the present loader last said of its work.
        self.figures: messages.Message = {"misses": 0, "cached": 0, "fetched": {}, "peers": 0}
        self._needed = asyncio.Event()
        self._writer: asyncio.StreamWriter | None = None
        self._sharing = b""
        self._orders = {
            "node": settings.node.id,
            "scheduler": str(settings.scheduler_address),
            "store": str(settings.store_address),
            "token": token,
            "tls": settings.tls.model_dump(mode="json"),
            "limit": limit,
            "deadline_scale": settings.deadline_scale,
            "log_level": settings.log_level,
            "images": settings.images.model_dump_json(),
            "environment": logins.environment(),
        }

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        path, tasks = self._layers / remote.SOCKET, Tasks()
        path.unlink(missing_ok=True)
        with socket.socket(socket.AF_UNIX) as listener:
            with messages.short_address(path) as address:
                listener.bind(address)
            listener.listen(socket.SOMAXCONN)
            listener.setblocking(False)
            tasks.spawn(self._supervise(listener))
            try:
                yield
            finally:
                await tasks.cancel()
                path.unlink(missing_ok=True)

    def share(self, listen: Address) -> None:
        """Has the loader serve peers at that UDP address, and fetch from them. So it always runs."""
        self._sharing = messages.encode({"share": str(listen)})
        self._needed.set()
        if self._writer and not self._writer.is_closing():
            self._writer.write(self._sharing)

    async def _supervise(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            if not self._sharing:
                self._needed.clear()
            loop.add_reader(listener.fileno(), self._needed.set)
            try:
                await self._needed.wait()
            finally:
                loop.remove_reader(listener.fileno())
            try:
                log.error("the loader died", status=await self._run(listener))
            except OSError as error:
                log.error("cannot start the loader", cause=str(error))
            # Those who wait are hung up on, or a loader that never starts would hold them for good.
            with contextlib.suppress(OSError):
                while True:
                    listener.accept()[0].close()
            await asyncio.sleep(RETRY_SECONDS)

    async def _run(self, listener: socket.socket) -> int | None:
        ours, theirs = socket.socketpair()
        with theirs:
            reader, self._writer = await asyncio.open_unix_connection(sock=ours)
            with contextlib.closing(self._writer):
                process = spawn("loader.process", [theirs, listener], self._layers, output=STDERR)
                theirs.close()
                try:
                    self._writer.write(messages.encode(self._orders) + self._sharing)
                    with contextlib.suppress(ConnectionError):
                        while (line := await reader.readline()).endswith(b"\n"):
                            self.figures = json.loads(line)
                finally:
                    await process.kill()
        return process.returncode
