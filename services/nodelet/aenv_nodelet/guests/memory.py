"""Memory files: one for each chain of memory layers, so that its clones share the host's page cache."""

import asyncio
import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from aenv_core.v1.store_pb2 import LayerStack
from aenv_nodelet.disks import BlockService
from aenv_nodelet.storage.cache import Cache, Lease

# Closing a file drops its cached pages, so this many templates' and snapshots' stay open unused.
IDLE_FILES = 8
PREFIX = "memory-"


@dataclass
class _File:
    path: Path
    lease: Lease
    reusable: bool
    cells: set[str] = field(default_factory=set)


def memory_name(stack: LayerStack) -> str:
    return PREFIX + hashlib.sha256(" ".join(layer.id for layer in stack.layers).encode()).hexdigest()[:24]


class MemoryFiles:
    def __init__(self, blocks: BlockService, cache: Cache) -> None:
        self._blocks = blocks
        self._cache = cache
        # Least lately used first.
        self._files: dict[str, _File] = {}
        # Keeps a name from being opened while it is being closed.
        self._lock = asyncio.Lock()

    async def open(self, stack: LayerStack, cell_id: str, *, reusable: bool) -> Path:
        name, layer_ids = memory_name(stack), [layer.id for layer in stack.layers]
        async with self._lock:
            file = self._files.pop(name, None)
            if file is None:
                path = await self._blocks.open_memory(name, layer_ids, stack.size)
                file = _File(path, self._lease(layer_ids), reusable)
            file.cells.add(cell_id)
            self._files[name] = file
            return file.path

    async def adopt(self, name: str, path: Path, cell_id: str) -> None:
        if name not in self._files:
            self._files[name] = _File(path, self._lease(await self._blocks.stack(name)), reusable=False)
        self._files[name].cells.add(cell_id)

    def forget(self, name: str) -> None:
        """The file went with its block server."""
        if file := self._files.pop(name, None):
            file.lease.release()

    async def release(self, cell_id: str) -> None:
        async with self._lock:
            for file in self._files.values():
                file.cells.discard(cell_id)
            idle = [name for name, file in self._files.items() if not file.cells]
            kept = [name for name in idle if self._files[name].reusable][-IDLE_FILES:]
            for name in idle:
                if name not in kept:
                    await self._blocks.close(name)
                    self.forget(name)

    def _lease(self, layer_ids: list[str]) -> Lease:
        lease = self._cache.lease()
        lease.parts.update(map(self._cache.layer, layer_ids))
        return lease
