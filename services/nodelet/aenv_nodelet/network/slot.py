"""One sandbox's network, as its runtime and its lifecycle use it."""

import asyncio
import socket
from pathlib import Path

from aenv_core import guest
from aenv_core.egress import Span, compile_policy
from aenv_core.v1.sandbox_pb2 import EgressPolicy
from aenv_nodelet.network import plumbing, rules
from aenv_nodelet.network.workers import Workers


class Slot:
    def __init__(
        self,
        namespace: Path,
        address: str,
        workers: Workers,
        closed: list[Span],
        loaded: tuple[Span, ...] | None,
    ) -> None:
        self.namespace = namespace
        # Where the host sees this sandbox's traffic come from.
        self.address = address
        self._workers = workers
        self._closed = closed
        self._loaded = loaded

    async def attach_tap(self, uid: int) -> str:
        await self._workers.run(plumbing.attach_tap, self.namespace, uid)
        return rules.DOWNLINK

    async def attach_container(self, pid: int) -> None:
        await self._workers.run(plumbing.attach_container, self.namespace, pid)

    async def set_policy(self, policy: EgressPolicy) -> None:
        egress = compile_policy(policy, self._closed)
        if egress.open != self._loaded:
            await self._workers.run(
                plumbing.apply_rules, self.namespace, rules.replace_policy(egress.open, ())
            )
            self._loaded = egress.open
        await self._workers.run(plumbing.open_route, self.namespace)

    async def connect(self, port: int) -> socket.socket:
        with plumbing.inside(self.namespace):
            connection = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.get_running_loop().sock_connect(connection, (guest.ADDRESS, port))
        except BaseException:
            connection.close()
            raise
        return connection

    def hold(self) -> None:
        plumbing.set_held(self.namespace, True)

    def let_through(self) -> None:
        plumbing.set_held(self.namespace, False)
