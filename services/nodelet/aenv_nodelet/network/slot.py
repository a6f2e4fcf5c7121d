"""One sandbox's network, as its runtime and its lifecycle use it."""

import asyncio
import socket
from collections.abc import Iterable
from pathlib import Path

from aenv_core import guest
from aenv_core.v1.sandbox_pb2 import EgressPolicy
from aenv_nodelet.linux.threads import Workers
from aenv_nodelet.network import plumbing, rules
from aenv_nodelet.network.firewall import Firewall

IP_BIND_ADDRESS_NO_PORT = 24


class Slot:
    def __init__(self, namespace: Path, address: str, firewall: Firewall, workers: Workers) -> None:
        # The pinned namespace around the guest.
        self.namespace = namespace
        # Where the host sees this sandbox's traffic come from.
        self.address = address
        self._firewall = firewall
        self._workers = workers

    async def attach_tap(self, uid: int) -> str:
        """Makes a tap in `namespace` for `uid` to open, and returns its name: the same in every slot."""
        await self._workers.run(plumbing.attach_tap, self.namespace, uid)
        return rules.DOWNLINK

    async def attach_container(self, pid: int) -> None:
        """Gives that process's own, empty network namespace its links, address and route."""
        await self._workers.run(plumbing.attach_container, self.namespace, pid)

    async def set_policy(self, policy: EgressPolicy, admissions: Iterable[str] = ()) -> None:
        """Replaces the policy in one step. Until the first call a new slot lets nothing out.

        For a restored guest, `admissions` are those of the slot in which it was captured.
        """
        await self._firewall.set_policy(policy, admissions)

    @property
    def admissions(self) -> list[str]:
        """The addresses that allowed domains have opened, as `name=address`. Guests cache them."""
        return self._firewall.admissions

    async def connect(self, port: int) -> socket.socket:
        """A non-blocking connection from the router's address to the guest. OSError if it is refused."""
        with plumbing.inside(self.namespace):
            connection = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # If the guest's link is gone this fails, where the default route would take the SYN in silence.
            connection.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)
            connection.bind((guest.ROUTER_ADDRESS, 0))
            await asyncio.get_running_loop().sock_connect(connection, (guest.ADDRESS, port))
        except BaseException:
            connection.close()
            raise
        return connection

    def packets(self) -> int:
        """How many have passed between the guest and all but the nodelet, either way."""
        return plumbing.count_packets(self.namespace)

    def hold(self) -> None:
        """Silently drops packets to the guest until `let_through`. Senders retransmit them."""
        plumbing.set_held(self.namespace, True)

    def let_through(self) -> None:
        plumbing.set_held(self.namespace, False)
