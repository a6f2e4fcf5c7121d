"""A node's share of the host's network: its table, and its slots."""

import asyncio
import hashlib
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from aenv_core.config import Settings
from aenv_core.egress import compile_policy
from aenv_core.files import write_atomically
from aenv_core.v1.sandbox_pb2 import EgressPolicy
from aenv_nodelet.network import nftables, plumbing, rules
from aenv_nodelet.network.slot import Slot
from aenv_nodelet.network.workers import Workers


class Network:
    def __init__(self, settings: Settings, run: Path) -> None:
        self._settings = settings.network
        self._folder = run / "network"
        self._group = int.from_bytes(hashlib.sha256(bytes(run)).digest()[:4]) >> 2 | 1 << 30
        self._table = f"aenv_{self._group:x}"
        self._closed = rules.closed_spans(self._settings)
        self._default = compile_policy(EgressPolicy(), self._closed).open
        self._workers = Workers(4)

    @classmethod
    async def start(cls, settings: Settings, run: Path) -> Self:
        self = cls(settings, run)
        self._folder.mkdir(mode=0o711, exist_ok=True)
        await self._workers.run(nftables.apply, rules.host_table(self._table, self._group, self._settings))
        return self

    def _candidates(self) -> Iterator[str]:
        pool = self._settings.pool
        start = random.randrange(pool.num_addresses)
        return (str(pool[(start + step) % pool.num_addresses]) for step in range(pool.num_addresses))

    async def acquire(self, slot_id: str) -> Slot:
        pin = self._folder / slot_id
        pin.touch(exist_ok=False)
        try:
            address = await self._workers.run(
                plumbing.build, pin, self._group, self._candidates(), self._default
            )
            write_atomically(pin.with_suffix(".json"), address.encode())
        except BaseException:
            await self.release(slot_id)
            raise
        return Slot(pin, address, self._workers, self._closed, self._default)

    async def adopt(self, slot_id: str) -> Slot | None:
        pin = self._folder / slot_id
        if not pin.with_suffix(".json").exists() or not plumbing.is_whole(pin):
            return None
        return Slot(pin, pin.with_suffix(".json").read_text(), self._workers, self._closed, None)

    def slot_ids(self) -> list[str]:
        return sorted(path.name for path in self._folder.iterdir() if "." not in path.name)

    async def release(self, slot_id: str) -> None:
        record = self._folder / f"{slot_id}.json"
        address = record.read_text() if record.exists() else None
        record.unlink(missing_ok=True)
        await self._workers.run(plumbing.demolish, self._folder / slot_id, address)

    async def detach(self) -> None:
        self._workers.close()

    async def close(self) -> None:
        await asyncio.gather(*map(self.release, self.slot_ids()))
        await self._workers.run(plumbing.delete_host_links, self._group)
        await self._workers.run(nftables.apply, rules.drop_host_table(self._table))
        await self.detach()
