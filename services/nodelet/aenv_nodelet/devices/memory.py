"""Memory files: one for each chain of memory layers, so that its clones share the host's page cache."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from aenv_core.errors import Unavailable
from aenv_core.tasks import SingleFlight
from aenv_core.v1.store_pb2 import LayerStack
from aenv_nodelet.devices.service import BlockService
from aenv_nodelet.layers.cache import Cache, Lease

# Closing a file drops its cached pages, so this many templates' and snapshots' stay open unused.
IDLE_FILES = 8
PREFIX = "memory-"


@dataclass(eq=False)
class _File:
    name: str
    lease: Lease
    reusable: bool
    # None until it is open.
    path: Path | None = None
    cells: set[str] = field(default_factory=set)


def memory_name(stack: LayerStack) -> str:
    return PREFIX + hashlib.sha256(" ".join(layer.id for layer in stack.layers).encode()).hexdigest()[:24]


class MemoryFiles:
    """It needs no lock: the books change before any wait, and the block service keeps calls in order."""

    def __init__(self, blocks: BlockService, cache: Cache) -> None:
        self._blocks = blocks
        self._cache = cache
        self._by_name: dict[str, _File] = {}
        self._by_cell: dict[str, _File] = {}
        # Open files that no cell uses, least lately used first.
        self._idle: list[_File] = []
        self._opening = SingleFlight[_File, Path]()

    async def open(self, stack: LayerStack, cell_id: str, *, reusable: bool) -> Path:
        """The cell must be released afterwards, even if this fails."""
        name, layer_ids = memory_name(stack), [layer.id for layer in stack.layers]
        file = self._use(name, layer_ids, cell_id, reusable)

        async def open_file() -> Path:
            if self._by_name.get(name) is not file:
                raise Unavailable(f"cannot open {name}: it was closed meanwhile")
            return await self._blocks.open_memory(name, layer_ids, stack.size)

        file.path = file.path or await self._opening.run(file, open_file)
        return file.path

    async def adopt(self, name: str, path: Path, cell_id: str) -> None:
        self._use(name, await self._blocks.stack(name), cell_id, reusable=False).path = path

    def forget(self, name: str) -> None:
        """The file went with its block server."""
        if file := self._by_name.pop(name, None):
            self._idle = [other for other in self._idle if other is not file]
            file.lease.release()

    async def release(self, cell_id: str) -> None:
        if not (file := self._by_cell.pop(cell_id, None)):
            return
        file.cells.remove(cell_id)
        if file.cells or self._by_name.get(file.name) is not file:
            return
        if file.reusable and file.path:
            self._idle.append(file)
            if len(self._idle) <= IDLE_FILES:
                return
            file = self._idle.pop(0)
        del self._by_name[file.name]
        with file.lease:
            await self._blocks.close(file.name)

    def _use(self, name: str, layer_ids: list[str], cell_id: str, reusable: bool) -> _File:
        if not (file := self._by_name.get(name)):
            file = self._by_name[name] = _File(name, self._cache.lease(), reusable)
            file.lease.update(map(self._cache.layer, layer_ids))
        elif file in self._idle:
            self._idle.remove(file)
        file.cells.add(cell_id)
        self._by_cell[cell_id] = file
        return file
