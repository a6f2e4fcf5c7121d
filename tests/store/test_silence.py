"""Transfers over a connection that goes silent, with no reset and no close."""

import asyncio
import contextlib

import pytest

from aenv_core import blobs, rpc
from aenv_core.errors import TimedOut
from aenv_core.v1.store_pb2_grpc import StoreStub
from aenv_store.backends.posix_fs import PosixFs
from tests.framework.waiting import SCALE, eventually
from tests.store.storages import Folder, free_port
from tests.store.stores import MIB, TOKEN, content, describe, has, put, read

DATA = content(24 * MIB)


class SilentProxy:
    """Its first connection stops passing anything, in either direction, after `limit` bytes."""

    def __init__(self, port, limit):
        self._port, self._limit = port, limit
        self._relays, self.connections = [], 0

    async def relay(self, *client):
        self._relays.append(asyncio.current_task())
        self.connections += 1
        left = self._limit if self.connections == 1 else float("inf")
        server = await asyncio.open_connection("127.0.0.1", self._port)

        async def copy(reader, writer):
            nonlocal left
            while data := await reader.read(1 << 16):
                if (left := left - len(data)) < 0:
                    await asyncio.Event().wait()
                writer.write(data)
                await writer.drain()

        with (
            contextlib.closing(client[1]),
            contextlib.closing(server[1]),
            contextlib.suppress(OSError, asyncio.CancelledError),
        ):
            await asyncio.gather(copy(client[0], server[1]), copy(server[0], client[1]))

    def close(self):
        for relay in self._relays:
            relay.cancel()


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "repository")


@pytest.fixture
async def paths(stores, folder, monkeypatch):
    """A store, the same through the proxy, and the proxy."""
    # The sound connection has the same deadlines, and must keep them on a crowded machine.
    monkeypatch.setattr(rpc, "_scale", 0.3 * SCALE)
    port = free_port()
    store, proxy = await stores.start(folder, listen=f"127.0.0.1:{port}"), SilentProxy(port, 5 * MIB)
    server = await asyncio.start_server(proxy.relay, "127.0.0.1", 0)
    stores.stack.callback(server.close)
    stores.stack.callback(proxy.close)
    connection = rpc.Connection("the store", f"127.0.0.1:{server.sockets[0].getsockname()[1]}", TOKEN)
    return store, (await stores.stack.enter_async_context(connection)).stub(StoreStub), proxy


async def test_an_upload_goes_on_over_a_new_connection_and_the_store_drops_the_first(paths, folder, tmp_path):
    store, proxied, proxy = paths
    (tmp_path / "file").write_bytes(DATA)
    blob = await blobs.upload(proxied, tmp_path / "file")
    assert (describe(await read(store, blob)), proxy.connections) == (describe(DATA), 2)
    await eventually(lambda: not folder.unfinished(), "the store has dropped the silent upload")


async def test_a_download_goes_on_over_a_new_connection(paths, tmp_path):
    store, proxied, proxy = paths
    await blobs.download(proxied, await put(store, DATA), tmp_path / "copy")
    assert (describe((tmp_path / "copy").read_bytes()), proxy.connections) == (describe(DATA), 2)


async def test_a_store_that_answers_pings_but_moves_no_bytes_is_given_up(
    stores, folder, tmp_path, monkeypatch
):
    async def hanging_write(*_):
        await asyncio.Event().wait()

    async def hanging_read(*_):
        yield await asyncio.Event().wait()

    store = await stores.start(folder)
    blob = await put(store, b"kept")
    (tmp_path / "file").write_bytes(DATA)
    monkeypatch.setattr(blobs, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(PosixFs, "put_stream", hanging_write)
    monkeypatch.setattr(PosixFs, "read", hanging_read)
    with pytest.raises(TimedOut, match="no progress"):
        await blobs.upload(store, tmp_path / "file")
    with pytest.raises(TimedOut, match="no progress"):
        await blobs.download(store, blob, tmp_path / "copy")
    assert not await has(store, describe(DATA))
