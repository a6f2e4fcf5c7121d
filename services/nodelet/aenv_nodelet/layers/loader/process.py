"""The loader's process. It takes one request a connection, and ends when its nodelet does."""

import asyncio
import contextlib
import functools
import json
import os
import resource
import socket
import sys
from pathlib import Path

import uvloop

from aenv_core import logs, rpc
from aenv_core.settings_types import Address
from aenv_core.tables import TlsSettings
from aenv_core.tasks import Tasks
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_nodelet.children import messages
from aenv_nodelet.layers import block_file
from aenv_nodelet.layers.loader.blocks import Blocks
from aenv_nodelet.layers.loader.fetching import Fetcher, Origin
from aenv_nodelet.layers.loader.store import StoreOrigin
from aenv_nodelet.layers.remote import Remote, failure

GIVE_WAY_SECONDS = 2
REPORT_SECONDS = 0.5


class Loader:
    def __init__(self, layers: Path, orders: messages.Message) -> None:
        """`orders` are those of `LoaderLink`."""
        self._orders = orders
        store = rpc.Connection("the store", orders["store"], orders["token"]).stub(StoreStub)
        self._blocks = Blocks(layers / block_file.FOLDER, orders["limit"])
        self._store = StoreOrigin(store, orders["deadline_scale"])
        self._fetcher = Fetcher(self._blocks, self)
        self._misses = 0

    def figures(self) -> messages.Message:
        return {
            "misses": self._misses,
            "cached": self._blocks.used,
            "fetched": dict(self._store.fetched),
            "peers": len(self._store.peers.connected) if self._store.peers else 0,
        }

    async def give_way_forever(self) -> None:
        while True:
            await asyncio.sleep(GIVE_WAY_SECONDS)
            with contextlib.suppress(OSError):
                await asyncio.to_thread(self._blocks.give_way)

    async def share(self, listen: Address) -> None:
        # Imported only when it is used, as it loads a large library.
        from aenv_nodelet.layers.loader.peers import Peers

        orders = self._orders
        scheduler = rpc.Connection("the scheduler", orders["scheduler"], orders["token"]).stub(SchedulerStub)
        self._store.peers = Peers(orders["node"], orders["token"], self._blocks, orders["deadline_scale"])
        await self._store.peers.run(listen, scheduler)

    async def read(self, remote: Remote, offset: int, length: int) -> bytes:
        """From the blob's own origin."""
        return await (self._registries if remote.origin else self._store).read(remote, offset, length)

    @functools.cached_property
    def _registries(self) -> Origin:
        # Imported only when it is used, so that the first miss of any other layer does not wait for it.
        from aenv_core.tables import ImageSettings
        from aenv_nodelet.layers.registry.client import RegistryOrigin

        orders = self._orders
        os.environ.update(orders["environment"])
        return RegistryOrigin(ImageSettings.model_validate_json(orders["images"]), orders["deadline_scale"])

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            try:
                request = json.loads(await reader.readline())
                self._misses += 1
                await self._fetcher.load(Remote(**request["remote"]), request["offset"], request["length"])
                reply: messages.Message = {"result": None}
            except Exception as error:
                reply = failure(error)
            if not writer.is_closing():
                writer.write(messages.encode(reply))


async def _report_forever(loader: Loader, nodelet: asyncio.StreamWriter) -> None:
    told = None
    while True:
        if told != (told := loader.figures()):
            nodelet.write(messages.encode(told))
            await nodelet.drain()
        await asyncio.sleep(REPORT_SECONDS)


async def serve(channel: socket.socket, listener: socket.socket, layers: Path) -> None:
    nodelet, reports = await asyncio.open_unix_connection(sock=channel, limit=messages.MAX_BYTES)
    tasks = Tasks()
    with contextlib.suppress(ConnectionError):
        if line := await nodelet.readline():
            orders = json.loads(line)
            logs.configure("loader", orders["log_level"])
            rpc.secure(TlsSettings(**orders["tls"]))
            rpc.scale_deadlines(orders["deadline_scale"])
            loader = Loader(layers, orders)
            server = await asyncio.start_unix_server(loader.answer, sock=listener, backlog=socket.SOMAXCONN)
            tasks.spawn(server.serve_forever())
            tasks.spawn(loader.give_way_forever())
            tasks.spawn(_report_forever(loader, reports))
            while line := await nodelet.readline():
                request = json.loads(line)
                if request["verb"] == "share":
                    tasks.spawn(loader.share(Address.parse(request["address"])))
                reports.write(messages.encode({"id": request["id"]}))
    # Nothing here needs an orderly end, and the next loader must not have to wait for one.
    os._exit(0)


def main() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    channel, listener = (socket.socket(fileno=int(number)) for number in sys.argv[1:3])
    uvloop.run(serve(channel, listener, Path(sys.argv[3])))


if __name__ == "__main__":
    main()
