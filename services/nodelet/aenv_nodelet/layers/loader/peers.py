"""Fetching chunks from other nodes' block caches over iroh, and serving them from ours.

A node's key is derived from its id and the cluster's credential. So a member knows every node's public key
from the scheduler's list alone, and a caller proves its membership by holding the key of the id that it
gives. Nothing that a peer sends is trusted: the caller holds it to the store's hashes.
"""

import asyncio
import contextlib
import ctypes
import hmac
import json
import random
import socket
import time
from dataclasses import dataclass, field
from typing import Any

import iroh
import numpy as np
import structlog
from cachetools import LRUCache
from google.protobuf.empty_pb2 import Empty
from iroh import iroh_ffi
from numpy.typing import NDArray

from aenv_core.errors import AenvError
from aenv_core.settings_types import Address
from aenv_core.tasks import Tasks
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_nodelet.layers.block_file import BLOCK
from aenv_nodelet.layers.loader.blocks import Blocks
from aenv_nodelet.layers.loader.fetching import CHUNK, CHUNKS_PER_FETCH
from aenv_nodelet.layers.remote import Remote

log = structlog.get_logger()

ALPN = b"aenv/blocks/1"
MAX_PEERS = 16
LARGE_READS_AT_ONCE = 4
MAX_REQUEST_BYTES = 1024
MAX_BLOB_BYTES = 512 << 30
MAX_HOLDINGS = 1024
# All nodes together ask the scheduler for the list about this often a second, however many they are.
LISTS_PER_SECOND = 10
LIST_SECONDS = 1
FRESH_SECONDS = 2
CALL_SECONDS = 2
# How long a peer is left alone after it was slow or gone, and after it sent wrong bytes.
REST_SECONDS = 10
SHUN_SECONDS = 600
FAILURES = (iroh.IrohError, OSError)


def _write_at_once(builder: Any, value: bytes) -> None:
    with builder._reserve(len(value)):
        ctypes.memmove(ctypes.addressof(builder.rbuf.data.contents) + builder.rbuf.len, value, len(value))


# The binding copies each buffer to Rust a byte at a time, which holds it to 3 MiB/s. This is no public part
# of it, so pyproject.toml pins its version.
iroh_ffi._UniffiRustBufferBuilder.write = _write_at_once  # type: ignore[method-assign]


@dataclass(eq=False)
class Peer:
    node_id: str
    connection: iroh.Connection | None = None
    resting_until: float = 0
    # For large reads, so that a call's deadline measures the peer and not our own queue.
    turns: asyncio.Semaphore = field(default_factory=lambda: asyncio.Semaphore(LARGE_READS_AT_ONCE))

    def shun(self, cause: str) -> None:
        self.drop(SHUN_SECONDS, cause)

    def drop(self, seconds: float, cause: str) -> None:
        self.resting_until = max(self.resting_until, time.monotonic() + seconds)
        if self.connection:
            self.connection.close(0, b"")
            self.connection = None
            log.warning("a peer is left alone for a while", peer=self.node_id, cause=cause)


@dataclass
class _Holdings:
    """Which chunks of one blob each peer said that it has."""

    asking: asyncio.Task[None] | None = None
    asked_at: float = 0
    chunks: dict[Peer, NDArray[np.uint8]] = field(default_factory=dict)


class Peers:
    def __init__(self, node_id: str, token: str, blocks: Blocks, deadline_scale: float) -> None:
        self._node_id = node_id
        self._token = token
        self._blocks = blocks
        self._seconds = CALL_SECONDS * deadline_scale
        self._tasks = Tasks()
        self._peers: dict[str, Peer] = {}
        self._holdings = LRUCache[Remote, _Holdings](MAX_HOLDINGS)

    @property
    def connected(self) -> list[Peer]:
        return [peer for peer in self._peers.values() if peer.connection]

    async def bind(self, listen: Address) -> iroh.Endpoint:
        options = iroh.EndpointOptions(
            # Any other preset publishes the node's addresses, and dials public relays.
            preset=iroh.preset_minimal(),
            relay_mode=iroh.RelayMode.disabled(),
            bind_addr=await _resolve(listen),
            secret_key=self._secret(self._node_id),
            alpns=[ALPN],
        )
        return await iroh.Endpoint.bind(options)

    async def run(self, listen: Address, scheduler: SchedulerStub) -> None:
        """Serves on that UDP port, and keeps connected to the neighbours."""
        try:
            endpoint = await self.bind(listen)
        except FAILURES as error:
            log.error("cannot listen for peers", address=str(listen), cause=_cause(error))
            return
        self._tasks.spawn(self._accept(endpoint))
        try:
            while True:
                count = 0
                with contextlib.suppress(AenvError):
                    nodes = (await scheduler.ListNodes(Empty(), timeout=10 * self._seconds)).nodes
                    count = len(nodes)
                    await self._meet(endpoint, {n.info.id: n.info.address for n in nodes if n.alive})
                await asyncio.sleep(max(LIST_SECONDS, count / LISTS_PER_SECOND))
        finally:
            await self._tasks.cancel()
            await endpoint.close()

    async def holders(self, remote: Remote, chunks: range) -> list[Peer | None]:
        """Whom to ask for each chunk. It waits for the peers only if what they last said is old."""
        holdings = self._holdings.setdefault(remote, _Holdings())
        if not holdings.asking or (
            holdings.asking.done() and time.monotonic() > holdings.asked_at + FRESH_SECONDS
        ):
            holdings.asking = self._tasks.spawn(self._ask_all(remote, holdings))
        if time.monotonic() > holdings.asked_at + 2 * FRESH_SECONDS:
            await asyncio.wait([holdings.asking])
        peers = [peer for peer in holdings.chunks if peer.connection]
        random.shuffle(peers)
        return [next((peer for peer in peers if holdings.chunks[peer][chunk]), None) for chunk in chunks]

    async def read(self, peer: Peer, remote: Remote, offset: int, length: int) -> bytes:
        """Empty if the peer fails, or has dropped the range since it said that it had it."""
        async with peer.turns if length > 2 * CHUNK else contextlib.nullcontext():
            return await self._call(peer, remote, length, offset=offset, length=length)

    async def _ask_all(self, remote: Remote, holdings: _Holdings) -> None:
        peers, count = self.connected, -(-remote.size // CHUNK)
        replies = await asyncio.gather(*(self._call(peer, remote, -(-count // 8)) for peer in peers))
        holdings.asked_at = time.monotonic()
        holdings.chunks = {
            peer: np.unpackbits(np.frombuffer(bits, np.uint8), count=count)
            for peer, bits in zip(peers, replies, strict=True)
            if any(bits)
        }

    async def _call(self, peer: Peer, remote: Remote, most: int, **span: int) -> bytes:
        request = {"node": self._node_id, "digest": remote.digest, "size": remote.size, **span}
        try:
            async with asyncio.timeout(self._seconds):
                if peer.connection:
                    stream = await peer.connection.open_bi()
                    await _send(stream, json.dumps(request).encode())
                    return await stream.recv().read_to_end(most)
        except FAILURES as error:
            peer.drop(REST_SECONDS, _cause(error))
        return b""

    async def _meet(self, endpoint: iroh.Endpoint, addresses: dict[str, str]) -> None:
        """Each node has neighbours of its own, which stay the same while others come and go."""
        others = addresses.keys() - {self._node_id}
        chosen = sorted(others, key=lambda other: self._secret(f"{self._node_id} {other}"))[:MAX_PEERS]
        for node_id in self._peers.keys() - chosen:
            self._peers.pop(node_id).drop(0, "it is no neighbour any more")

        async def connect(peer: Peer) -> None:
            if peer.connection and peer.connection.close_reason() is not None:
                peer.drop(0, "its connection has closed")
            if peer.connection or time.monotonic() < peer.resting_until:
                return
            with contextlib.suppress(*FAILURES, ValueError):
                async with asyncio.timeout(self._seconds):
                    address = await _resolve(Address.parse(addresses[peer.node_id]))
                    target = iroh.EndpointAddr(self._public(peer.node_id), None, [address])
                    peer.connection = await endpoint.connect(target, ALPN)
                    log.info("a peer is connected", peer=peer.node_id)

        await asyncio.gather(*(connect(self._peers.setdefault(name, Peer(name))) for name in chosen))

    async def _accept(self, endpoint: iroh.Endpoint) -> None:
        while incoming := await endpoint.accept_next():
            self._tasks.spawn(self._converse(incoming))

    async def _converse(self, incoming: iroh.Incoming) -> None:
        with contextlib.suppress(*FAILURES):
            connection = await (await incoming.accept()).connect()
            while True:
                self._tasks.spawn(self._answer(connection, await connection.accept_bi()))

    async def _answer(self, connection: iroh.Connection, stream: iroh.BiStream) -> None:
        try:
            async with asyncio.timeout(10 * self._seconds):
                request = json.loads(await stream.recv().read_to_end(MAX_REQUEST_BYTES))
                if self._public(request["node"]).to_bytes() != connection.remote_id().to_bytes():
                    raise ValueError("no member")
                await _send(stream, await asyncio.to_thread(self._reply, request))
        except (*FAILURES, ValueError, LookupError, TypeError, AttributeError):
            connection.close(1, b"refused")

    def _reply(self, request: dict[str, Any]) -> bytes:
        """A range's bytes, or a bit for each chunk. Only blobs of the repository are served."""
        remote = Remote(request["digest"], int(request["size"]))
        if not 0 < remote.size <= MAX_BLOB_BYTES:
            raise ValueError("no blob's size")
        if "offset" not in request:
            present = self._blocks.present(remote, 0, -(-remote.size // BLOCK))
            whole = np.logical_and.reduceat(present, range(0, len(present), CHUNK // BLOCK))
            return np.packbits(whole).tobytes()
        offset, length = request["offset"], request["length"]
        if not 0 <= offset < offset + length <= min(remote.size, offset + CHUNKS_PER_FETCH * CHUNK):
            raise ValueError("no fetch's range")
        return self._blocks.read(remote, offset, length) or b""

    def _secret(self, node_id: str) -> bytes:
        return hmac.digest(self._token.encode(), b"iroh key of " + node_id.encode(), "sha256")

    def _public(self, node_id: str) -> iroh.EndpointId:
        return iroh.SecretKey.from_bytes(self._secret(node_id)).public()


async def _send(stream: iroh.BiStream, data: bytes) -> None:
    sender = stream.send()
    await sender.write_all(data)
    await sender.finish()


async def _resolve(address: Address) -> str:
    found = await asyncio.get_running_loop().getaddrinfo(*address, type=socket.SOCK_DGRAM)
    return str(Address(str(found[0][4][0]), address.port))


def _cause(error: Exception) -> str:
    return error.message() if isinstance(error, iroh.IrohError) else str(error) or "it did not answer in time"
