"""The nodelet's hold on one block server."""

import asyncio
import contextlib
import itertools
import json
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

import structlog

from aenv_core.errors import AenvError, TimedOut, Unavailable, Unsupported
from aenv_nodelet.disks import messages, ublk_transport
from aenv_nodelet.disks.children import spawn
from aenv_nodelet.linux import mounts
from aenv_nodelet.linux.processes import Process

log = structlog.get_logger()

GREETING_SECONDS = 60
DEAD = messages.failure(Unavailable("its block server is gone"))


class ServerLink:
    """`home` holds the server's socket, mount and log; `tops` its writable layers."""

    def __init__(
        self, home: Path, layers: Path, tops: Path, deadline_scale: float, failed: Callable[[str, str], None]
    ) -> None:
        """`failed` is given a device's name and the cause, when it first gives an I/O error."""
        self._failed = failed
        self._greeting_seconds = GREETING_SECONDS * deadline_scale
        # As opposed to found running.
        self.spawned = False
        self._home = home
        self._layers = layers
        self._tops = tops
        self._process: Process | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._listening: asyncio.Task[None] | None = None
        self._numbers = itertools.count()
        self._waiting: dict[int, asyncio.Future[messages.Message]] = {}

    @property
    def alive(self) -> bool:
        return self._listening is not None and not self._listening.done()

    async def start(self) -> dict[str, str]:
        """Finds the running server or starts one, and returns its devices' paths."""
        self._home.mkdir(exist_ok=True)
        try:
            hello = await self._connect()
        except (FileNotFoundError, ConnectionError, Unavailable):
            await self.stop()
            self._spawn()
            self.spawned = True
            try:
                hello = await self._connect()
            except (ConnectionError, Unavailable):
                raise AenvError(f"cannot start a block server: {self.last_words()}") from None
        if hello["version"] != messages.VERSION:
            raise Unsupported("a block server of another release is running: stop the node with that release")
        self._process = self._process or Process(hello["pid"])
        return dict(hello["devices"])

    async def call(self, action: str, verb: str, **arguments: object) -> Any:
        """The request is carried out even if the caller is cancelled."""
        reply: asyncio.Future[messages.Message] = asyncio.get_running_loop().create_future()
        if self._writer and self.alive and not self._writer.is_closing():
            number = next(self._numbers)
            self._waiting[number] = reply
            self._writer.write(messages.encode({"id": number, "verb": verb, **arguments}))
        else:
            reply.set_result(DEAD)
        return messages.result(await reply, action)

    async def wait(self) -> None:
        """Returns once the server is gone."""
        if self._listening:
            await asyncio.wait([self._listening])

    async def detach(self) -> None:
        if self._writer:
            self._writer.close()
        if self._listening:
            self._listening.cancel()
        await self.wait()
        self._fail_waiting()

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
        with socket.socket(socket.AF_UNIX) as listener, (self._home / "log").open("wb") as output:
            with messages.short_address(self._home / "control") as address:
                listener.bind(address)
            listener.listen()
            folders = (self._home, self._layers, self._tops)
            self._process = spawn("disks.server", [listener], *folders, output=output.fileno())

    async def _connect(self) -> Any:
        with messages.short_address(self._home / "control") as address:
            reader, self._writer = await asyncio.open_unix_connection(address, limit=messages.MAX_BYTES)
        self._listening = asyncio.create_task(self._listen(reader))
        try:
            async with asyncio.timeout(self._greeting_seconds):
                return await self.call("greet a block server", "hello")
        except TimeoutError:
            raise TimedOut(
                f"the block server in {self._home} does not answer, or has another nodelet"
            ) from None

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                message = json.loads(line)
                if "trouble" in message:
                    log.error("a device gave an I/O error", device=message["trouble"], cause=message["text"])
                    self._failed(message["trouble"], message["text"])
                elif not (reply := self._waiting.pop(message["id"])).done():
                    reply.set_result(message)
        self._fail_waiting()

    def _fail_waiting(self) -> None:
        while self._waiting:
            if not (reply := self._waiting.popitem()[1]).done():
                reply.set_result(DEAD)
