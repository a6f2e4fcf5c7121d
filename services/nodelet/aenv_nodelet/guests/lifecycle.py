"""The node's guests: each is made here and released here, after success, an error or a crash alike."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Collection, Iterator
from pathlib import Path

import structlog
from cachetools import LRUCache
from google.protobuf.message import DecodeError

from aenv_core import metrics
from aenv_core.errors import Unsupported, first_error
from aenv_core.manifests import layers_of
from aenv_core.runtimes import runtime_of
from aenv_core.tables import NodeSettings
from aenv_core.tasks import Tasks
from aenv_core.v1.record_pb2 import GuestRecord
from aenv_core.v1.sandbox_pb2 import EgressPolicy, Resources, RuntimeInfo, SandboxSpec
from aenv_core.v1.store_pb2 import Layer, Manifest
from aenv_nodelet.envd.control import Identity
from aenv_nodelet.guests.cells import CellPool, Cells
from aenv_nodelet.guests.deps import GuestDeps
from aenv_nodelet.guests.guest import RECORD_VERSION, START_SECONDS, Guest
from aenv_nodelet.guests.room import CLAIM_SECONDS, Claim, Purpose
from aenv_nodelet.guests.stacks import disks_by_device
from aenv_nodelet.layers.cache import size_of
from aenv_nodelet.layers.repository import Repository
from aenv_nodelet.layers.states import descend
from aenv_nodelet.linux.processes import cores
from aenv_nodelet.runtimes.interface import Runtime

log = structlog.get_logger()

STUCK_SECONDS = 0.5
ADOPTIONS_AT_ONCE = 16
# The reply to whoever stopped a guest gets the CPU first.
REPLY_SECONDS = 0.01
# What a start takes beyond the saved state, and what a boot does. Growth after that is the throttler's care.
START_MIB = 12
BOOT_MIB = 96
MAX_REMEMBERED = 1024


class Guests:
    def __init__(
        self,
        deps: GuestDeps,
        cells: Cells,
        runtime: Runtime,
        repository: Repository,
        settings: NodeSettings,
    ) -> None:
        self._deps = deps
        self._cells = cells
        self._runtime = runtime
        self._repository = repository
        self.pool = CellPool(cells, runtime, settings.pool_size, settings.warm_pool_size)
        # More starts at once would only make each slower, and a burst would miss its deadlines.
        self._start_turns = asyncio.Semaphore(2 * cores())
        self._clearing = Tasks()
        self.throttling = deps.throttling
        # By cell: the guests that have been started, and have a machine.
        self.running: dict[str, Guest] = {}
        self._loading: set[Guest] = set()
        # How many of those that run are microVMs of each size.
        self._microvms: Counter[int] = Counter()
        self._state_mib: LRUCache[str, int] = LRUCache(MAX_REMEMBERED)
        deps.records.mkdir(exist_ok=True, mode=0o700)

    @property
    def runtime(self) -> RuntimeInfo:
        return self._runtime.info

    @property
    def applies_lag(self) -> bool:
        return self._runtime.applies_lag

    @property
    def largest_microvm_mib(self) -> int:
        """No capture takes more memory than this."""
        return max(+self._microvms, default=0)

    @property
    def loaded_mib(self) -> int:
        """What the guests that are being started have taken of their claims so far."""
        held = 0
        for guest in self._loading:
            with contextlib.suppress(OSError):  # it is going
                held += guest.cell.cgroup.memory_held()
        return held >> 20

    async def start(
        self,
        source: Manifest,
        resources: Resources,
        identity: Identity,
        egress: EgressPolicy,
        *,
        reusable: bool = False,
        claimed: bool = False,
    ) -> Guest:
        """Restores the manifest's machine, or boots its disk at this size.

        `reusable`: others will too. `claimed`: the caller holds a claim on the memory that it takes.
        """
        async with (
            self._fetched(source, resources) as record,
            contextlib.nullcontext() if claimed else self._claim(source, CLAIM_SECONDS),
        ):
            with self.pool.starting():
                async with self._loaded(source, record, reusable=reusable) as guest:
                    await guest.start(identity, egress)
        return self._add(guest)

    async def restore_ahead(self, source: Manifest) -> Guest:
        """The guest is held before its first instruction, until `start_held` or `stop`."""
        with self.pool.starting(ahead=True):
            async with (
                self._fetched(source, source.resources) as record,
                self._claim(source, 0),
                self._loaded(source, record, reusable=True) as guest,
                guest.deadline(START_SECONDS, "its disk was not read"),
            ):
                await guest.machine.read_ahead()
                return guest

    async def start_held(self, guest: Guest, identity: Identity, egress: EgressPolicy) -> None:
        with self.pool.starting():
            async with self._stopped_on_failure(guest):
                await guest.start(identity, egress)
        self._add(guest)

    async def suspend(self, guest: Guest) -> None:
        """Gives back all of a frozen guest but its network slot and connections, for `proceed` or `stop`."""
        self._remove(guest)
        try:
            await guest.cell.network.unplug()
        finally:
            await guest.machine.stop()
            await self._clear(guest.cell.id, guest.stacks.disks, guest, keep_slot=True)

    async def proceed(self, guest: Guest, source: Manifest, spec: SandboxSpec) -> None:
        """Restores a suspended guest from its capture. After an error it is suspended again."""
        async with self._fetched(source, source.resources) as record, self._start_turns:
            try:
                await self._cells.furnish(guest.cell.id)
                guest.renew(await self._runtime.prepare(guest.cell), record)
                with self._counted_as_loading(guest):
                    await guest.load(source.machine.id, reusable=False)
                    await guest.proceed(spec)
            except BaseException:
                await self.suspend(guest)
                raise
        self._add(guest)

    async def stop(self, guest: Guest) -> None:
        """Returns once the guest's processes are gone. The rest is given back a moment later."""
        # It cannot end while a read of its disk waits for the store.
        impatience = asyncio.get_running_loop().call_later(
            STUCK_SECONDS, lambda: self._clearing.spawn(self._abandon(guest.stacks.disks))
        )

        async def give_back() -> None:
            await asyncio.sleep(REPLY_SECONDS)
            try:
                await guest.machine.stop()
            finally:
                impatience.cancel()
                await self._clear(guest.cell.id, guest.stacks.disks, guest)

        try:
            self._remove(guest)
            if port := guest.cell.network.port:
                port.mute()
            await guest.disconnect()
            with metrics.stage("stop"):
                await guest.machine.kill()
        finally:
            self._clearing.spawn(give_back())

    async def recover(self, wanted: Collection[str], frozen: Collection[str]) -> dict[str, Guest]:
        """Takes over the wanted cells' guests from an earlier nodelet, and clears all else that it left."""
        devices = await self._deps.blocks.devices()
        guests: dict[str, Guest] = {}
        cell_ids = iter(self._cells.ids() | {path.name for path in self._deps.records.iterdir()})

        async def work() -> None:
            for cell_id in cell_ids:
                if guest := await self._adopt(cell_id, devices, cell_id in wanted, cell_id in frozen):
                    guests[cell_id] = self._add(guest)
                    if cell_id not in frozen:
                        self.throttling.watch(guest)

        with first_error():
            async with asyncio.TaskGroup() as group:
                for _ in range(ADOPTIONS_AT_ONCE):
                    group.create_task(work())
        used = {
            name for guest in guests.values() for name in (*guest.stacks.disks, guest.record.memory_device)
        }
        for name in devices.keys() - used:
            await self._deps.blocks.close(name)
        return guests

    async def lost_devices(self) -> list[str]:
        """Waits for a block server to die, and names the devices that went with it."""
        names = await self._deps.blocks.lost()
        for name in names:
            self._deps.memory.forget(name)
        return names

    async def await_disk_failure(self) -> None:
        await self._deps.blocks.failed.wait()
        self._deps.blocks.failed.clear()

    async def close(self) -> None:
        """Gives back the cells that no guest uses."""
        await self.pool.close()
        await self._clearing.drain()

    @contextlib.asynccontextmanager
    async def _fetched(self, source: Manifest, resources: Resources) -> AsyncIterator[GuestRecord]:
        """The record of a guest that starts from `source`, whose parts are on the node during the block."""
        record = GuestRecord(format_version=RECORD_VERSION, below=source)
        below = record.below
        below.ClearField("origin")
        for registry in {layer.blob.origin for layer in layers_of(below)} - {""}:
            self._runtime.check_origin(registry)
        if source.HasField("machine"):
            node, saved = runtime_of(self.runtime), runtime_of(source.machine.runtime)
            if not node.restores(saved):
                raise Unsupported(f"it was captured on {saved}, and this node has {node.versus(saved)}")
            below.machine.runtime.CopyFrom(self._runtime.needs_of(source.machine.runtime))
        else:
            below.resources.CopyFrom(resources)
            below.machine.runtime.CopyFrom(self._runtime.needs_of(None))
            below.machine.tools.CopyFrom(self._repository.tools)

        with self._deps.cache.lease(below):
            await self._repository.fetch(below)
            descend(below.machine, source.machine.id)
            yield record

    def _claim(self, source: Manifest, seconds: float) -> contextlib.AbstractAsyncContextManager[None]:
        """A container's state holds its memory. A microVM's is small, and its memory is loaded on demand."""
        if (state_id := source.machine.id) and state_id not in self._state_mib:
            self._state_mib[state_id] = size_of(self._deps.cache.state(state_id)) >> 20
        mib = self._state_mib[state_id] + START_MIB if state_id else BOOT_MIB
        return self._deps.room.claim(Claim(Purpose.START, mib), seconds)

    @contextlib.asynccontextmanager
    async def _loaded(self, source: Manifest, record: GuestRecord, *, reusable: bool) -> AsyncIterator[Guest]:
        """The guest is stopped if the block fails, and is the caller's if not."""
        async with self._start_turns:
            guest = Guest(self._deps, *await self.pool.take(), record)
            async with self._stopped_on_failure(guest):
                with self._counted_as_loading(guest):
                    await guest.load(source.machine.id, reusable=reusable)
                    yield guest

    @contextlib.contextmanager
    def _counted_as_loading(self, guest: Guest) -> Iterator[None]:
        self._loading.add(guest)
        try:
            yield
        finally:
            self._loading.remove(guest)

    def _add(self, guest: Guest) -> Guest:
        self.running[guest.cell.id] = guest
        self._microvms[guest.record.below.resources.memory_mib] += guest.machine.memory_diff is not None
        return guest

    def _remove(self, guest: Guest) -> None:
        self.throttling.exempt(guest)
        if self.running.pop(guest.cell.id, None):
            self._microvms[guest.record.below.resources.memory_mib] -= guest.machine.memory_diff is not None

    @contextlib.asynccontextmanager
    async def _stopped_on_failure(self, guest: Guest) -> AsyncIterator[None]:
        try:
            yield
        except BaseException:
            await self.stop(guest)
            raise

    async def _adopt(
        self, cell_id: str, devices: dict[str, Path], wanted: bool, frozen: bool
    ) -> Guest | None:
        """Clears the cell unless its guest is wanted and whole."""
        cell = await self._cells.adopt(cell_id)
        machine = await self._runtime.adopt(cell, frozen=frozen) if cell else None
        record = self._read_record(cell_id) if wanted and cell_id in devices else None
        disks = disks_by_device(cell_id, record.below) if record else {}
        if not (cell and machine and record and devices.keys() >= {*disks, record.memory_device} - {""}):
            left = [name for name in devices if name.partition(".")[0] == cell_id]
            await self._abandon(left)
            if machine:
                await machine.stop()
            await self._clear(cell_id, left, None)
            return None
        # The block server knows of a seal or a merge that the crash kept out of the record.
        for device, disk in disks.items():
            known = {layer.id: layer for layer in disk.layers}
            layers = [known.get(name) or Layer(id=name) for name in await self._deps.blocks.stack(device)]
            del disk.layers[:]
            disk.layers.extend(layers)
        guest = Guest(self._deps, cell, machine, record)
        guest.stopped = frozen
        if name := record.memory_device:
            await self._deps.memory.adopt(name, devices[name], cell_id)
        return guest

    def _read_record(self, cell_id: str) -> GuestRecord | None:
        try:
            record = GuestRecord.FromString((self._deps.records / cell_id).read_bytes())
        except (OSError, DecodeError):
            return None
        if record.format_version != RECORD_VERSION:
            raise Unsupported(
                "a newer release of aenv is running sandboxes here: stop them with that release"
            )
        return record

    async def _abandon(self, disks: Collection[str]) -> None:
        for name in disks:
            await self._deps.blocks.abandon(name)

    async def _clear(
        self, cell_id: str, disks: Collection[str], guest: Guest | None, *, keep_slot: bool = False
    ) -> None:
        await self._cells.remove(cell_id, keep_slot=keep_slot)
        for name in disks:
            await self._deps.blocks.close(name)
        await self._deps.memory.release(cell_id)
        if (record := self._deps.records / cell_id).exists():
            record.unlink()
        if guest:
            guest.stacks.release()
