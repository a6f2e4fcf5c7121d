"""A node's share of the host's network: its table, and its slots.

A slot is a folder under `run`, holding its pinned namespace and a record. The record is written last and
removed first, so a slot without one is half-made.
"""

import asyncio
import hashlib
import random
import shutil
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

from aenv_core import guest
from aenv_core.config import Settings
from aenv_core.v1.sandbox_pb2 import EgressPolicy, Membership
from aenv_nodelet.linux.threads import Workers
from aenv_nodelet.network import firewall, plumbing, rules
from aenv_nodelet.network.firewall import Firewall
from aenv_nodelet.network.host_table import HostTable
from aenv_nodelet.network.hub import Port
from aenv_nodelet.network.hubs import Hubs
from aenv_nodelet.network.inspector import Turns
from aenv_nodelet.network.name_server import NameServer
from aenv_nodelet.network.nftables import Nftables
from aenv_nodelet.network.resolvers import Resolvers

PIN = "namespace"
RECORD = "record.json"
IP_BIND_ADDRESS_NO_PORT = 24


def link_group(run: Path) -> int:
    """The group that marks a node's links, far above the groups that people number by hand."""
    return 1 << 30 | int.from_bytes(hashlib.sha256(bytes(run)).digest()[:4]) >> 2


class Slot:
    """One sandbox's network, as its runtime and its lifecycle use it."""

    def __init__(
        self, namespace: Path, address: str, firewall: Firewall, workers: Workers, hubs: Hubs
    ) -> None:
        # The pinned namespace around the guest.
        self.namespace = namespace
        # Where the host sees this sandbox's traffic come from.
        self.address = address
        self._firewall = firewall
        self._workers = workers
        self._hubs = hubs
        # Set while the guest's connections must outlive its machine. A new link is then held from the start.
        self.keeps_connections = False

    @property
    def port(self) -> Port | None:
        """Its link to a private network."""
        return self._hubs.ports.get(self.namespace.parent.name)

    async def join(self, membership: Membership) -> None:
        """The guest must have its link. It can send to peers at once, and hears them once `port` opens."""
        await self._hubs.join(self.namespace.parent.name, self.namespace, membership)

    async def attach_tap(self, uid: int) -> str:
        """Makes a tap in `namespace` for `uid` to open, and returns its name: the same in every slot."""
        await self._workers.run(plumbing.attach_tap, self.namespace, uid, self.keeps_connections)
        return rules.DOWNLINK

    async def attach_container(self, pid: int) -> None:
        """Gives that process's own, empty network namespace its links, address and route."""
        await self._workers.run(plumbing.attach_container, self.namespace, pid, self.keeps_connections)

    async def unplug(self) -> None:
        """Takes the guest's link away. Packets to the guest are dropped, and no sender is told."""
        await self._workers.run(plumbing.unplug, self.namespace)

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

    async def forget_connections(self) -> None:
        """Those to the outside. As in a new slot, the guest gets a reset when it next sends on one."""
        await self._workers.run(plumbing.forget_connections, self.namespace)

    def packets(self) -> int:
        """How many have passed between the guest and all but the nodelet, either way."""
        return plumbing.count_packets(self.namespace)

    def hold(self) -> None:
        """Silently drops packets to the guest until `let_through`. Senders retransmit them."""
        plumbing.set_held(self.namespace, True)

    def let_through(self) -> None:
        plumbing.set_held(self.namespace, False)


class Network:
    def __init__(self, settings: Settings, run: Path) -> None:
        self._settings = settings
        self._folder = run / "network"
        self._group = link_group(run)
        self._closed = tuple(rules.closed_spans(settings.network))
        # Apart, so that a running sandbox never queues behind a fork's new slots, nor those behind
        # removals, which spend most of their time waiting for RCU grace periods.
        self._workers, self._builders, self._removers = Workers(4), Workers(2), Workers(16)
        self._nftables = Nftables()
        self._table = HostTable(self._group, settings.network, self._nftables, self._workers)
        self._resolvers = Resolvers(settings.network.dns_servers, settings.deadline_scale)
        self._turns = Turns()
        self.hubs = Hubs(run / "hubs", settings.network.pool, self._nftables, self._builders)
        self._served: dict[str, tuple[NameServer, Firewall]] = {}

    @classmethod
    async def start(cls, settings: Settings, run: Path) -> Self:
        """Takes over whatever an earlier nodelet with the same `run` left."""
        self = cls(settings, run)
        self._folder.mkdir(mode=0o711, exist_ok=True)
        try:
            await self._table.load()
        except BaseException:
            await self.detach()
            raise
        return self

    async def acquire(self, slot_id: str) -> Slot:
        """A new slot, closed until its `set_policy`. NoCapacity if the pool has no address left."""
        (self._folder / slot_id).mkdir(mode=0o711)
        try:
            return self._serve(slot_id, await self._builders.run(self._build, slot_id), adopted=None)
        except BaseException:
            await self.release(slot_id)
            raise

    async def adopt(self, slot_id: str) -> Slot | None:
        """None if the slot is gone or half-made. Its rules still hold; names resolve after `set_policy`."""
        folder = self._folder / slot_id
        await self._stop_serving(slot_id)
        record = firewall.Record.read(folder / RECORD)
        # Not in a thread, which costs more than these calls: a node that is starting serves nobody yet.
        if record is None or not (address := plumbing.address_of(folder / PIN)):
            return None
        # The last nodelet may have died in the middle of a capture.
        plumbing.set_held(folder / PIN, False)
        return self._serve(slot_id, address, adopted=record)

    def slot_ids(self) -> list[str]:
        return sorted(path.name for path in self._folder.glob("*"))

    async def release(self, slot_id: str) -> None:
        """For after the guest has stopped. Harmless twice, and on a half-made slot."""
        try:
            await self._stop_serving(slot_id)
            await self.hubs.leave(slot_id)
        finally:
            await self._removers.run(self._demolish, slot_id)

    async def detach(self) -> None:
        """Leaves the slots and the table to the next nodelet."""
        await self._table.leave()
        self.hubs.detach()
        for slot_id in list(self._served):
            await self._stop_serving(slot_id)
        self._nftables.close()
        for workers in (self._workers, self._builders, self._removers):
            workers.close()

    async def close(self) -> None:
        """Leaves no namespace, link or rule."""
        await asyncio.gather(*map(self.release, self.slot_ids()))
        self.hubs.sweep()
        # Those of namespaces that lost their pin, as when `run` was unmounted, and linger.
        await self._removers.run(plumbing.delete_host_links, self._group)
        await self._table.remove()
        await self.detach()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _build(self, slot_id: str) -> str:
        folder = self._folder / slot_id
        (folder / PIN).touch()
        default = firewall.compiled(b"", self._closed)
        address = plumbing.build(folder / PIN, self._nftables, self._group, self._candidates(), default.open)
        firewall.Record().write(folder / RECORD)
        return address

    def _candidates(self) -> Iterator[str]:
        # From a random place, so that the first is nearly always free, whoever else shares the pool.
        pool = self._settings.network.pool
        start = random.randrange(pool.num_addresses)
        return (str(pool[(start + step) % pool.num_addresses]) for step in range(pool.num_addresses))

    def _demolish(self, slot_id: str) -> None:
        folder = self._folder / slot_id
        (folder / RECORD).unlink(missing_ok=True)
        plumbing.demolish(folder / PIN)
        shutil.rmtree(folder, ignore_errors=True)

    def _serve(self, slot_id: str, address: str, adopted: firewall.Record | None) -> Slot:
        pin, record = self._folder / slot_id / PIN, self._folder / slot_id / RECORD
        guard = Firewall(pin, record, self._closed, self._nftables, self._workers, self._turns, adopted)
        slot, scale = Slot(pin, address, guard, self._workers, self.hubs), self._settings.deadline_scale
        self._served[slot_id] = NameServer(pin, guard, self._resolvers, lambda: slot.port, scale), guard
        return slot

    async def _stop_serving(self, slot_id: str) -> None:
        for part in self._served.pop(slot_id, ()):
            await part.close()
