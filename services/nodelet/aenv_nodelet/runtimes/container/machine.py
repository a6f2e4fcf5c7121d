"""One container, from its empty cell to its end."""

import asyncio
import contextlib
import os
import signal
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from google.protobuf.message import DecodeError
from pydantic import BaseModel, ValidationError

from aenv_core.errors import AenvError, WrongState
from aenv_core.files import write_atomically
from aenv_envd.system.free_space import free_extents
from aenv_nodelet.children.process import Process
from aenv_nodelet.linux.oom import OomKills, refaulted_bytes
from aenv_nodelet.linux.processes import status_of
from aenv_nodelet.linux.threads import Threads
from aenv_nodelet.runtimes.container import blame, guest_network, handles, layout, meminfo
from aenv_nodelet.runtimes.container import state as capture
from aenv_nodelet.runtimes.container.boot import Launcher
from aenv_nodelet.runtimes.container.cpus import Pinning
from aenv_nodelet.runtimes.container.criu import Criu, CriuDied, CriuFailed
from aenv_nodelet.runtimes.container.deps import ContainerDeps
from aenv_nodelet.runtimes.container.dump import let_packets_through
from aenv_nodelet.runtimes.container.handles import Handles, mount_points
from aenv_nodelet.runtimes.container.saver import Saver
from aenv_nodelet.runtimes.container.stage import CellStage
from aenv_nodelet.runtimes.container.traces import Traces
from aenv_nodelet.runtimes.interface import STOPPED, Cell, Ending, Hardware, Strain

RECORD = "container.json"
# What CRIU itself needs while it restores, beyond the guest's own.
CRIU_BYTES = 64 << 20
CRIU_PROCESSES = 64
# How long a CRIU that is no longer wanted gets to say what it has made.
ABANDON_SECONDS = 30


class Record(BaseModel):
    """Written to the cell's folder once the guest runs, for the next nodelet."""

    format_version: Literal[1] = 1
    pid: int = 0
    boot_id: str = ""
    cpu_count: int = 0
    cpus: list[int] = []
    memory_bytes: int = 0
    # Their device numbers.
    root: int = 0
    drives: list[int] = []
    first_open_port: int = 1024


class Container:
    memory_diff = None
    drive_devices = ()

    def __init__(self, deps: ContainerDeps, cell: Cell) -> None:
        self._deps = deps
        self._cell = cell
        self._binds = layout.binds(cell.cgroup.unified)
        self._threads = Threads()
        self._stage = CellStage(deps.stage)
        self._handles = Handles()
        self._record = Record()
        self._pinning = Pinning(cell.cgroup, [])
        self._saver = Saver(deps, cell, self._handles, self._threads, self._kill_because)
        self._init: Process | None = None
        self._restorer: Criu | None = None
        self._killing: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[None] | None = None
        self._oom = OomKills(cell.cgroup, cell.folder / "oom-kills")
        self._ending: Ending | None = None

    @property
    def pid(self) -> int:
        assert self._init
        return self._init.pid

    @property
    def builds_on(self) -> Path | None:
        return self._saver.changes.last

    @property
    def signal_timer(self) -> float:
        return self._saver.signal_timer

    @property
    def frozen(self) -> bool:
        return self._saver.holds_guest

    @property
    def stopped(self) -> bool:
        return bool(self._killing)

    async def prepare(self) -> None:
        with _cannot("prepare a container"):
            self._oom.open()
            await self._threads.run(self._stage.build, self._cell.cgroup)
            self._restorer = self._deps.restorer(self._stage.fd, self._cell.cgroup)

    async def adopt(self, *, frozen: bool) -> bool:
        try:
            record = Record.model_validate_json((self._cell.folder / RECORD).read_bytes())
            if record.pid not in self._cell.cgroup.processes():
                return False
            self._oom.open()
            self._init = Process(record.pid)
            # A dump that has lost its nodelet rolls back by itself.
            while self._held_by_criu(record.pid):
                await asyncio.sleep(0.01)
            await self._threads.run(self._handles.open_in_guest, record.pid, record.drives)
        except (OSError, ValidationError):
            return False
        self._record = record
        self._pinning.cpus = record.cpus
        self._deps.cpus.take(self._pinning)
        self._watch_meminfo()
        let_packets_through(self._cell, self._init)
        self._saver.freezer.adopt()
        await (self.freeze() if frozen else self.thaw())
        return True

    async def boot(self, hardware: Hardware) -> None:
        await self._close_criu()
        self._take_share(hardware)
        self._record.first_open_port = 0

        def furnish() -> None:
            self._cell.cgroup.limit(*self._limits)
            self._furnish(hardware, str(uuid.uuid4()))

        with _cannot("boot the container"):
            await self._threads.run(furnish)
            self._watch_meminfo()
            launcher = Launcher(self._cell, self._stage.fd, self._handles.console)
            try:
                # Only the launcher knows the pid, and a child of ours that we don't know is never reaped.
                claim = self._deps.tasks.start(self._claim(launcher))
                try:
                    pid = await asyncio.shield(claim)
                except asyncio.CancelledError:
                    await asyncio.wait([claim])
                    raise
                os.sched_setaffinity(pid, self._record.cpus)
                await self._cell.network.attach_container(pid)
                guest_network.configure(pid, self._record.first_open_port)
                await launcher.start(pid, hardware.drives)
            finally:
                await launcher.close()
            self._started(pid)

    async def restore(self, hardware: Hardware, state: Path, memory: Path | None, lag_ms: int = 0) -> None:
        if not self._restorer:
            raise WrongState("cannot restore the container: its cell has been used")
        if not self._restorer.process.usable:  # any more, after its wait in the pool
            await self._close_criu()
            with _cannot("restore the container"):
                self._restorer = self._deps.restorer(self._stage.fd, self._cell.cgroup)
        cgroup, criu = self._cell.cgroup, self._restorer
        self._take_share(hardware)

        def furnish(description: capture.Description) -> None:
            # The guest's own limits come once CRIU is done, and before the guest runs.
            room = max(self._record.memory_bytes, sum(description.sizes.values())) + CRIU_BYTES
            cgroup.limit(len(self._deps.cpus), room, self._deps.max_processes + CRIU_PROCESSES)
            self._furnish(hardware, description.boot_id)

        def prepare(pid: int) -> Traces:
            guest_network.configure(pid, self._record.first_open_port)
            guest_network.hold_loopback(pid, True)
            if hardware.addresses:
                guest_network.set_addresses(pid, (), hardware.addresses)
            return Traces(state, self._handles.root)

        def confine(pid: int) -> None:
            guest_network.hold_loopback(pid, False)
            traces.remove()
            self._saver.changes.note(state, criu.process.pid)
            self._pinning.restore(description.chosen_cpus, description.cpus, but=criu.process.pid)
            # It may need more than the original did, as some pages that were shared come back as copies.
            cgroup.tighten(*self._limits)

        with _cannot("restore the container"), blame.restoring(criu, state, self._oom):
            description = await self._threads.run(capture.load, state)
            self._record.first_open_port = description.first_open_port
            # CRIU reads its first images meanwhile. It looks at no mount until we let it leave a stage.
            sources = {name: bind.source for name, bind in self._binds.items()}
            sources |= {f"drive-{number}": layout.drive(number) for number in range(len(hardware.drives))}
            criu.restore(layout.ROOT, state, self._cell.folder, sources, lag_ms)
            await self._threads.run(furnish, description)
            self._watch_meminfo()
            for name, folder in {
                capture.SHM_ARCHIVE: self._handles.shm,
                capture.DEV_ARCHIVE: self._handles.dev,
            }.items():
                if name in description.sizes:
                    await self._threads.run(capture.unpack, state / name, folder, cgroup)
            await criu.run_until("setup-namespaces")
            assert criu.pid
            self._init = Process(criu.pid)
            await self._cell.network.attach_container(criu.pid)
            traces = await self._threads.run(prepare, criu.pid)
            await criu.run_until("pre-resume")
            await self._threads.run(confine, criu.pid)

    async def read_ahead(self) -> None:
        with _cannot("read the container's disk"):
            await self._threads.run(handles.read_ahead, self._handles.root)

    async def release(self) -> None:
        assert self._restorer
        assert self._init
        with _cannot("restore the container"):
            await self._restorer.run_until(None)
            self._started(self._init.pid)

    async def set_addresses(self, old: Sequence[str], new: Sequence[str]) -> None:
        with _cannot("set the container's addresses"):
            await self._threads.run(guest_network.set_addresses, self.pid, old, new)

    async def flush(self) -> None:
        with _cannot("capture the container"):
            await self._threads.run(self._handles.sync)

    async def free_space(self, disk: int, spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
        """Never by asking envd: the host's kernel has this disk mounted, and must not find holes in it."""
        device = (self._record.root, *self._record.drives)[disk]
        return await self._threads.run(free_extents, self._handles.disks[disk], device, spans)

    async def freeze(self) -> None:
        self._pinning.on_move = None
        with _cannot("freeze the container"):
            await self._saver.freeze()

    def unsaved_mib(self) -> int:
        return self._saver.changes.estimate(self._cell.cgroup.processes()) >> 20

    async def plan_save(self, state: Path, *, ahead: bool) -> None:
        changes = self._saver.changes
        if changes.last and ahead:
            await self._threads.run(changes.stop)
        elif changes.last:
            await self._threads.run(changes.link_base, state, self._cell.cgroup.memory_held())

    async def save(self, state: Path | None) -> None:
        def describe() -> capture.Description:
            kept = self._record.model_dump(include={"boot_id", "first_open_port", "cpus"})
            return capture.Description(**kept, chosen_cpus=self._pinning.choices())

        if not (init := self._init) or init.ended:
            raise WrongState("cannot capture the container: its guest has ended")
        self._pinning.on_move = None
        try:
            with _cannot("capture the container"):
                mounts = {name: bind.point for name, bind in self._binds.items()}
                mounts |= {
                    f"drive-{n}": at for n, at in enumerate(mount_points(init.pid, self._record.drives))
                }
                await self._saver.save(init, state, mounts, describe)
        finally:
            if not self.frozen:
                self._pinning.on_move = self._moved

    async def thaw(self) -> None:
        with _cannot("thaw the container"):
            await self._saver.thaw()
        self._pinning.on_move = self._moved

    async def kill(self) -> None:
        self._killing = self._killing or self._deps.tasks.start(self._kill())
        await asyncio.shield(self._killing)

    async def stop(self) -> None:
        self._stopping = self._stopping or self._deps.tasks.start(self._stop())
        await asyncio.shield(self._stopping)

    async def wait(self) -> Ending:
        assert self._init
        await self._init.wait()
        return self.fault() or STOPPED

    def fault(self) -> Ending | None:
        if self._init and not self._ending and not self._killing:
            self._ending = blame.find_fault(self._init, self._oom, self._record.memory_bytes)
        return self._ending

    def strain(self) -> Strain:
        cgroup, size = self._cell.cgroup, self._record.memory_bytes
        self.fault()
        use = cgroup.memory_use()
        # One that is well below its limit lost its files to a shortage of the node's.
        return Strain(
            self._oom.own, refaulted_bytes(cgroup), use.charged > 0.9 * size and use.held > 0.75 * size
        )

    def continue_if_stopped(self) -> None:
        """A guest cannot stop all its processes, and any that it has stopped itself must stay so."""
        if self._init and not self.frozen and self._init.state == "T":
            pids = self._cell.cgroup.processes()
            all_stopped = all(status_of(pid).get("State", "Z")[0] in "TZ" for pid in pids)
            for pid in pids if all_stopped else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
            self._init.continue_if_stopped()

    def diagnosis(self) -> str:
        return self._handles.console_tail()

    @property
    def _limits(self) -> tuple[int, int, int]:
        return self._record.cpu_count, self._record.memory_bytes, self._deps.max_processes

    def _take_share(self, hardware: Hardware) -> None:
        self._record.cpu_count = hardware.resources.cpu_count
        self._record.memory_bytes = hardware.resources.memory_mib << 20
        self._record.cpus = self._pinning.cpus = self._deps.cpus.choose(hardware.resources.cpu_count)
        self._deps.cpus.take(self._pinning)

    def _watch_meminfo(self) -> None:
        size, cgroup = self._record.memory_bytes, self._cell.cgroup
        self._deps.meminfos.add(self._handles.meminfo, lambda: meminfo.render(size, cgroup.memory_use()))

    def _furnish(self, hardware: Hardware, boot_id: str) -> None:
        """Leaves its thread in the cell's stage."""
        self._record.boot_id = boot_id
        self._stage.add_disks(hardware, self._record.memory_bytes)
        layout.describe_machine(boot_id, self._record.memory_bytes, self._record.cpus)
        self._record.drives = self._handles.open_in_stage(len(hardware.drives))
        self._record.root = os.fstat(self._handles.root).st_dev

    async def _claim(self, launcher: Launcher) -> int:
        self._init = Process(await launcher.make_init())
        return self._init.pid

    def _started(self, pid: int) -> None:
        self._record.pid = pid
        self._write_record()
        self._pinning.on_move = self._moved
        self._deps.tasks.spawn(self._drop_stage())

    def _write_record(self) -> None:
        write_atomically(self._cell.folder / RECORD, self._record.model_dump_json().encode())

    def _moved(self) -> None:
        self._record.cpus = self._pinning.cpus
        file = self._handles.online_cpus
        os.ftruncate(file, os.pwrite(file, layout.online(self._record.cpus), 0))
        self._write_record()

    async def _drop_stage(self) -> None:
        if criu := self._restorer:
            await criu.close()
            self._restorer = None
        await self._threads.run(self._stage.close)

    def _held_by_criu(self, pid: int) -> bool:
        tracer = int(status_of(pid).get("TracerPid", 0))
        return tracer != 0 and tracer not in self._cell.cgroup.processes()

    def _kill_because(self, dumper: Criu, error: CriuDied) -> None:
        """The tasks may have been left in the middle of CRIU's own code."""
        earlier = self.fault() if dumper.crashed else self._ending
        self._ending = earlier or blame.broken_capture(dumper, error)
        self._cell.cgroup.kill()

    async def _close_criu(self) -> None:
        await self._saver.close()
        if criu := self._restorer:
            await criu.close()
        self._restorer = None

    async def _stop(self) -> None:
        await self.kill()
        await self._threads.run(self._let_go)

    async def _kill(self) -> None:
        self._oom.close()
        self._deps.cpus.give_back(self._pinning)
        self._deps.meminfos.remove(self._handles.meminfo)
        if (criu := self._restorer) and criu.busy and not self._init:
            # It may have made a child of ours, which we can reap only once it has said which.
            with contextlib.suppress(CriuDied, TimeoutError):
                async with asyncio.timeout(ABANDON_SECONDS):
                    await criu.abandon()
            with contextlib.suppress(ProcessLookupError):
                self._init = Process(criu.pid) if criu.pid else None
        if self.frozen or self._restorer:
            # Before CRIU goes, or the tasks that it holds would run until the end of process 1 reached them.
            self._cell.cgroup.kill()
        await self._close_criu()
        if self._init:
            await self._init.kill()
            self._init.reap()  # it may have died while CRIU traced it
        await self._threads.settle()
        # A helper of CRIU's is no child of ours, and may take longer to die than CRIU did.
        while self._cell.cgroup.processes():
            self._cell.cgroup.kill()
            await asyncio.sleep(0.001)

    def _let_go(self) -> None:
        self._saver.changes.stop()
        self._stage.close()
        self._handles.close()


@contextlib.contextmanager
def _cannot(action: str) -> Iterator[None]:
    try:
        yield
    except (CriuFailed, CriuDied, DecodeError) as error:
        raise AenvError(f"cannot {action}: {error}") from None
    except OSError as error:
        raise AenvError(f"cannot {action}: {error}") from error
