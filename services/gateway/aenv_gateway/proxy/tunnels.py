"""Connections to guests' ports, through their nodelets, and the pool of those that are idle.

A tunnel belongs to one sandbox and port for life, and the nodelet closes it when that sandbox stops. One
more connection to each node, the lifeline, carries nothing: its end tells the node that this gateway is gone,
and so is to blame for the requests that were open.
"""

import asyncio
import contextlib
import re
import ssl
import time
from typing import Literal

from aenv_core import cluster_tls
from aenv_core.errors import AenvError, NoCapacity, NotFound, Unavailable
from aenv_core.guest import ENVD_PORT
from aenv_core.ids import new_id
from aenv_core.settings_types import Address
from aenv_core.sockets import probe_when_idle
from aenv_gateway.proxy.directory import Directory, Route
from aenv_gateway.wire import Wire

_MAX_IDLE_PER_PORT = 8
_ENVD_IDLE_SECONDS = 60
# Below any common server's keep-alive, so that none closes a connection just as a request is sent on it.
_APP_IDLE_SECONDS = 1
_DIAL_SECONDS = 5
# The nodelet holds a CONNECT while it captures or wakes the sandbox.
_ANSWER_SECONDS = 120
# How long the scheduler may lag behind a node, or a nodelet take to restart.
_SETTLE_SECONDS = 5
_DYING_DELAYS = (0.01, 0.05, 0.25, 1, 0)
_MAX_ANSWER_BYTES = 4096
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] ([0-9]{3})")


class PortClosed(AenvError):
    pass


class _NotOnNode(NotFound):
    pass


class Tunnel(Wire):
    def __init__(self, route: Route, port: int) -> None:
        super().__init__()
        self.route = route
        self.port = port
        # When the tunnel stops being fit for another request. 0 until it has been in the pool.
        self.stale_at = 0.0


class Tunnels:
    def __init__(self, directory: Directory, cluster_token: str, deadline_scale: float) -> None:
        self._directory = directory
        self._token = cluster_token
        self._headers = f"Proxy-Authorization: Bearer {cluster_token}\r\nGateway: {new_id()}\r\n\r\n".encode()
        # By the node's address. None while it is being opened.
        self._lifelines: dict[str, Wire | None] = {}
        self._scale = deadline_scale
        self._idle: dict[tuple[str, int], list[Tunnel]] = {}

    def take_idle(self, route: Route, port: int) -> Tunnel | None:
        idle = self._idle.get((route.sandbox_id, port))
        while idle:
            tunnel = idle.pop()
            if tunnel.route.epoch >= route.epoch and time.monotonic() < tunnel.stale_at and tunnel.is_quiet():
                return tunnel
            tunnel.close()
        return None

    def give_back(self, tunnel: Tunnel) -> None:
        idle = self._idle.setdefault((tunnel.route.sandbox_id, tunnel.port), [])
        if len(idle) >= _MAX_IDLE_PER_PORT:
            idle.pop(0).close()
        seconds = _ENVD_IDLE_SECONDS if tunnel.port == ENVD_PORT else _APP_IDLE_SECONDS
        tunnel.stale_at = time.monotonic() + seconds
        idle.append(tunnel)

    async def close_idle_forever(self) -> None:
        while True:
            await asyncio.sleep(2)
            now = time.monotonic()
            for key, idle in list(self._idle.items()):
                while idle and idle[0].stale_at <= now:
                    idle.pop(0).close()
                if not idle:
                    del self._idle[key]
            for address, lifeline in list(self._lifelines.items()):
                if lifeline and lifeline.transport.is_closing():
                    del self._lifelines[address]

    def cut_lifelines(self) -> None:
        for lifeline in filter(None, self._lifelines.values()):
            lifeline.close()

    async def open(self, route: Route, port: int, *, wake: bool = True) -> Tunnel:
        """Follows the sandbox to its present node, and with `wake` resumes it if it allows that.

        Raises NotFound if it does not run, PortClosed, or Unavailable if there is no telling.
        """
        give_up = 0.0
        delay = 0.0
        while True:
            failure: AenvError | None = None
            if route.running:
                try:
                    return await self._dial(route, port)
                except (_NotOnNode, Unavailable) as error:
                    failure = error
            give_up = give_up or time.monotonic() + _SETTLE_SECONDS * self._scale
            if failure and time.monotonic() > give_up:
                raise failure
            await asyncio.sleep(delay)
            delay = min(delay * 2 + 0.01, 0.25)
            try:
                route = await self._directory.look_up(route.sandbox_id)
            except Unavailable:
                # The sandbox may have been resumed, through another gateway, where it last ran.
                with contextlib.suppress(_NotOnNode, Unavailable):
                    return await self._dial(route, port)
                raise
            if not route.running:
                if not (wake and route.woken_seconds):
                    raise NotFound("it is paused")
                route = await self._directory.wake(route)

    async def has_stopped(self, broken: Tunnel) -> bool:
        """Whether a tunnel broke because its sandbox was paused or ended, as far as can be told."""
        return await self._closer(broken) == "stop"

    async def was_closed_by_guest(self, ended: Tunnel) -> bool:
        return not ended.broken and await self._closer(ended) == "guest"

    async def _closer(self, ended: Tunnel) -> Literal["guest", "stop", "node"]:
        route = self._directory.remembered(ended.route.sandbox_id) or ended.route
        answered = True
        try:
            for delay in _DYING_DELAYS:
                try:
                    (await self._dial(route, ENVD_PORT)).close()
                    break
                except PortClosed:  # envd is process 1, so its node is about to find the guest dead
                    await asyncio.sleep(delay * self._scale)
                except Unavailable:
                    answered, route = False, await self._directory.look_up(route.sandbox_id)
                    break
        except NotFound:
            return "stop"
        except AenvError:
            return "guest" if answered else "node"
        route = self._directory.remembered(route.sandbox_id) or route
        if not route.running or route.epoch != ended.route.epoch:
            return "stop"
        return "guest" if answered else "node"

    async def _connect(self, wire: Wire, route: Route, request: bytes) -> None:
        try:
            async with asyncio.timeout(_DIAL_SECONDS * self._scale):
                address, tls = await cluster_tls.endpoint(Address.parse(route.address))
                await asyncio.get_running_loop().create_connection(
                    lambda: wire,
                    *address,
                    ssl=cluster_tls.client_context(self._token) if tls else None,
                    server_hostname=cluster_tls.NAME if tls else None,
                )
            if not wire.transport.is_closing():
                probe_when_idle(wire.transport.get_extra_info("socket"))
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or "no answer"
            if isinstance(error, ssl.SSLCertVerificationError):
                cause = cluster_tls.NOT_OURS
            raise Unavailable(f"cannot reach the node of sandbox {route.sandbox_id}: {cause}") from None
        wire.write(request, b" HTTP/1.1\r\n", self._headers)

    async def _hold_lifeline(self, route: Route) -> None:
        held = self._lifelines.get(route.address)
        if route.address not in self._lifelines or (held and held.transport.is_closing()):
            self._lifelines[route.address] = None
            try:
                await self._connect(lifeline := Wire(), route, b"OPTIONS *")
            except BaseException:
                del self._lifelines[route.address]
                raise
            self._lifelines[route.address] = lifeline

    async def _dial(self, route: Route, port: int) -> Tunnel:
        tunnel = Tunnel(route, port)
        node = f"the node of sandbox {route.sandbox_id}"
        await self._hold_lifeline(route)
        await self._connect(tunnel, route, b"CONNECT %s:%d" % (route.sandbox_id.encode(), port))
        try:
            async with asyncio.timeout(_ANSWER_SECONDS * self._scale):
                status = await _read_status(tunnel)
        except OSError:
            status = None
        except BaseException:
            tunnel.reset()
            raise
        if status == 200:
            return tunnel
        tunnel.close()
        if status is None:
            raise Unavailable(f"{node} did not answer")
        if status == 404:
            raise _NotOnNode("it does not run on its node")
        if status == 429:
            raise NoCapacity(
                f"sandbox {route.sandbox_id} hibernates, and its node has no room to wake it yet"
            )
        if status == 502:
            raise PortClosed
        raise AenvError(f"{node} refused the gateway with status {status}")


async def _read_status(tunnel: Tunnel) -> int | None:
    received = b""
    while b"\r\n\r\n" not in received:
        if len(received) > _MAX_ANSWER_BYTES or not (data := await tunnel.read()):
            return None
        received += data
    tunnel.unread(received.partition(b"\r\n\r\n")[2])
    match = _STATUS_LINE.match(received)
    return int(match[1]) if match else None
