"""Making and removing cells: the folder, cgroup and network slot that one guest lives in."""

import asyncio
import os
import shutil
from pathlib import Path

from aenv_core.ids import new_id
from aenv_nodelet.linux import mounts
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.network import Network
from aenv_nodelet.runtimes.interface import Cell


class Cells:
    def __init__(self, run: Path, network: Network) -> None:
        self._folder = run / "cells"
        self._folder.mkdir(exist_ok=True)
        self._folder.chmod(0o711)
        self._network = network
        self.cgroup = Cgroup.subtree(f"aenv-{run.name}")
        self.cgroup.create()

    def ids(self) -> set[str]:
        """Every cell of which any part exists."""
        folders = {path.name for path in self._folder.iterdir()}
        return folders | set(self.cgroup.children()) | set(self._network.slot_ids())

    async def make(self) -> Cell:
        cell_id = new_id()
        folder, cgroup = self._folder / cell_id, self.cgroup.child(cell_id)
        try:
            folder.mkdir()
            folder.chmod(0o711)
            await asyncio.to_thread(cgroup.create)
            return Cell(cell_id, folder, cgroup, await self._network.acquire(cell_id))
        except BaseException:
            await self.remove(cell_id)
            raise

    async def adopt(self, cell_id: str) -> Cell | None:
        folder = self._folder / cell_id
        slot = await self._network.adopt(cell_id) if folder.exists() else None
        return Cell(cell_id, folder, self.cgroup.child(cell_id), slot) if slot else None

    async def remove(self, cell_id: str) -> None:
        """Removes whatever there is of a cell, and ends the processes in it."""
        await self.cgroup.child(cell_id).remove()
        await self._network.release(cell_id)
        await asyncio.to_thread(_remove_folder, self._folder / cell_id)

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
