"""The hubs of a node. Each lasts while a slot has a link to it."""

import asyncio
from ipaddress import IPv4Network
from pathlib import Path
from weakref import WeakValueDictionary

from aenv_core.errors import InvalidArgument
from aenv_core.v1.sandbox_pb2 import Membership
from aenv_nodelet.linux.threads import Workers
from aenv_nodelet.network import hub
from aenv_nodelet.network.hub import Hub, Members, Port
from aenv_nodelet.network.nftables import Nftables


class Hubs:
    # The node's sandboxes set this, before any guest joins.
    members: Members

    def __init__(self, folder: Path, pool: IPv4Network, nftables: Nftables, workers: Workers) -> None:
        self._folder = folder
        self._pool = pool
        self._nftables = nftables
        self._workers = workers
        self._hubs: dict[str, Hub] = {}
        # By slot.
        self.ports: dict[str, Port] = {}
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def find(self, network: str) -> Hub | None:
        return self._hubs.get(network)

    async def join(self, slot_id: str, slot: Path, membership: Membership) -> None:
        """Gives the slot these interfaces, in place of any that it has."""
        name, interfaces = membership.network, list(membership.interfaces)
        for subnet in (IPv4Network(it.subnet) for it in interfaces):
            if subnet.overlaps(self._pool):
                raise InvalidArgument(f"the subnet {subnet} overlaps the node's network.pool, {self._pool}")
        if (port := self.ports.get(slot_id)) and (port.hub.name != name or not interfaces):
            port.set_open(False)
            await self._workers.run(port.unwire, self._nftables)
            await self.leave(slot_id)
        if not interfaces:
            return
        async with self._turns.setdefault(name, asyncio.Lock()):
            if name not in self._hubs:
                self._folder.mkdir(exist_ok=True, mode=0o700)
                # Not in a thread, where a cancellation would lose its descriptors. It takes a millisecond.
                self._hubs[name] = Hub(self._folder / name, self.members)
                self._hubs[name].listen()
            found = self._hubs[name]
            port = self.ports[slot_id] = found.ports.setdefault(slot_id, Port(found, slot_id, slot))
        await self._workers.run(port.wire, self._nftables, interfaces)
        port.interfaces = interfaces
        found.review()

    async def leave(self, slot_id: str) -> None:
        if not (port := self.ports.pop(slot_id, None)):
            return
        async with self._turns.setdefault(name := port.hub.name, asyncio.Lock()):
            port.set_open(False)
            del port.hub.ports[slot_id]
            if not port.hub.ports:
                self._hubs.pop(name).detach()
                await self._workers.run(hub.demolish, self._folder / name)

    def sweep(self) -> None:
        """Removes the hubs that an earlier nodelet left, and that no guest has joined again."""
        for folder in self._folder.glob("*"):
            if folder.name not in self._hubs:
                hub.demolish(folder)

    def detach(self) -> None:
        self.ports.clear()
        while self._hubs:
            self._hubs.popitem()[1].detach()
