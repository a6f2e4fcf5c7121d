"""The nodelet's hold on one block server."""

import asyncio
import contextlib
import shutil
import socket
from collections.abc import Callable
from pathlib import Path

import structlog

from aenv_core.errors import AenvError, TimedOut, Unavailable, Unsupported
from aenv_nodelet.children import messages
from aenv_nodelet.children.helpers import Helper, run_module
from aenv_nodelet.children.process import Process
from aenv_nodelet.devices import server, ublk_transport
from aenv_nodelet.linux import mounts

log = structlog.get_logger()

GREETING_SECONDS = 60
GONE = Unavailable("its block server is gone")


class ServerLink:
    """`home` holds the server's socket, mount and log; `tops` its writable layers."""

    helper: Helper

    def __init__(
        self, home: Path, layers: Path, tops: Path, deadline_scale: float, failed: Callable[[str, str], None]
    ) -> None:
        """`failed` is given a device's name and the cause, when it first gives an I/O error."""
        self._failed = failed
        self._scale = deadline_scale
        # As opposed to re-adopted.
        self.spawned = False
        # The devices that it has open, or has been asked to open.
        self.names: set[str] = set()
        self._home = home
        self._layers = layers
        self._tops = tops
        self._process: Process | None = None

    async def start(self) -> dict[str, str]:
        """Re-adopts the running server or starts one, and returns its devices' paths."""
        self._home.mkdir(exist_ok=True)
        try:
            return await self._connect()
        except (FileNotFoundError, ConnectionError, Unavailable):
            await self.stop()
        self._spawn()
        try:
            return await self._connect()
        except (ConnectionError, Unavailable):
            raise AenvError(f"cannot start a block server: {self.last_words()}") from None

    async def detach(self) -> None:
        if hasattr(self, "helper"):
            await self.helper.detach()

    async def stop(self) -> None:
        """Ends the server and removes all that it left, whether it was alive or had crashed."""
        if self._process:
            await self._process.kill()
            self._process = None
        await self.detach()
        while mounts.unmount(self._home / "files"):
            pass
        await asyncio.to_thread(ublk_transport.remove_leftovers, self._home)
        (self._home / "control").unlink(missing_ok=True)
        await asyncio.to_thread(shutil.rmtree, self._tops, ignore_errors=True)

    def last_words(self) -> str:
        with contextlib.suppress(OSError, IndexError):
            return (self._home / "log").read_text(errors="replace").strip().splitlines()[-1]
        return "it logged nothing"

    def _spawn(self) -> None:
        (self._home / "files").mkdir(exist_ok=True)
        self._tops.mkdir(parents=True, exist_ok=True)
        # We make the socket, so a server that is still starting can be found, and only a dead one refuses.
        with messages.listen(self._home / "control") as listener, (self._home / "log").open("wb") as output:
            arguments = (listener, self._home, self._layers, self._tops)
            self._process = run_module(server.__name__, arguments, output.fileno())
        self.spawned = True

    async def _connect(self) -> dict[str, str]:
        with socket.socket(socket.AF_UNIX) as channel:
            with messages.short_address(self._home / "control") as address:
                channel.connect(address)
            self.helper = Helper(socket.socket(fileno=channel.detach()), GONE, self._note_trouble)
        try:
            async with asyncio.timeout(GREETING_SECONDS * self._scale):
                hello = await self.helper.call("greet a block server", "hello")
        except TimeoutError:
            raise TimedOut(
                f"the block server in {self._home} does not answer, or has another nodelet"
            ) from None
        if hello["version"] != server.VERSION:
            raise Unsupported("a block server of another release is running: stop the node with that release")
        self._process = self._process or Process(hello["pid"])
        self.helper.watch(self._process, self._scale)
        return dict(hello["devices"])

    def _note_trouble(self, notice: messages.Message) -> None:
        log.error("a device gave an I/O error", device=notice["trouble"], cause=notice["text"])
        self._failed(notice["trouble"], notice["text"])
