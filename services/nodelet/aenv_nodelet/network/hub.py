"""A private network on its node: a namespace that routes among its members' slots.

    guest ── [slot] private ── m<slot> [hub] held ── the nodelet

A guest holds its private address itself, and nothing translates or tracks its packets. So a connection
between members is all in the two guests, and goes on wherever their captures are restored.

Only an address whose guest can take packets now has a route. Packets for any other come to the nodelet,
which keeps them until it has. To drop them would lose a datagram, and cost a connection TCP's backoff.
"""

import asyncio
import contextlib
import os
import shutil
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from aenv_core import guest
from aenv_core.v1.sandbox_pb2 import Interface
from aenv_nodelet.linux import mounts
from aenv_nodelet.network import plumbing, rules
from aenv_nodelet.network.links import Links, open_tun
from aenv_nodelet.network.nftables import Nftables
from aenv_nodelet.network.packets import has_news, unreachable
from aenv_nodelet.network.plumbing import GATEWAY, NOBODYS_MAC
from aenv_nodelet.network.rules import DOWNLINK, PRIVATE_LINK

PIN = "namespace"
HELD_LINK = "held"
# The newest so many are kept for each address, and the nodelet reads no more in each of these periods.
MAX_HELD_PACKETS = 256
READ_PERIOD_SECONDS = 0.1

_HUB_MAC = "02:ae:00:00:00:03"
_SLOT_MAC = "02:ae:00:00:00:04"
_SYSCTLS = {
    "ipv4/ip_forward": 1,
    # A packet that was kept comes back over another link than its sender's.
    "ipv4/conf/all/rp_filter": 0,
    "ipv4/conf/default/rp_filter": 0,
    "ipv6/conf/default/disable_ipv6": 1,
}


class Members(Protocol):
    """Who is in the node's private networks, whether or not they have a guest."""

    def interfaces(self, network: str) -> list[Interface]: ...

    def wake(self, network: str, address: str, *, with_news: bool) -> None:
        """A member that runs has sent packets there. With no news, they only acknowledge or probe."""


class Port:
    """One slot's link to a hub. It passes nothing to its guest until it is opened."""

    def __init__(self, hub: "Hub", slot_id: str, slot: Path) -> None:
        self.hub = hub
        self.interfaces: Sequence[Interface] = ()
        self.is_open = False
        self.holds = 0
        self.link = f"m{slot_id[:14]}"
        self._slot = slot
        # Is there once the slot's table has been made to jump to a member's rules.
        self._joined = slot.with_name("joined")

    def set_open(self, is_open: bool) -> None:
        self.is_open = is_open
        self.hub.review()

    def mute(self) -> None:
        """For a guest that is about to be killed, whose kernel would close connections that live on."""
        self.set_open(False)
        with plumbing.unless_gone(), plumbing.links_of(self._slot) as slot:
            slot.set_neighbour(slot.number(PRIVATE_LINK), GATEWAY, NOBODYS_MAC)

    def reachable(self) -> list[Interface]:
        """Its own interfaces too."""
        subnets = {it.subnet for it in self.interfaces}
        return [it for it in self.hub.members.interfaces(self.hub.name) if it.subnet in subnets]

    def wire(self, nftables: Nftables, interfaces: Sequence[Interface]) -> None:
        """Blocks. It takes over a link that is there, which after a restart leads to this hub."""
        with plumbing.links_of(self.hub.pin) as hub, plumbing.inside(self._slot), Links() as slot:
            nftables.apply(rules.membership(interfaces, is_first=not self._joined.exists()))
            self._joined.touch()
            if not any(name == PRIVATE_LINK for _, name in socket.if_nameindex()):
                with plumbing.opened(self._slot) as namespace:
                    hub.add_veth(self.link, _HUB_MAC, PRIVATE_LINK, _SLOT_MAC, namespace)
            hub.bring_up(self.link)
            hub.set_neighbour(hub.number(self.link), GATEWAY, _SLOT_MAC)
            slot.bring_up(PRIVATE_LINK)
            slot.set_neighbour(private := slot.number(PRIVATE_LINK), GATEWAY, _HUB_MAC)
            for old in (it for it in self.interfaces if it not in interfaces):
                slot.remove_route(old.subnet)
                slot.remove_route(old.address)
            for interface in interfaces:
                slot.route_via(private, GATEWAY, interface.subnet)
                slot.route_via(slot.number(DOWNLINK), guest.ADDRESS, interface.address)
            plumbing.await_carrier(hub, self.link)

    def unwire(self, nftables: Nftables) -> None:
        """Blocks. For a guest that runs on: the link of one that has stopped goes with its slot."""
        with plumbing.inside(self._slot), Links() as slot:
            nftables.apply(rules.membership((), is_first=False))
            for interface in self.interfaces:
                slot.remove_route(interface.address)
            slot.delete(PRIVATE_LINK)


class Hub:
    def __init__(self, folder: Path, members: Members) -> None:
        """Blocks. Makes the namespace, or takes over the one that is there."""
        self.name, self.pin, self.members = folder.name, folder / PIN, members
        self.ports: dict[str, Port] = {}
        self.holds = 0
        self._routes: dict[str, Port] = {}
        self._held: dict[str, deque[bytes]] = {}
        self._budget = MAX_HELD_PACKETS
        self._refill: asyncio.TimerHandle | None = None
        folder.mkdir(exist_ok=True)
        if not (is_made := self.pin.exists() and self.pin.stat().st_dev != folder.stat().st_dev):
            self.pin.touch()
        with contextlib.ExitStack() as undo, (plumbing.inside if is_made else plumbing.inside_new)(self.pin):
            plumbing.set_sysctls(_SYSCTLS)
            self._tun = open_tun(HELD_LINK)
            undo.callback(os.close, self._tun)
            self._links = undo.enter_context(Links())
            self._links.bring_up("lo")  # with no address at all, the kernel takes no route through a gateway
            self._links.bring_up(HELD_LINK)
            self._links.route_all_to(self._links.number(HELD_LINK))
            undo.pop_all()

    def listen(self) -> None:
        self._budget, self._refill = MAX_HELD_PACKETS, None
        asyncio.get_running_loop().add_reader(self._tun, self._read)

    def detach(self) -> None:
        """Members that run go on reaching each other."""
        if self._refill:
            self._refill.cancel()
        asyncio.get_running_loop().remove_reader(self._tun)
        os.close(self._tun)
        self._links.socket.close()
        self.ports.clear()
        self._routes.clear()
        self._held.clear()

    def review(self) -> None:
        """Routes to the guests that can take packets now, gives them what was kept, and wakes the others."""
        ready = [] if self.holds else [it for it in self.ports.values() if it.is_open and not it.holds]
        routes = {interface.address: port for port in ready for interface in port.interfaces}
        for address in self._routes.keys() - routes.keys():
            self._links.remove_route(address)
        for address, port in routes.items() - self._routes.items():
            self._links.route_via(self._links.number(port.link), GATEWAY, address)
        self._routes = routes
        held, self._held = self._held, {}
        self._sort([packet for packets in held.values() for packet in packets])

    def _read(self) -> None:
        loop, packets = asyncio.get_running_loop(), list[bytes]()
        with contextlib.suppress(BlockingIOError):
            while len(packets) < self._budget:
                packets.append(os.read(self._tun, 1 << 16))
        self._budget -= len(packets)
        self._refill = self._refill or loop.call_later(READ_PERIOD_SECONDS, self.listen)
        if not self._budget:
            loop.remove_reader(self._tun)
        self._sort(packets)

    def _sort(self, packets: list[bytes]) -> None:
        known = {it.address for it in self.members.interfaces(self.name)} if packets else set()
        wanted: dict[str, bool] = {}
        for packet in packets:
            source, destination = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
            if destination in self._routes:
                self._send(packet)
            elif destination in known:
                self._held.setdefault(destination, deque(maxlen=MAX_HELD_PACKETS)).append(packet)
                if source in self._routes:
                    wanted[destination] = wanted.get(destination) or has_news(packet)
            elif source in known and (refusal := unreachable(packet)):
                self._sort([refusal])
        for address, with_news in wanted.items():
            self.members.wake(self.name, address, with_news=with_news)

    def _send(self, packet: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(self._tun, packet)


@contextlib.contextmanager
def holding(part: Port | Hub | None) -> Iterator[None]:
    """Keeps the packets for one guest, or for all of a network, until the block's end."""
    if part is None:
        yield
        return
    review: Callable[[], None] = part.review if isinstance(part, Hub) else part.hub.review
    part.holds += 1
    try:
        review()
        yield
    finally:
        part.holds -= 1
        review()


def demolish(folder: Path) -> None:
    mounts.unmount(folder / PIN)
    shutil.rmtree(folder, ignore_errors=True)
