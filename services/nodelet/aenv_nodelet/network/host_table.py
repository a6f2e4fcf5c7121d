"""The node's table in the host's firewall. It is watched, as reloading a firewall may flush every table."""

import asyncio
import contextlib
import errno
import socket

import structlog

from aenv_core.errors import AenvError
from aenv_core.tables import NetworkSettings
from aenv_nodelet.linux.threads import Workers
from aenv_nodelet.network import netlink, rules
from aenv_nodelet.network.nftables import Nftables

log = structlog.get_logger()

NFNLGRP_NFTABLES = 7
NFT_MSG_GETTABLE = 0xA01
NFTA_TABLE_NAME = 1
# family (inet), version, resource
NFGENMSG = bytes([1, 0, 0, 0])
# Between two looks, on a host whose firewall changes all the time.
REST_SECONDS = 0.05


class HostTable:
    def __init__(self, group: int, settings: NetworkSettings, nftables: Nftables, workers: Workers) -> None:
        self._name = f"aenv_{group:x}"
        self._script = rules.host_table(self._name, group, settings)
        self._nftables = nftables
        self._workers = workers
        self._watcher: asyncio.Task[None] | None = None

    async def load(self) -> None:
        await self._workers.run(self._nftables.apply, self._script)
        self._watcher = asyncio.create_task(self._watch())

    async def leave(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            await asyncio.wait([self._watcher])

    async def remove(self) -> None:
        await self.leave()
        await self._workers.run(self._nftables.apply, rules.drop_host_table(self._name))

    async def _watch(self) -> None:
        kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
        with socket.socket(socket.AF_NETLINK, kind, netlink.NETFILTER) as changes:
            # What changed is of no interest, so the least buffer will do, and may overflow.
            changes.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 0)
            changes.bind((0, 1 << NFNLGRP_NFTABLES - 1))
            while True:
                try:
                    await self._workers.run(self._put_back)
                except (OSError, AenvError) as error:
                    log.error("cannot put the node's firewall table back", error=str(error))
                    await asyncio.sleep(1)
                    continue
                await asyncio.sleep(REST_SECONDS)
                with contextlib.suppress(OSError):
                    await asyncio.get_running_loop().sock_recv(changes, 1)
                _drain(changes)

    def _put_back(self) -> None:
        name = netlink.attribute(NFTA_TABLE_NAME, self._name.encode() + b"\0")
        with netlink.Netlink(netlink.NETFILTER) as kernel:
            try:
                kernel.request("find the node's table", NFT_MSG_GETTABLE, NFGENMSG + name)
            except FileNotFoundError:
                self._nftables.apply(self._script)
                log.warning("something removed the node's firewall table; it is back", table=self._name)


def _drain(changes: socket.socket) -> None:
    # After an overflow the kernel sends nothing more until the queue has been emptied.
    with contextlib.suppress(BlockingIOError):
        while True:
            try:
                changes.recv(1)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
