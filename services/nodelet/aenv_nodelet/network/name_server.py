"""The name server that a guest finds at its router's address.

Idle, it is two sockets that the event loop watches. The slot's firewall limits the rate of what reaches them,
and this limits how much is under way: at the limit it stops reading, and the kernel's buffers take the rest.
"""

import asyncio
import contextlib
import random
import socket
from collections.abc import Callable, Coroutine
from ipaddress import IPv4Address
from pathlib import Path
from typing import Any

import structlog

from aenv_core.v1.sandbox_pb2 import Interface
from aenv_nodelet.network import dns_wire, plumbing
from aenv_nodelet.network.firewall import Firewall
from aenv_nodelet.network.hub import Port
from aenv_nodelet.network.resolvers import Resolvers, framed, receive_framed

log = structlog.get_logger()

MAX_QUERY_BYTES = 1024
MAX_QUERIES_A_CONNECTION = 16
CONNECTION_SECONDS = 20
# Requests under way. Once the node has its most, each slot may still have its few.
SLOT_MOST, NODE_MOST, SLOT_FEW = 64, 1024, 2


class NameServer:
    def __init__(
        self,
        namespace: Path,
        firewall: Firewall,
        resolvers: Resolvers,
        port: Callable[[], Port | None],
        scale: float,
    ) -> None:
        self._port = port
        self._firewall = firewall
        self._resolvers = resolvers
        self._connection_seconds = CONNECTION_SECONDS * scale
        self._loop = asyncio.get_running_loop()
        self._requests: set[asyncio.Task[None]] = set()
        self._watching = self._closed = False
        with contextlib.ExitStack() as undo, plumbing.inside(namespace):
            self._udp, self._tcp = (
                undo.enter_context(socket.socket(socket.AF_INET, kind | socket.SOCK_NONBLOCK))
                for kind in (socket.SOCK_DGRAM, socket.SOCK_STREAM)
            )
            for server in (self._udp, self._tcp):
                server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                # The router's address comes later, with the guest's link. The firewall admits no other.
                server.bind(("0.0.0.0", 53))
            self._tcp.listen(SLOT_MOST)
            undo.pop_all()
        self._watch()

    async def close(self) -> None:
        self._closed = True
        self._watch()
        self._udp.close()
        self._tcp.close()
        for request in self._requests:
            request.cancel()
        if self._requests:
            await asyncio.wait(self._requests)

    def _watch(self) -> None:
        most = SLOT_MOST if self._resolvers.open_requests < NODE_MOST else SLOT_FEW
        wanted = not self._closed and len(self._requests) < most
        if wanted and not self._watching:
            self._loop.add_reader(self._udp.fileno(), self._take_datagram)
            self._loop.add_reader(self._tcp.fileno(), self._take_connection)
        elif self._watching and not wanted:
            self._loop.remove_reader(self._udp.fileno())
            self._loop.remove_reader(self._tcp.fileno())
        self._watching = wanted

    def _take_datagram(self) -> None:
        with contextlib.suppress(OSError):
            self._start(self._serve_datagram(*self._udp.recvfrom(MAX_QUERY_BYTES)))

    def _take_connection(self) -> None:
        try:
            connection, _ = self._tcp.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:
            # Out of descriptors. The socket stays readable, so without a rest the loop would spin.
            for _ in range(SLOT_MOST - len(self._requests)):
                self._start(asyncio.sleep(1))
            return
        connection.setblocking(False)
        self._start(self._serve_connection(connection)).add_done_callback(lambda _: connection.close())

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        request = self._loop.create_task(work)
        request.add_done_callback(self._finish)
        self._requests.add(request)
        self._resolvers.open_requests += 1
        self._watch()
        return request

    def _finish(self, request: asyncio.Task[None]) -> None:
        self._requests.remove(request)
        self._resolvers.open_requests -= 1
        self._watch()
        if not request.cancelled() and (error := request.exception()):
            log.warning("cannot answer a guest's DNS query", error=str(error))

    async def _serve_datagram(self, message: bytes, sender: tuple[str, int]) -> None:
        if reply := await self._answer(message, over_tcp=False):
            with contextlib.suppress(OSError):
                self._udp.sendto(reply, sender)

    async def _serve_connection(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError, EOFError):
            async with asyncio.timeout(self._connection_seconds):
                for _ in range(MAX_QUERIES_A_CONNECTION):
                    message = await receive_framed(connection, MAX_QUERY_BYTES)
                    if not (reply := await self._answer(message, over_tcp=True)):
                        return
                    await self._loop.sock_sendall(connection, framed(reply))

    async def _answer(self, message: bytes, *, over_tcp: bool) -> bytes | None:
        if not (query := dns_wire.read_query(message)):
            return None
        if query.is_ordinary and (port := self._port()) and (reply := _of_members(query, port.reachable())):
            return reply
        if not query.is_ordinary or not self._firewall.may_resolve(query.name):
            return query.failure(dns_wire.REFUSED)
        if query.asks_for_bindings and self._firewall.checks_names:
            return query.failure(dns_wire.NOERROR)
        reply = await self._resolvers.ask(query, over_tcp=over_tcp)
        # First, so that the guest never holds an address that it cannot use yet.
        await self._firewall.learn(query.name, dns_wire.addresses(reply))
        return reply


def _of_members(query: dns_wire.Query, interfaces: list[Interface]) -> bytes | None:
    """None unless it asks for an alias in the guest's private network, or about an address there."""
    if named := [it.address for it in interfaces if query.name in it.aliases]:
        random.shuffle(named)
        return query.answer(dns_wire.A, map(socket.inet_aton, named[: dns_wire.MAX_ANSWERS]))
    for interface in interfaces:
        if query.name == IPv4Address(interface.address).reverse_pointer:
            return query.answer(dns_wire.PTR, map(dns_wire.encode_name, interface.aliases[:1]))
    return None
