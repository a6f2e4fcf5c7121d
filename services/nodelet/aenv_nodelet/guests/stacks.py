"""The layers under one guest's disks and memory, and the record that tells the next nodelet of them."""

from pathlib import Path

from aenv_core.files import write_atomically
from aenv_core.manifests import disks
from aenv_core.v1.record_pb2 import GuestRecord
from aenv_core.v1.store_pb2 import Layer, LayerStack, Manifest
from aenv_nodelet.guests.deps import GuestDeps
from aenv_nodelet.layers.cache import new_part_id


def disks_by_device(cell_id: str, manifest: Manifest) -> dict[str, LayerStack]:
    """The root disk's device has the cell's name, and each drive's has a number after that."""
    return {f"{cell_id}.{number}" if number else cell_id: disk for number, disk in enumerate(disks(manifest))}


class Stacks:
    def __init__(self, deps: GuestDeps, cell_id: str, record: GuestRecord) -> None:
        self._deps = deps
        self._cell_id = cell_id
        self.record = record
        self.lease = deps.cache.lease(record.below)

    @property
    def disks(self) -> dict[str, LayerStack]:
        return disks_by_device(self._cell_id, self.record.below)

    async def seal_disks(self) -> None:
        for name, disk in self.disks.items():
            layer_id = self._new_layer()
            if await self._deps.blocks.seal(name, layer_id):
                disk.layers.append(Layer(id=layer_id))

    async def pack_memory(self, diff: Path) -> None:
        layer_id, memory = self._new_layer(), self.record.below.machine.memory
        memory.size = diff.stat().st_size
        if await self._deps.packers.pack(diff, layer_id):
            memory.layers.append(Layer(id=layer_id))
            self.save()
        # Only now that the record has them: the runtime will not give these pages again.
        diff.unlink()

    async def shorten_chains(self) -> None:
        deps, below = self._deps, self.record.below
        changed = False
        for name, disk in self.disks.items():
            if merge := await deps.merger.advance(disk):
                self.lease.add(deps.cache.layer(merge.new_id))
                await deps.blocks.replace(name, merge.old_ids, merge.new_id)
                merge.apply(disk)
                changed = True
        if merge := await deps.merger.advance(below.machine.memory):
            self.lease.add(deps.cache.layer(merge.new_id))
            merge.apply(below.machine.memory)
            changed = True
        if changed:
            self.save()
            self.lease.replace(deps.cache.parts(below))

    def save(self) -> None:
        write_atomically(self._deps.records / self._cell_id, self.record.SerializeToString())

    def _new_layer(self) -> str:
        layer_id = new_part_id()
        self.lease.add(self._deps.cache.layer(layer_id))
        return layer_id
