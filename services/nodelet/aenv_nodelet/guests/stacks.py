"""The layers under one guest's disks and memory, and the record that tells the next nodelet of them."""

import asyncio
import contextlib
from pathlib import Path

import structlog

from aenv_core.errors import AenvError
from aenv_core.files import write_atomically
from aenv_core.manifests import disks
from aenv_core.v1.record_pb2 import GuestRecord
from aenv_core.v1.store_pb2 import Layer, LayerStack, Manifest
from aenv_nodelet.guests.deps import GuestDeps
from aenv_nodelet.layers.cache import new_part_id
from aenv_nodelet.layers.merging import Merge
from aenv_nodelet.runtimes.interface import Machine

log = structlog.get_logger()

FREE_SPACE_SECONDS = 2


def disks_by_device(cell_id: str, manifest: Manifest) -> dict[str, LayerStack]:
    """The root disk's device has the cell's name, and each drive's has a number after that."""
    return {f"{cell_id}.{number}" if number else cell_id: disk for number, disk in enumerate(disks(manifest))}


class Stacks:
    def __init__(self, deps: GuestDeps, cell_id: str, record: GuestRecord) -> None:
        self._deps = deps
        self._cell_id = cell_id
        self.record = record
        self.lease = deps.cache.lease(record.below)
        self._last_state = deps.cache.lease()
        self._last_state.spare()

    @property
    def disks(self) -> dict[str, LayerStack]:
        return disks_by_device(self._cell_id, self.record.below)

    def keep_while_there_is_room(self, state: Path | None) -> None:
        self._last_state.replace([state] if state else [])

    def release(self) -> None:
        self.lease.release()
        self._last_state.release()

    async def trim_disks(self, machine: Machine) -> None:
        """Drops what the guest has freed, while it runs. A failure only leaves the next layer larger."""
        blocks = self._deps.blocks
        for number, (name, disk) in enumerate(self.disks.items()):
            try:
                if not (spans := await blocks.begin_trim(name, disk.template_layers)):
                    continue
                free = []
                try:
                    async with asyncio.timeout(FREE_SPACE_SECONDS * self._deps.deadline_scale):
                        free = await machine.free_space(number, spans)
                finally:
                    await blocks.trim(name, free)
            except (AenvError, OSError) as error:
                log.info("a disk is captured with its deleted data", disk=name, cause=repr(error))

    async def drop_garbage(self) -> None:
        """After a seal, merges away the data that earlier layers hold and the guest has freed since."""
        deps = self._deps
        for name, disk in self.disks.items():
            usage = []
            # A block server of an earlier release cannot tell.
            with contextlib.suppress(AenvError):
                if deps.merger.may_have_garbage(disk):
                    usage = await deps.blocks.usage(name, disk.template_layers)
            if merge := await deps.merger.drop_garbage(disk, usage, deps.deadline_scale):
                await self._apply(merge, name, disk)
                self.save()
                self.lease.replace(deps.cache.parts(self.record.below))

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
                await self._apply(merge, name, disk)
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

    async def _apply(self, merge: Merge, name: str, disk: LayerStack) -> None:
        self.lease.add(self._deps.cache.layer(merge.new_id))
        await self._deps.blocks.replace(name, merge.old_ids, merge.new_id)
        merge.apply(disk)

    def _new_layer(self) -> str:
        layer_id = new_part_id()
        self.lease.add(self._deps.cache.layer(layer_id))
        return layer_id
