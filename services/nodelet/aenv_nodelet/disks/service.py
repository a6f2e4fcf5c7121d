"""The nodelet's one door to disks and memory files."""

import asyncio
import contextlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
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
    Unsupported,
)
from aenv_nodelet.disks import remote
from aenv_nodelet.disks.packers import Packers
from aenv_nodelet.disks.server_link import ServerLink
from aenv_nodelet.disks.stacks import MAX_LAYERS
from aenv_nodelet.linux import ublk

log = structlog.get_logger()

LAYER_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
MAX_NAME = 255
MERGE_NICENESS = 10
RETRY_SECONDS = 1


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
        # Apart, so that a capture never queues behind a long merge.
        self._packers = Packers(layers, layers / "drafts", settings.node.block_servers)
        self._mergers = Packers(layers, layers / "drafts", 1, MERGE_NICENESS)
        self._servers: list[ServerLink] = []
        self._serving: list[ServerLink] = []
        self._supervisors: list[asyncio.Task[None]] = []
        # A name has its server from the moment that it is asked for, and its path once it is open.
        self._owners: dict[str, ServerLink] = {}
        self._paths: dict[str, Path] = {}
        # The open devices that have given an I/O error, and its cause.
        self.failures: dict[str, str] = {}
        self.failed = asyncio.Event()
        self._losses: asyncio.Queue[list[str]] = asyncio.Queue()

    @classmethod
    async def start(cls, settings: Settings, *, layers: Path, run: Path) -> "BlockService":
        """Starts the block servers, or finds those that an earlier nodelet left."""
        service = cls(settings, layers.absolute(), run.absolute())
        try:
            await service._start(settings.node.block_servers)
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
        # Whoever restores from layers of memory will pack the next one.
        self._packers.warm()
        return await self._open(name, stack, size, writable=False, transport="fuse")

    async def seal(self, name: str, layer_id: str) -> bool:
        """Makes the top a layer, under a new top. False if it holds nothing. An error changes nothing."""
        _check_ids([layer_id])
        return bool(await self._call(f"seal {name}", "seal", name, layer_id=layer_id))

    async def stack(self, name: str) -> list[str]:
        return list(await self._call(f"list the layers of {name}", "stack", name))

    async def replace(self, name: str, old_ids: Sequence[str], new_id: str) -> None:
        """Swaps a run of a live device's layers for their merge."""
        _check_ids([new_id])
        await self._call(f"replace layers of {name}", "replace", name, old_ids=list(old_ids), new_id=new_id)

    async def abandon(self, name: str) -> None:
        """Fails the device's requests that wait for the loader, now and later. Harmless if it is not open."""
        with contextlib.suppress(NotFound, Unavailable):
            await self._call(f"abandon {name}", "abandon", name)

    async def close(self, name: str) -> None:
        """Drops the top. Harmless if the device is not open."""
        if not (server := self._owners.pop(name, None)):
            return
        path = self._paths.pop(name, None)
        with contextlib.suppress(Unavailable):
            await server.call(f"close {name}", "close", name=name)
        self.failures.pop(name, None)
        if path:
            # A look-up makes the kernel drop the file's pages now, rather than when memory is short.
            asyncio.get_running_loop().run_in_executor(None, os.path.exists, path)

    async def devices(self) -> dict[str, Path]:
        return dict(self._paths)

    async def pack(self, sparse_file: Path, layer_id: str) -> bool:
        """Makes a layer of the file's data runs. False if it has none."""
        _check_ids([layer_id])
        return await self._packers.make(
            f"pack {sparse_file}", "pack", layer_id, source=str(sparse_file.absolute())
        )

    async def merge(self, stack: Sequence[str], size: int, layer_id: str, *, bottom: bool) -> None:
        """Makes one layer of a run of them. Only a run at the `bottom` can do without its zero ranges."""
        _check_ids(stack)
        _check_ids([layer_id])
        action = f"merge {len(stack)} layers"
        await self._mergers.make(action, "merge", layer_id, stack=list(stack), size=size, bottom=bottom)

    async def lost(self) -> list[str]:
        """Waits until a block server has died and been replaced, and names the devices that went with it."""
        return await self._losses.get()

    async def detach(self) -> None:
        """Leaves the block servers to the next nodelet."""
        await self._stop_helpers()
        await asyncio.gather(*(server.detach() for server in self._servers))

    async def shutdown(self) -> None:
        await self._stop_helpers()
        await asyncio.gather(*(server.stop() for server in self._servers))
        self._owners.clear()
        self._paths.clear()
        for folder in (self._home, self._layers / "tops", self._layers / "drafts"):
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)

    def _fail(self, name: str, cause: str) -> None:
        self.failures[name] = cause
        self.failed.set()

    async def _start(self, count: int) -> None:
        if self._wanted != "fuse":
            if not (problem := ublk.problem()):
                self.transport = "ublk"
            elif self._wanted == "ublk":
                raise Unsupported(f"cannot serve disks through ublk: {problem}")
        self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Those beyond `count` are from a nodelet with other settings, and may still serve its sandboxes.
        names = sorted({*map(str, range(count)), *os.listdir(self._home)})
        tops = self._layers / "tops"
        for folder in [self._layers / "drafts", *(top for top in tops.glob("*") if top.name not in names)]:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        (self._layers / "drafts").mkdir(parents=True, exist_ok=True)

        self._servers = [
            ServerLink(self._home / name, self._layers, tops / name, self._scale, self._fail)
            for name in names
        ]
        found = await asyncio.gather(*(server.start() for server in self._servers), return_exceptions=True)
        for server, paths in zip(self._servers, found, strict=True):
            if isinstance(paths, BaseException):
                raise paths
            self._owners |= dict.fromkeys(paths, server)
            self._paths |= {name: Path(path) for name, path in paths.items()}
            self._serving.append(server)
            self._supervisors.append(asyncio.create_task(self._supervise(server)))

    async def _supervise(self, server: ServerLink) -> None:
        while True:
            await server.wait()
            self._serving.remove(server)
            names = [name for name, owner in self._owners.items() if owner is server]
            for name in names:
                del self._owners[name]
            names = [name for name in names if self._paths.pop(name, None)]
            log.error("a block server died", devices=len(names), cause=server.last_words())
            replaced = await _replace(server)
            self._losses.put_nowait(names)
            while not replaced:
                await asyncio.sleep(RETRY_SECONDS)
                replaced = await _replace(server)
            self._serving.append(server)

    async def _stop_helpers(self) -> None:
        for task in self._supervisors:
            task.cancel()
        await asyncio.gather(*self._supervisors, return_exceptions=True)
        await self._packers.close()
        await self._mergers.close()

    async def _open(
        self, name: str, stack: Sequence[str], size: int, *, writable: bool, transport: str
    ) -> Path:
        if not 0 < len(name) <= MAX_NAME:
            raise InvalidArgument(f"a device's name must have 1 to {MAX_NAME} characters")
        if size <= 0:
            raise InvalidArgument(f"cannot open {name}: its size is {size}")
        _check_ids(stack)
        if writable and name in self._owners:
            raise AlreadyExists(f"cannot open {name}: a device of that name is open")
        if name not in self._owners:
            if not self._serving:
                raise Unavailable(f"cannot open {name}: no block server is running")
            load = Counter(self._owners.values())
            self._owners[name] = min(self._serving, key=load.__getitem__)
        server = self._owners[name]
        request = {
            "name": name,
            "stack": list(stack),
            "size": size,
            "writable": writable,
            "transport": transport,
        }
        try:
            while isinstance(reply := await server.call(f"open {name}", "open", **request), dict):
                await remote.load(self._layers, reply["missing"], remote.START_WAIT_SECONDS * self._scale)
                if self._owners.get(name) is not server:
                    break
        except AenvError:
            if name not in self._paths:
                self._owners.pop(name, None)
            raise
        if self._owners.get(name) is not server:
            raise Unavailable(f"cannot open {name}: it was closed or lost meanwhile")
        self._paths[name] = path = Path(reply)
        return path

    async def _call(self, action: str, verb: str, name: str, **arguments: object) -> Any:
        if name not in self._owners:
            raise NotFound(f"cannot {action}: no such device is open")
        return await self._owners[name].call(action, verb, name=name, **arguments)


async def _replace(server: ServerLink) -> bool:
    try:
        await server.stop()
        await server.start()
    except (AenvError, OSError) as error:
        log.error("cannot replace a block server", cause=str(error))
        return False
    return True


def _check_ids(ids: Sequence[str]) -> None:
    if len(ids) > MAX_LAYERS:
        raise InvalidArgument(f"a stack holds at most {MAX_LAYERS} layers, and this one has {len(ids)}")
    for layer_id in ids:
        if not LAYER_ID.fullmatch(layer_id):
            raise InvalidArgument(f"a layer's id is a lower-case UUID, and {layer_id[:80]!r} is not")
