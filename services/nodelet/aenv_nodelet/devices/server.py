"""A block server: a process that serves devices and does nothing else, and outlives the nodelet.

One thread takes the kernel's requests and the nodelet's in turn. So a seal falls between two writes, and
nothing needs a lock.
"""

import asyncio
import contextlib
import json
import os
import resource
import secrets
import socket
import sys
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote
from weakref import WeakValueDictionary

import uvloop

from aenv_core.errors import AlreadyExists, InvalidArgument, NotFound
from aenv_nodelet.children import messages
from aenv_nodelet.devices.device import Device, Transport, failure_file
from aenv_nodelet.devices.fuse_transport import FuseTransport
from aenv_nodelet.devices.trim import Trim
from aenv_nodelet.devices.ublk_transport import UblkTransport
from aenv_nodelet.layers.remote import MAX_LAYERS, Missing, failure, open_layer, with_copy
from aenv_nodelet.linux.libc import libc
from overlaybd import Disk, Layer, Stack, WritableLayer

# A block server outlives the nodelet that started it, so the next nodelet may be of another release.
VERSION = 1
PR_SET_IO_FLUSHER = 57
# They only ever wait in the kernel: for a file to be freed, or a ublk device to come or go.
THREADS = 64


class Stacks:
    """Devices with the same layers get the same files and indexes, which go with the last of them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._layers: WeakValueDictionary[str, Layer] = WeakValueDictionary()
        self._stacks: WeakValueDictionary[tuple[str, ...], Stack] = WeakValueDictionary()

    def open(self, ids: Sequence[str]) -> Stack:
        """Raises Missing until the block cache has the indexes of the layers that are loaded on demand."""
        key = tuple(ids)
        known = (self._stacks.get(key[:height]) for height in range(len(key), 0, -1))
        stack = next(filter(None, known), None) or Stack()
        for layer_id in key[len(stack.layers) :]:
            stack = stack.push(self._layers.get(layer_id) or open_layer(self.folder / layer_id))
            self.remember(key[: len(stack.layers)], stack)
        return stack

    def remember(self, ids: Sequence[str], stack: Stack) -> None:
        self._layers[ids[-1]] = stack.layers[-1]
        self._stacks[tuple(ids)] = stack


class BlockServer:
    def __init__(self, home: Path, layers: Path, tops: Path) -> None:
        self._home = home
        self._stacks = Stacks(layers)
        self._tops = tops
        self._transports: dict[str, Transport] = {
            "fuse": FuseTransport(home / "files", unmounted=lambda: os._exit(1)),
            "ublk": UblkTransport(home),
        }
        self._devices: dict[str, tuple[Device, Transport, Path]] = {}
        self._nodelet: asyncio.StreamWriter | None = None
        # Held for the whole of a conversation, so that a nodelet sees all that the one before it asked for.
        self._turn = asyncio.Lock()
        # Each name's newest request that is not answered yet.
        self._latest: dict[str, asyncio.Task[None]] = {}
        verbs = (
            self.hello,
            self.open,
            self.begin_trim,
            self.trim,
            self.seal,
            self.usage,
            self.stack,
            self.replace,
            self.load,
            self.abandon,
            self.close,
        )
        self._verbs: dict[str, Callable[..., Awaitable[object]]] = {verb.__name__: verb for verb in verbs}
        self._verbs[messages.PING] = lambda: asyncio.sleep(0)

    async def converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """One device's requests are taken in order, and wait for no other's."""
        async with self._turn:
            self._nodelet = writer
            with contextlib.suppress(ConnectionError), contextlib.closing(writer):
                while (line := await reader.readline()).endswith(b"\n"):
                    request = json.loads(line)
                    name = request.get("name", "")
                    self._latest[name] = asyncio.create_task(
                        self._answer(name, request, self._latest.get(name))
                    )
            await asyncio.gather(*self._latest.values())

    async def _answer(self, name: str, request: messages.Message, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await earlier
        number = request.pop("id")
        try:
            reply: messages.Message = {"result": await self._verbs[request.pop("verb")](**request)}
        except Missing as missing:
            # The nodelet does the waiting, which would hold up the device's other requests here.
            reply = {"result": {"missing": missing.request}}
        except Exception as error:
            reply = failure(error)
        self._tell({"id": number, **reply})
        if self._latest[name] is asyncio.current_task():
            del self._latest[name]

    async def hello(self) -> messages.Message:
        for name, (device, _, _) in self._devices.items():
            if device.trouble:
                self._report(name, device.trouble)
        paths = {name: str(path) for name, (_, _, path) in self._devices.items()}
        return {"version": VERSION, "pid": os.getpid(), "devices": paths}

    async def open(self, name: str, stack: list[str], size: int, writable: bool, transport: str) -> str:
        if name in self._devices:
            device, _, path = self._devices[name]
            if writable or device.writable or (device.layer_ids, device.disk.size) != (stack, size):
                raise AlreadyExists("a device of that name is open")
            return str(path)
        # The brake tells by this name whose top it is. An earlier top of the device may still be there.
        top = WritableLayer(self._tops / f"{quote(name, safe='')[:64]}.{secrets.token_hex(8)}", size)
        disk = Disk(self._stacks.open(stack), top)
        device = Device(name, disk, stack, writable, self._report)
        path = await self._transports[transport].show(device)
        self._devices[name] = device, self._transports[transport], path
        return str(path)

    async def begin_trim(self, name: str, shared_layers: int) -> list[tuple[int, int]]:
        device = self._device(name)
        trim = Trim(device.disk, shared_layers)
        device.trim = trim if trim.worthwhile else None
        return trim.spans() if device.trim else []

    async def trim(self, name: str, free: list[list[int]]) -> None:
        device = self._device(name)
        if not (device.trim and device.writable):
            raise InvalidArgument("no trim of it has begun")
        try:
            await device.trim.drop(free, device.disk)
        finally:
            device.trim = None

    async def usage(self, name: str, shared_layers: int) -> list[tuple[int, int]]:
        return Stack.of(self._device(name).disk.stack.layers[shared_layers:]).usage()

    async def seal(self, name: str, layer_id: str) -> bool:
        device = self._device(name)
        if len(device.layer_ids) >= MAX_LAYERS:
            raise InvalidArgument(f"it has {MAX_LAYERS} layers, which is the most that a stack holds")
        path = self._stacks.folder / layer_id
        if not device.disk.seal(path, layer_id, lambda layer: with_copy(layer, path)):
            return False
        device.layer_ids.append(layer_id)
        self._stacks.remember(device.layer_ids, device.disk.stack)
        return True

    async def stack(self, name: str) -> list[str]:
        return self._device(name).layer_ids

    async def replace(self, name: str, old_ids: list[str], new_id: str) -> None:
        device = self._device(name)
        ids = list(device.layer_ids)
        start = ids.index(old_ids[0]) if old_ids and old_ids[0] in ids else None
        if start is None or ids[start : start + len(old_ids)] != old_ids:
            raise InvalidArgument("they are not a run of its stack")
        ids[start : start + len(old_ids)] = [new_id]
        device.disk = Disk(self._stacks.open(ids), device.disk.top)
        device.layer_ids = ids

    async def load(self, name: str) -> tuple[int, bool]:
        return self._device(name).requests, self._device(name).waits

    async def abandon(self, name: str) -> None:
        self._device(name).abandon()

    async def close(self, name: str) -> None:
        if name in self._devices:
            device, transport, path = self._devices.pop(name)
            device.abandon()
            transport.withdraw(path)
            failure_file(self._home, name).unlink(missing_ok=True)
            # Freeing a gigabyte of cached pages would hold up every other device.
            asyncio.get_running_loop().run_in_executor(None, device.disk.top.delete)

    def _device(self, name: str) -> Device:
        if name not in self._devices:
            raise NotFound("no such device is open")
        return self._devices[name][0]

    def _report(self, name: str, error: Exception) -> None:
        """The notice may reach the nodelet after the guest's reaction does. The file cannot."""
        file, text = failure_file(self._home, name), failure(error)["text"]
        try:
            file.write_text(text)
        except OSError:
            if not file.exists():
                os._exit(1)  # the only other way to tell in time
        self._tell({"trouble": name, "text": text})

    def _tell(self, message: messages.Message) -> None:
        if self._nodelet and not self._nodelet.is_closing():
            self._nodelet.write(messages.encode(message))


async def serve(listener: socket.socket, home: Path, layers: Path, tops: Path) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREADS))
    server = BlockServer(home, layers, tops)
    control = await asyncio.start_unix_server(server.converse, sock=listener, limit=messages.MAX_BYTES)
    await control.serve_forever()


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Reclaim must neither wait for the writes that we serve nor pick us to kill. Both need
    # CAP_SYS_RESOURCE, and a host that withholds it still works.
    libc.prctl(PR_SET_IO_FLUSHER, 1, 0, 0, 0)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("-1000")
    listener, *folders = sys.argv[1:]
    uvloop.run(serve(socket.socket(fileno=int(listener)), *map(Path, folders)))


if __name__ == "__main__":
    main()
