"""The nodelet's one door to disks and memory files."""

import asyncio
import contextlib
import functools
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import structlog

from aenv_core.config import Settings
from aenv_core.errors import (
    AenvError,
    AlreadyExists,
    InvalidArgument,
    NoCapacity,
    NotFound,
    Unavailable,
)
from aenv_core.tasks import Tasks
from aenv_nodelet.children.helpers import Helper, supervise
from aenv_nodelet.devices import choice
from aenv_nodelet.devices.server_link import ServerLink
from aenv_nodelet.layers import remote
from aenv_nodelet.linux.processes import cores

log = structlog.get_logger()

MAX_NAME = 255


def server_count(settings: Settings) -> int:
    return settings.node.block_server_count(cores())


class BlockService:
    """A sealed layer is the file `layers/<id>`, which may be a `Remote`. A stack lists ids, lowest first.

    Calls on one device take effect in the order that they were made, even those that are cancelled.
    """

    def __init__(self, settings: Settings, layers: Path, run: Path) -> None:
        self.transport: Literal["fuse", "ublk"] = "fuse"
        self._wanted = settings.node.disk_transport
        self._scale = settings.deadline_scale
        self._layers = layers
        self._home = run / "disks"
        self._servers: list[ServerLink] = []
        self._supervisors = Tasks()
        # A name has its server from the moment that it is asked for, and its path once it is open.
        self._owners: dict[str, ServerLink] = {}
        self._paths: dict[str, Path] = {}
        # Set when a device gives its first I/O error, or a block server dies.
        self.failed = asyncio.Event()
        self._losses: asyncio.Queue[list[str]] = asyncio.Queue()

    @classmethod
    async def start(cls, settings: Settings, *, layers: Path, run: Path) -> "BlockService":
        """Starts the block servers, or finds those that an earlier nodelet left."""
        service = cls(settings, layers.absolute(), run.absolute())
        try:
            service.transport = await choice.choose(settings, run)
            await service._start(server_count(settings))
        except BaseException:
            # Those that were found running may be serving sandboxes.
            await service.detach()
            await asyncio.gather(*(server.stop() for server in service._servers if server.spawned))
            raise
        return service

    async def open_disk(self, name: str, stack: Sequence[str], size: int) -> Path:
        """A writable disk: a FUSE file, or a ublk device."""
        try:
            return await self._open(name, stack, size, writable=True, transport=self.transport)
        except NoCapacity as error:
            if (self._wanted, self.transport) != ("auto", "ublk"):
                raise
            log.warning("a disk is served through FUSE instead of ublk", cause=str(error))
            return await self._open(name, stack, size, writable=True, transport="fuse")

    async def open_memory(self, name: str, stack: Sequence[str], size: int) -> Path:
        """A read-only file whose users share one page cache. Opening it again gives the same file."""
        return await self._open(name, stack, size, writable=False, transport="fuse")

    async def seal(self, name: str, layer_id: str) -> bool:
        """Makes the top a layer, under a new top. False if it holds nothing. An error changes nothing."""
        remote.check_ids([layer_id])
        return bool(await self._call(f"seal {name}", "seal", name, layer_id=layer_id))

    async def begin_trim(self, name: str, shared_layers: int) -> list[tuple[int, int]]:
        """Call it before asking the file system for its free blocks.

        Returns the spans to ask about. If there are none, no trim has begun.
        """
        spans = await self._call(f"trim {name}", "begin_trim", name, shared_layers=shared_layers)
        return [(start, end) for start, end in spans]

    async def trim(self, name: str, free: Sequence[tuple[int, int]]) -> None:
        """Discards these ascending extents, but for all that was written since `begin_trim`."""
        await self._call(f"trim {name}", "trim", name, free=list(free))

    async def usage(self, name: str, shared_layers: int) -> list[tuple[int, int]]:
        """`Stack.usage` of the layers above the lowest `shared_layers`."""
        usage = await self._call(f"look at {name}", "usage", name, shared_layers=shared_layers)
        return [(held, shown) for held, shown in usage]

    async def stack(self, name: str) -> list[str]:
        return list(await self._call(f"list the layers of {name}", "stack", name))

    async def replace(self, name: str, old_ids: Sequence[str], new_id: str) -> None:
        """Swaps a run of a live device's layers for their merge."""
        remote.check_ids([new_id])
        await self._call(f"replace layers of {name}", "replace", name, old_ids=list(old_ids), new_id=new_id)

    def gates(self, names: Iterable[str]) -> list[Callable[[], str]]:
        """`ServerLink.gate` for those that are open. Each stays with this opening of its device."""
        return [self._owners[name].gate(name) for name in names if name in self._paths]

    async def load(self, name: str) -> tuple[int, bool]:
        """How many requests the device has had, and whether one waits for the store."""
        requests, waits = await self._call(f"look at {name}", "load", name)
        return requests, waits

    async def abandon(self, name: str) -> None:
        """Fails the device's requests that wait for the loader, now and later. Harmless if it is not open."""
        with contextlib.suppress(NotFound, Unavailable):
            await self._call(f"abandon {name}", "abandon", name)

    async def close(self, name: str) -> None:
        """Drops the top. Harmless if the device is not open."""
        if not (server := self._disown(name)):
            return
        path = self._paths.pop(name, None)
        with contextlib.suppress(Unavailable):
            await server.helper.call(f"close {name}", "close", name=name)
        if path:
            # A look-up makes the kernel drop the file's pages now, rather than when memory is short.
            asyncio.get_running_loop().run_in_executor(None, os.path.exists, path)

    async def devices(self) -> dict[str, Path]:
        return dict(self._paths)

    async def lost(self) -> list[str]:
        """Waits until a block server has died and been replaced, and names the devices that went with it."""
        return await self._losses.get()

    async def detach(self) -> None:
        """Leaves the block servers to the next nodelet."""
        await self._supervisors.cancel()
        await asyncio.gather(*(server.detach() for server in self._servers))

    async def shutdown(self) -> None:
        await self._supervisors.cancel()
        await asyncio.gather(*(server.stop() for server in self._servers))
        self._owners.clear()
        self._paths.clear()
        for folder in (self._home, self._layers / "tops"):
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    async def _start(self, count: int) -> None:
        self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Those beyond `count` are from a nodelet with other settings, and may still serve its sandboxes.
        names = sorted({*map(str, range(count)), *os.listdir(self._home)})
        tops = self._layers / "tops"
        for folder in [top for top in tops.glob("*") if top.name not in names]:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

        self._servers = [
            ServerLink(self._home / name, self._layers, tops / name, self._scale, self.failed.set)
            for name in names
        ]
        found = await asyncio.gather(*(server.start() for server in self._servers), return_exceptions=True)
        for server, paths in zip(self._servers, found, strict=True):
            if isinstance(paths, BaseException):
                raise paths
            self._owners |= dict.fromkeys(paths, server)
            self._paths |= {name: Path(path) for name, path in paths.items()}
            server.names = set(paths)
            replace = functools.partial(self._replace, server)
            self._supervisors.spawn(supervise("a block server", replace, server.helper))

    async def _replace(self, server: ServerLink) -> Helper:
        names = [name for name, owner in self._owners.items() if owner is server]
        lost = [name for name in names if self._disown(name) and self._paths.pop(name, None)]
        log.error("a block server died", devices=len(lost), cause=server.last_words())
        self.failed.set()
        try:
            await server.stop()
            await server.start()
        finally:
            self._losses.put_nowait(lost)
        return server.helper

    def _disown(self, name: str) -> ServerLink | None:
        if server := self._owners.pop(name, None):
            server.names.remove(name)
        return server

    async def _open(
        self, name: str, stack: Sequence[str], size: int, *, writable: bool, transport: str
    ) -> Path:
        if not 0 < len(name) <= MAX_NAME:
            raise InvalidArgument(f"a device's name must have 1 to {MAX_NAME} characters")
        if size <= 0:
            raise InvalidArgument(f"cannot open {name}: its size is {size}")
        remote.check_ids(stack)
        if writable and name in self._owners:
            raise AlreadyExists(f"cannot open {name}: a device of that name is open")
        if name not in self._owners:
            if not (serving := [server for server in self._servers if server.helper.alive]):
                raise Unavailable(f"cannot open {name}: no block server is running")
            self._owners[name] = min(serving, key=lambda server: len(server.names))
            self._owners[name].names.add(name)
        server = self._owners[name]
        request = {
            "name": name,
            "stack": list(stack),
            "size": size,
            "writable": writable,
            "transport": transport,
        }
        try:
            while isinstance(reply := await server.helper.call(f"open {name}", "open", **request), dict):
                await remote.load(self._layers, reply["missing"], remote.START_WAIT_SECONDS * self._scale)
                if self._owners.get(name) is not server:
                    break
        except AenvError:
            if name not in self._paths and self._owners.get(name) is server:
                self._disown(name)
            raise
        if self._owners.get(name) is not server:
            raise Unavailable(f"cannot open {name}: it was closed or lost meanwhile")
        self._paths[name] = path = Path(reply)
        return path

    async def _call(self, action: str, verb: str, name: str, **arguments: object) -> Any:
        if name not in self._owners:
            raise NotFound(f"cannot {action}: no such device is open")
        return await self._owners[name].helper.call(action, verb, name=name, **arguments)
