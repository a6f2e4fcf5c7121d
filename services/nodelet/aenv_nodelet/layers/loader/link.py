"""The nodelet's hold on its loader, which it starts only once somebody has a request for it."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import structlog

from aenv_core.config import Settings
from aenv_core.errors import Unavailable
from aenv_core.settings_types import Address
from aenv_core.tasks import Tasks
from aenv_nodelet.children import messages
from aenv_nodelet.children.helpers import Helper, supervise
from aenv_nodelet.layers import remote
from aenv_nodelet.layers.registry import logins

log = structlog.get_logger()

GONE = Unavailable("the loader is gone")


class LoaderLink:
    def __init__(self, settings: Settings, token: str, layers: Path, limit: int) -> None:
        self._layers = layers
        # What the present loader last said of its work.
        self.figures: messages.Message = {"misses": 0, "cached": 0, "fetched": {}, "peers": 0}
        self._needed = asyncio.Event()
        self._scale = settings.deadline_scale
        self._helper: Helper | None = None
        # The address at which it serves peers, if it does.
        self._sharing = ""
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
        with messages.listen(path) as listener:
            listener.setblocking(False)
            tasks.spawn(supervise("the loader", lambda: self._replace(listener)))
            try:
                yield
            finally:
                await tasks.cancel()
                if self._helper:
                    await self._helper.close()
                path.unlink(missing_ok=True)

    def share(self, listen: Address) -> None:
        """Has the loader serve peers at that UDP address, and fetch from them. So it always runs."""
        self._sharing = str(listen)
        self._needed.set()
        if self._helper:
            self._helper.send("share", address=self._sharing)

    async def _replace(self, listener: socket.socket) -> Helper:
        if self._helper:
            await self._helper.close()
            log.error("the loader died", status=self._helper.process.returncode)
            self._helper = None
        # Those who wait are hung up on and try again, or a loader that never starts would hold them for good.
        with contextlib.suppress(OSError):
            while True:
                listener.accept()[0].close()
        if not self._sharing:
            await self._await_request(listener)
        helper = self._helper = Helper.spawn(
            f"{__package__}.process",
            listener,
            self._layers,
            gone=GONE,
            deadline_scale=self._scale,
            on_notice=self.figures.update,
        )
        helper.send("start", **self._orders)
        if self._sharing:
            helper.send("share", address=self._sharing)
        return helper

    async def _await_request(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        self._needed.clear()
        loop.add_reader(listener.fileno(), self._needed.set)
        try:
            await self._needed.wait()
        finally:
            loop.remove_reader(listener.fileno())
