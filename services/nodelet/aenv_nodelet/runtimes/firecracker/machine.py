"""One microVM, from the jailed process that waits in a pool to its end."""

import asyncio
import contextlib
import math
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import structlog

from aenv_core.config import Settings
from aenv_core.errors import AenvError, Corrupt, TimedOut
from aenv_core.tasks import Tasks
from aenv_core.v1 import sandbox_pb2 as pb
from aenv_nodelet.envd.control import Envd
from aenv_nodelet.linux.processes import private_bytes
from aenv_nodelet.network.rules import DOWNLINK
from aenv_nodelet.runtimes.firecracker import devices, endings, receive_ring, saved_state, working_set
from aenv_nodelet.runtimes.firecracker.api import VmmGone
from aenv_nodelet.runtimes.firecracker.balloon import Balloon
from aenv_nodelet.runtimes.firecracker.installed import Installed, Version
from aenv_nodelet.runtimes.firecracker.jail import Jail, uid_of
from aenv_nodelet.runtimes.interface import STOPPED, Cell, Ending, Hardware

log = structlog.get_logger()

# Beyond the guest's own: for the threads that serve its devices, and for the VMM's heap and the disk's cache.
VMM_CPUS = 0.5
VMM_THREADS = 16
VMM_MIB = 128
JAILER_SECONDS = 20


class CachedDisk:
    """The host's cache of a guest's disk. Firecracker cannot open a drive with O_DIRECT."""

    def __init__(self, link: Path) -> None:
        """`link` leads to the disk, for a later nodelet too."""
        self.link = link
        self._lock = threading.Lock()
        self._failure: OSError | None = None

    def write_back(self, *, drop: bool) -> OSError | None:
        """Returns the error, if the disk has ever lost a write. The kernel tells of that only once."""
        with self._lock, open(self.link, "rb", buffering=0) as file:
            try:
                os.fsync(file.fileno())
            except OSError as error:
                self._failure = error
            if drop:
                # The guest caches what it needs, and the host the layers: the device's copy is a third.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return self._failure


@dataclass(frozen=True)
class MicroVmDeps:
    """What all microVMs of a node have in common."""

    settings: Settings
    installed: Installed
    # By version: the releases that are kept for the memory that they saved.
    others: Mapping[str, Installed]
    loaded: working_set.Loaded

    async def start_jail(self, cell: Cell, installed: Installed) -> Jail:
        namespace, seconds = cell.network.namespace, JAILER_SECONDS * self.settings.deadline_scale
        try:
            async with asyncio.timeout(seconds):
                return await Jail.start(
                    installed, cell.folder, uid_of(namespace), namespace, cell.cgroup.wrap
                )
        except TimeoutError:
            raise TimedOut(f"Firecracker did not start within {seconds:g} s") from None


class MicroVm:
    drive_devices = devices.DRIVE_DEVICES
    signal_timer = math.inf
    builds_on = None

    def __init__(self, deps: MicroVmDeps, cell: Cell, jail: Jail) -> None:
        self._deps = deps
        self._settings = deps.settings.firecracker
        self._cell = cell
        self._version = deps.installed.version
        self._description = saved_state.Description(rates=devices.Rates.of(self._settings))
        # By their names in the jail. Links are there already if an earlier nodelet started the guest.
        self._disks = {link.stem: CachedDisk(link) for link in cell.folder.glob("*.link")}
        self._state_file = cell.folder / saved_state.STATE_FILE
        self._diff = cell.folder / "memory.diff"
        # For a later nodelet: the working set, which this guest hands on to its captures.
        self._inheritance = cell.folder / saved_state.DESCRIPTION_FILE
        self.frozen = self.stopped = self._changing_jail = False
        self._ending: Ending | None = None
        # Runs only while the guest does.
        self._upkeep = Tasks()
        self._halting = Tasks()
        self._move_into(jail)

    @property
    def memory_diff(self) -> Path:
        return self._diff

    @property
    def pid(self) -> int:
        return self._jail.process.pid

    async def boot(self, hardware: Hardware) -> None:
        installed = self._deps.installed
        await self._connect(hardware, {devices.KERNEL: installed.kernel, devices.INITRD: installed.initrd})
        await self._ask(
            *devices.core(hardware.resources, self._settings.extra_boot_args),
            *devices.peripherals(self._settings, self._version, DOWNLINK, hardware.drives),
            devices.START,
        )
        self._upkeep.spawn(self._keep_up())

    async def restore(self, hardware: Hardware, state: Path, memory: Path | None, lag_ms: int = 0) -> None:
        if memory is None:
            raise Corrupt("the saved machine has no memory")
        content, saved = saved_state.read(state)
        if saved.working_set and self._deps.loaded.claim(memory):
            self._upkeep.start(asyncio.to_thread(working_set.load, memory, saved.working_set))
        await self._connect(hardware, {devices.MEMORY: memory})
        self._state_file.write_bytes(content)
        await self._ask(devices.load(self._version, self._jail.lend(self._state_file)))
        if saved.rates != self._description.rates:
            await self._ask(*devices.change_rates(self._description.rates, self._disks))
        self._description.working_set = saved.working_set
        self._inheritance.write_text(self._description.model_dump_json())

    async def read_ahead(self) -> None:
        """`restore` has loaded the working set already."""

    async def release(self) -> None:
        await self._ask(devices.RESUME)
        self._upkeep.spawn(self._keep_up())

    async def record_working_set(self, state: Path) -> None:
        content, saved = saved_state.read(state)
        try:
            saved.working_set = await asyncio.to_thread(
                working_set.record, self._jail.process.pid, devices.MEMORY
            )
            saved_state.write(state, content, saved)
        except OSError as error:
            raise AenvError(f"cannot record the guest's working set: {error.strerror}") from None

    async def take_over(self, *, frozen: bool) -> bool:
        """Carries on from an earlier nodelet, wherever it stopped. False if it had started no guest."""
        instance = await self._jail.api.call("GET", "/")
        if instance["state"] == "Not started":
            return False
        self._version = Version.parse(instance["vmm_version"])
        with contextlib.suppress(OSError, ValueError):
            inherited = saved_state.Description.model_validate_json(self._inheritance.read_bytes())
            self._description.working_set = inherited.working_set
        self.frozen = self._balloon.inflated = True
        await (self._ask(devices.PAUSE) if frozen else self.thaw())
        await self._ask(*devices.change_rates(self._description.rates, self._disks))
        return True

    async def set_addresses(self, old: Sequence[str], new: Sequence[str]) -> None:
        await Envd(self._cell.network).set_addresses(old, new)

    async def flush(self, *, drop: bool = False) -> None:
        for disk in self._disks.values():
            if failure := await asyncio.to_thread(disk.write_back, drop=drop):
                # The kernel has dropped the writes that failed, and the guest believes that they were made.
                lost = f"its disk lost writes: {failure.strerror}"
                await self._end(Ending(pb.END_REASON_NODE_FAULT, lost))
                raise AenvError(lost)

    async def free_space(self, disk: int, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        device = ("/dev/vda", *self.drive_devices)[disk]
        return await Envd(self._cell.network).free_space(device.removeprefix("/dev/"), spans)

    async def freeze(self) -> None:
        if not self.frozen:
            await self._prepare_to_stop()
            await self._ask(devices.PAUSE)

    async def save(self, state: Path | None) -> None:
        frozen = self.frozen
        try:
            if not frozen:
                await self._prepare_to_stop()
            await self._pause(for_snapshot=state is not None)
            await self.flush()
            if state:
                await self._save(state)
        except Exception:
            if not frozen:
                with contextlib.suppress(AenvError):
                    await self.thaw()
            raise

    async def plan_save(self, state: Path, *, ahead: bool) -> None:
        """Every save holds only what has changed since the last."""

    def unsaved_mib(self) -> int:
        """At most: Firecracker does not tell how many pages are dirty."""
        return private_bytes(self.pid) >> 20

    async def thaw(self) -> None:
        if self.frozen:
            await self._ask(devices.RESUME)
            # Not before: a snapshot that was still on its way would have made a file of its own.
            self._jail.take_back(self._diff)
            await self._balloon.settle()
            self.frozen = False
            self._upkeep.spawn(self._keep_up())

    async def kill(self) -> None:
        await self.stop()

    async def stop(self) -> None:
        self.stopped = True
        await self._jail.process.kill()
        await self._upkeep.cancel()
        await self._jail.close()
        await self._halting.drain()

    async def wait(self) -> Ending:
        await self._jail.process.wait()
        return self.fault() or STOPPED

    def fault(self) -> Ending | None:
        jail = self._jail
        if not (self._ending or self.stopped or self._changing_jail) and jail.process.is_dying():
            oom_kills = self._cell.cgroup.oom_kills()
            self._ending = endings.explain(
                jail.process.returncode, oom_kills, jail.console.text(), jail.log.text()
            )
        return self._ending

    def strain(self) -> None:
        return None

    def continue_if_stopped(self) -> None:
        self._jail.process.continue_if_stopped()

    def diagnosis(self) -> str:
        return endings.quote(self._jail.console.text(), self._jail.log.text())

    def _move_into(self, jail: Jail) -> None:
        self._jail = jail
        envd = Envd(self._cell.network)
        self._balloon = Balloon(jail.api, envd, self._settings, self._deps.settings.deadline_scale)
        jail.console.on_output = self._watch_console

    async def _ask(self, *requests: devices.Request) -> None:
        with self._jail.process.kept_running():
            for request in requests:
                await self._jail.api.call(*request)

    async def _connect(self, hardware: Hardware, files: dict[str, Path]) -> None:
        """Gives the VMM its limits and its files."""
        release = self._deps.others.get(hardware.version, self._deps.installed)
        # The VMM that waited in the pool is of the current release, and may have died there.
        if release.version != self._version or self._jail.process.is_dying():
            self._ending, self._changing_jail, self._version = None, True, release.version
            await self._jail.close()
            self._move_into(await self._deps.start_jail(self._cell, release))
            self._changing_jail = False
        size = hardware.resources
        # The VMM writes the Diff, so the host charges it for that too: up to the guest's memory again.
        memory = (2 * size.memory_mib + VMM_MIB) << 20
        self._cell.cgroup.limit(size.cpu_count + VMM_CPUS, memory, size.cpu_count + VMM_THREADS)
        read_only, writable = files | {devices.TOOLS: hardware.tools}, {devices.DISK: hardware.disk}
        self._link(devices.DISK, hardware.disk)
        for number, drive in enumerate(hardware.drives):
            (writable if drive.writable else read_only)[devices.drive_name(number)] = drive.disk
            self._link(devices.drive_name(number), drive.disk)
        await self._jail.expose(read_only, writable)

    def _link(self, name: str, disk: Path) -> None:
        self._disks[name] = CachedDisk(self._cell.folder / f"{name}.link")
        self._disks[name].link.symlink_to(disk)

    async def _prepare_to_stop(self) -> None:
        self.frozen = True
        await self._upkeep.cancel()
        await self._balloon.settle()

    async def _pause(self, *, for_snapshot: bool) -> None:
        if self._version.tracks_all_received_frames or not for_snapshot:
            await self._ask(devices.PAUSE)
            return
        slot = self._cell.network
        slot.hold()
        try:
            await self._ask(devices.PAUSE)
            receive_ring.use_up(slot.namespace, DOWNLINK)
        finally:
            slot.let_through()

    async def _save(self, state: Path) -> None:
        jail = self._jail
        # Firecracker adds to a Diff that is there already, and forgets no page unless all were written.
        for path in (self._state_file, self._diff):
            path.touch(0o600)
        await self._ask(devices.save(jail.lend(self._state_file), jail.lend(self._diff)))
        jail.take_back(self._diff)
        saved_state.write(state, saved_state.read_bounded(self._state_file), self._description)

    async def _keep_up(self) -> None:
        # Not by stat: that would ask a FUSE file's server, and hold the whole nodelet up if it is stopped.
        cached = any(disk.link.readlink().is_relative_to("/dev") for disk in self._disks.values())
        while not self._jail.process.ended:
            await asyncio.sleep(self._settings.reclaim_seconds)
            try:
                if cached:
                    await self.flush(drop=True)
                await self._balloon.check()
            except (VmmGone, FileNotFoundError, ProcessLookupError):
                return
            except (AenvError, OSError) as error:
                log.debug("cannot reclaim a guest's memory", cell=self._cell.id, error=str(error))

    def _watch_console(self, tail: bytes) -> None:
        if endings.HALTED.search(tail[-200:]) and not self._ending:
            self._halting.spawn(self._end(endings.SHUT_DOWN))

    async def _end(self, ending: Ending) -> None:
        if not self.stopped:
            self._ending = self.fault() or ending
        await self._jail.process.kill()
