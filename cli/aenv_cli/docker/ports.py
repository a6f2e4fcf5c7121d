"""Published ports: a listener on this host for each, whose connections go through the gateway."""

import asyncio
import contextlib
import functools
import re
import socket
from collections.abc import Iterator, Mapping
from typing import cast

import aiohttp

from aenv_cli.docker.errors import refusal
from aenv_cli.docker.models import Binding, Record
from aenv_cli.docker.sandbox import Sandbox
from aenv_core.errors import AenvError, InvalidArgument
from aenv_core.sockets import reset
from aenv_core.tasks import Tasks

# Where no address is given. Docker would open the port to the whole network.
LOOPBACK = "127.0.0.1"
_PIECE_BYTES = 1 << 16

Bindings = dict[str, list[Binding]]


def wanted(record: Record) -> Bindings:
    host, found = record.host_config, Bindings()
    exposed = [it for it in record.config.exposed_ports if host.publish_all_ports and it.endswith("/tcp")]
    for name, bindings in ({it: [Binding()] for it in exposed} | host.port_bindings).items():
        port, _, protocol = name.partition("/")
        if bindings and protocol not in ("", "tcp"):
            raise refusal(f"publishing the port {name[:40]}", "only TCP passes through the gateway")
        for text in (port, *(it.host_port for it in bindings or ())):
            list(_numbers(text))
        if bindings:
            found[f"{port}/tcp"] = list(bindings)
    return found


class Listeners:
    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._servers: list[asyncio.Server] = []
        self._connections = Tasks()
        # The guest's. With none it is the one that every guest has.
        self.address = ""

    async def open(self, bindings: Mapping[str, list[Binding]]) -> Bindings:
        """Returns the addresses and ports that they got."""
        try:
            return {name: [await self._listen(name, it) for it in asked] for name, asked in bindings.items()}
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        while self._servers:
            self._servers.pop().close()
        await self._connections.cancel()

    async def _listen(self, name: str, binding: Binding) -> Binding:
        host, cause = binding.host_ip or LOOPBACK, ""
        accept = functools.partial(self._accept, int(name.partition("/")[0]))
        for number in _numbers(binding.host_port):
            try:
                family = socket.AF_INET6 if ":" in host else socket.AF_INET
                listener = socket.create_server((host, number), family=family, backlog=1024)
            except OSError as error:
                cause = str(error.strerror).partition(" (")[0].lower()
                continue
            self._servers.append(await asyncio.start_server(accept, sock=listener, backlog=1024))
            return Binding(host_ip=host, host_port=str(listener.getsockname()[1]))
        cause = "port is already allocated" if cause == "address already in use" else cause
        raise AenvError(f"Bind for {host[:80]}:{binding.host_port} failed: {cause}")

    def _accept(self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connections.spawn(self._relay(port, reader, writer))

    async def _relay(self, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """An empty message closes one direction. Any other ending is a reset."""

        async def send(tunnel: aiohttp.ClientWebSocketResponse) -> None:
            while data := await reader.read(_PIECE_BYTES):
                await tunnel.send_bytes(data)
            await tunnel.send_bytes(b"")

        async def receive(tunnel: aiohttp.ClientWebSocketResponse) -> None:
            while data := await tunnel.receive_bytes():
                writer.write(data)
                await writer.drain()
            writer.write_eof()

        is_whole = False
        try:
            async with await self._sandbox.tunnel(self.address, port) as tunnel, asyncio.TaskGroup() as group:
                group.create_task(send(tunnel))
                group.create_task(receive(tunnel))
            is_whole = True
        except* (aiohttp.ClientError, aiohttp.WSMessageTypeError, OSError, AenvError):
            pass
        finally:
            if not is_whole:
                with contextlib.suppress(OSError):
                    reset(cast(asyncio.Transport, writer.transport))
            writer.close()


def _numbers(text: str) -> Iterator[int]:
    """Of a port or a range. None at all means any."""
    match = re.fullmatch(r"([0-9]{1,5})(?:-([0-9]{1,5}))?", text or "0")
    if not match or not int(match[1]) <= int(match[2] or match[1]) <= 65535:
        raise InvalidArgument(f"invalid port specification: {text[:40]!r}")
    return iter(range(int(match[1]), int(match[2] or match[1]) + 1))
