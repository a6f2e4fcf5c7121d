"""Cells, each the folder, cgroup and network slot of one guest, and the pool of those made ahead."""

import asyncio
import bisect
import contextlib
import os
import shutil
import time
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import structlog

from aenv_core import metrics
from aenv_core.ids import new_id
from aenv_core.tasks import set_or_timeout
from aenv_nodelet.linux import mounts
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.processes import cores
from aenv_nodelet.network.node import Network
from aenv_nodelet.runtimes.interface import Cell, Machine, Runtime

log = structlog.get_logger()

# The first command follows a start at once, and should not share the CPU with a refill.
QUIET_SECONDS = 0.05
RETRY_SECONDS = 5
REMEMBER_SECONDS = 60
BURST_SECONDS = 1
MAX_REMEMBERED = 1000


class Cells:
    def __init__(self, run: Path, network: Network) -> None:
        self.folder = run / "cells"
        self.folder.mkdir(exist_ok=True)
        self.folder.chmod(0o711)
        self._network = network
        self.cgroup = Cgroup.subtree(f"aenv-{run.name}")
        self.cgroup.create()

    def ids(self) -> set[str]:
        """Every cell of which any part exists."""
        folders = {path.name for path in self.folder.iterdir()}
        return folders | set(self.cgroup.children()) | set(self._network.slot_ids())

    async def make(self) -> Cell:
        cell_id = new_id()
        try:
            await self.furnish(cell_id)
            slot = await self._network.acquire(cell_id)
            return Cell(cell_id, self.folder / cell_id, self.cgroup.child(cell_id), slot)
        except BaseException:
            await self.remove(cell_id)
            raise

    async def furnish(self, cell_id: str) -> None:
        """Makes a cell's folder and cgroup."""
        (self.folder / cell_id).mkdir()
        (self.folder / cell_id).chmod(0o711)
        await asyncio.to_thread(self.cgroup.child(cell_id).create)

    async def adopt(self, cell_id: str) -> Cell | None:
        folder = self.folder / cell_id
        slot = await self._network.adopt(cell_id) if folder.exists() else None
        return Cell(cell_id, folder, self.cgroup.child(cell_id), slot) if slot else None

    async def remove(self, cell_id: str, *, keep_slot: bool = False) -> None:
        """Removes whatever there is of a cell, and ends the processes in it."""
        await self.cgroup.child(cell_id).remove()
        if not keep_slot:
            await self._network.release(cell_id)
        await asyncio.to_thread(_remove_folder, self.folder / cell_id)

    async def close(self) -> None:
        for cell_id in self.ids():
            await self.remove(cell_id)
        await self.cgroup.remove()


def _remove_folder(folder: Path) -> None:
    # Deleting through a mount that was left there would delete what it shows. The host's mount table would
    # tell of those too, but grows with every sandbox.
    for parent, folders, files in os.walk(folder):
        for name in folders + files:
            while mounts.unmount(Path(parent, name)):
                pass
    if folder.exists():
        shutil.rmtree(folder)


def largest_burst(starts: Sequence[float]) -> int:
    """Of these times, which are in order. A single start is no burst."""
    if len(starts) < 2:
        return 0
    return max(bisect.bisect_right(starts, at + BURST_SECONDS) - index for index, at in enumerate(starts))


class Demand:
    """The starts of the last minute, which tell how many a pool should be ready for."""

    def __init__(self) -> None:
        self._starts: deque[float] = deque(maxlen=MAX_REMEMBERED)

    def note(self) -> None:
        self._starts.append(time.monotonic())

    def recent(self) -> list[float]:
        while self._starts and self._starts[0] < time.monotonic() - REMEMBER_SECONDS:
            self._starts.popleft()
        return list(self._starts)


class CellPool:
    def __init__(self, cells: Cells, runtime: Runtime, least: int, most: int) -> None:
        """It grows beyond `least` to meet bursts like the recent ones."""
        self._cells = cells
        self._runtime = runtime
        self._least, self._most = least, most
        self._demand = Demand()
        self._ready: deque[tuple[Cell, Machine]] = deque()
        self._starts = 0
        self._short = asyncio.Event()
        # How many refills run at once, of cells and of warm guests. They give way to as many starts.
        self.width = max(cores() // 2, 1)
        self._crowded_at = 0.0

    def __len__(self) -> int:
        return len(self._ready)

    @contextlib.contextmanager
    def starting(self, *, ahead: bool = False) -> Iterator[None]:
        """Holds refills back, and after the block too unless the start is itself one, made `ahead`."""
        self._starts += 1
        try:
            yield
        finally:
            if self._starts >= self.width and not ahead:
                self._crowded_at = time.monotonic()
            self._starts -= 1
            self._short.set()

    async def quiet(self) -> None:
        """Returns once there are CPUs to spare."""
        while self._starts >= self.width or time.monotonic() < self._crowded_at + QUIET_SECONDS:
            await asyncio.sleep(QUIET_SECONDS / 2)

    async def take(self) -> tuple[Cell, Machine]:
        self._demand.note()
        with metrics.stage("take_cell"):
            return self._ready.popleft() if self._ready else await self._prepare()

    async def fill_forever(self) -> None:
        while True:
            self._short.clear()
            await self.quiet()
            size = max(self._least, min(largest_burst(self._demand.recent()), self._most))
            try:
                while len(self._ready) < size:
                    await self.quiet()
                    count = min(size - len(self._ready), self.width - self._starts)
                    async with asyncio.TaskGroup() as group:
                        for _ in range(count):
                            group.create_task(self._add())
                await self._shrink(size)
            except Exception:
                log.exception("cannot prepare a cell")
                await asyncio.sleep(RETRY_SECONDS)
                continue
            await set_or_timeout(self._short, REMEMBER_SECONDS if size > self._least else None)

    async def close(self) -> None:
        await self._shrink(0)

    async def _add(self) -> None:
        self._ready.append(await self._prepare())

    async def _shrink(self, size: int) -> None:
        while len(self._ready) > size:
            cell, machine = self._ready.popleft()
            await machine.stop()
            await self._cells.remove(cell.id)

    async def _prepare(self) -> tuple[Cell, Machine]:
        cell = await self._cells.make()
        try:
            return cell, await self._runtime.prepare(cell)
        except BaseException:
            await self._cells.remove(cell.id)
            raise
