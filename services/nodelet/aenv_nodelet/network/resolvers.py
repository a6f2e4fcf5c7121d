"""Asking the host's resolvers. This happens in the host's namespace, so one on its loopback serves too."""

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, ip_address
from pathlib import Path

import webencodings

from aenv_nodelet.network import dns_wire
from aenv_nodelet.network.dns_wire import Query

RESOLV_CONF = Path("/etc/resolv.conf")
# For each resolver. The C library in a guest asks again after 5.
PATIENCE_SECONDS = 2


class Resolvers:
    def __init__(self, configured: Sequence[IPv4Address], deadline_scale: float) -> None:
        self._configured = [str(address) for address in configured]
        self._patience = PATIENCE_SECONDS * deadline_scale
        self._listed: list[str] = []
        self._listed_stamp: object = None
        self._last_to_answer = ""
        # The lookups and DNS connections of all slots.
        self.open_requests = 0

    async def ask(self, query: Query, *, over_tcp: bool) -> bytes:
        """Tries each in turn. The answer is SERVFAIL if none gives one."""
        servers = self._configured or self._of_the_host()
        for server in sorted(servers, key=lambda server: server != self._last_to_answer):
            with contextlib.suppress(OSError, EOFError):
                async with asyncio.timeout(self._patience):
                    reply = await _exchange(server, query, over_tcp)
                if dns_wire.response_code(reply) not in (dns_wire.SERVFAIL, dns_wire.REFUSED):
                    self._last_to_answer = server
                    return query.relayed(reply)
        return query.failure(dns_wire.SERVFAIL)

    def _of_the_host(self) -> list[str]:
        try:
            status = RESOLV_CONF.stat()
            stamp = (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_size)
            if stamp != self._listed_stamp:
                self._listed = name_servers(webencodings.decode(RESOLV_CONF.read_bytes(), "utf-8")[0])
                self._listed_stamp = stamp
        except OSError:
            return []
        return self._listed


def name_servers(resolv_conf: str) -> list[str]:
    """The first three, as the C library takes them."""
    servers = []
    for word in re.findall(r"^nameserver[ \t]+([^\s#;]+)", resolv_conf, re.MULTILINE):
        with contextlib.suppress(ValueError):
            servers.append(str(ip_address(word)))
    return servers[:3]


async def _exchange(server: str, query: Query, over_tcp: bool) -> bytes:
    loop = asyncio.get_running_loop()
    family = socket.AF_INET6 if ":" in server else socket.AF_INET
    kind = socket.SOCK_STREAM if over_tcp else socket.SOCK_DGRAM
    # A new socket and id for each query, and a check of the question, keep forged answers out.
    sent_id = os.urandom(2)
    with socket.socket(family, kind | socket.SOCK_NONBLOCK) as connection:
        await loop.sock_connect(connection, (server, 53))
        message = query.onward(sent_id)
        await loop.sock_sendall(connection, framed(message) if over_tcp else message)
        while True:
            reply = await (receive_framed(connection) if over_tcp else loop.sock_recv(connection, 4096))
            if query.is_answered_by(reply, sent_id):
                return reply


def framed(message: bytes) -> bytes:
    return len(message).to_bytes(2) + message


async def receive_framed(connection: socket.socket, limit: int = 0xFFFF) -> bytes:
    """One message from a TCP stream. EOFError if the stream ends, or the message is over the limit."""
    length = int.from_bytes(await _receive(connection, 2))
    if length > limit:
        raise EOFError
    return await _receive(connection, length)


async def _receive(connection: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, count - len(data))):
            raise EOFError
        data += more
    return data
