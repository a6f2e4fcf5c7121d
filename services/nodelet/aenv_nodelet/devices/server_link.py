"""The nodelet's hold on one block server."""

import asyncio
import contextlib
import os
import shutil
import signal
import socket
from collections.abc import Callable
from pathlib import Path

import structlog

from aenv_core.errors import AenvError, TimedOut, Unavailable, Unsupported
from aenv_core.folders import SERVER_PID_FILE, find_server
from aenv_nodelet.children import messages
from aenv_nodelet.children.helpers import KILL_SECONDS, Helper, run_module
from aenv_nodelet.children.process import Process
from aenv_nodelet.devices import server, ublk_transport
from aenv_nodelet.devices.device import failure_file
from aenv_nodelet.linux import mounts

log = structlog.get_logger()

GREETING_SECONDS = 60
GONE = Unavailable("its block server is gone")


class ServerLink:
    """`home` holds the server's socket, mount and log; `tops` its writable layers."""

    helper: Helper

    def __init__(
        self, home: Path, layers: Path, tops: Path, deadline_scale: float, failed: Callable[[], None]
    ) -> None:
        """`failed` is called when a device first gives an I/O error."""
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
        self._process = self._find()
        try:
            return await self._connect()
        except (FileNotFoundError, ConnectionError, Unavailable):
            await self.stop()
        self._spawn()
        try:
            return await self._connect()
        except (ConnectionError, Unavailable):
            raise AenvError(f"cannot start a block server: {self.last_words()}") from None

    def gate(self, name: str) -> Callable[[], str]:
        """A check that says why the device has failed, if it has. It says so before any request fails."""
        helper, file = self.helper, str(failure_file(self._home, name))

        def check() -> str:
            if not helper.alive or helper.process.is_dying():
                return "the server of its disk or memory died"
            return f"its disk failed: {Path(file).read_text()}" if os.access(file, os.F_OK) else ""

        return check

    async def detach(self) -> None:
        if hasattr(self, "helper"):
            await self.helper.detach()

    async def stop(self) -> None:
        """Ends the server and removes all that it left, whether it was alive or had crashed."""
        await self.detach()
        process, self._process = self._process, None
        if process:
            process.send_signal(signal.SIGKILL)
        # A server that waits in the kernel for one of its own requests dies only once that has failed.
        while mounts.unmount(self._home / "files", force=True):
            pass
        if process:
            await process.kill(KILL_SECONDS * self._scale)
        removing = asyncio.ensure_future(asyncio.to_thread(ublk_transport.remove_leftovers, self._home))
        if process and not process.ended:
            log.error("a block server outlives SIGKILL, and is left behind", pid=process.pid)
        else:
            await removing
        for file in [self._home / SERVER_PID_FILE, *self._home.glob("failed-*")]:
            file.unlink(missing_ok=True)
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
        (self._home / SERVER_PID_FILE).write_text(str(self._process.pid))
        self.spawned = True

    def _find(self) -> Process | None:
        """The server that an earlier nodelet started. One that is stopped or hung cannot say who it is."""
        pid = find_server(self._home)
        with contextlib.suppress(ProcessLookupError):
            return Process(pid) if pid else None
        return None

    async def _connect(self) -> dict[str, str]:
        with socket.socket(socket.AF_UNIX) as channel:
            with messages.short_address(self._home / "control") as address:
                channel.connect(address)
            self.helper = Helper(socket.socket(fileno=channel.detach()), GONE, self._note_trouble)
        if self._process:
            self.helper.watch(self._process, self._scale)
        try:
            async with asyncio.timeout(None if self._process else GREETING_SECONDS * self._scale):
                hello = await self.helper.call("greet a block server", "hello")
        except TimeoutError:
            raise TimedOut(f"the block server in {self._home} does not answer") from None
        if hello["version"] != server.VERSION:
            raise Unsupported("a block server of another release is running: stop the node with that release")
        if not self._process:
            self._process = Process(hello["pid"])
            self.helper.watch(self._process, self._scale)
        return dict(hello["devices"])

    def _note_trouble(self, notice: messages.Message) -> None:
        log.error("a device gave an I/O error", device=notice["trouble"], cause=notice["text"])
        self._failed()
