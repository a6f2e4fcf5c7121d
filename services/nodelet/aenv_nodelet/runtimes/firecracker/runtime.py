"""Making microVMs, and finding those of an earlier nodelet."""

import asyncio
from pathlib import Path

import structlog

from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.errors import AenvError, Unsupported
from aenv_core.v1.sandbox_pb2 import RuntimeInfo
from aenv_nodelet.runtimes.firecracker import installed, working_set
from aenv_nodelet.runtimes.firecracker.jail import Jail, uid_of
from aenv_nodelet.runtimes.firecracker.machine import MicroVm, MicroVmDeps
from aenv_nodelet.runtimes.firecracker.versions import TRIED
from aenv_nodelet.runtimes.interface import Cell, Runtime, cpu_identity

log = structlog.get_logger()

# It may be writing a snapshot for the nodelet that died.
ADOPTION_SECONDS = 60


async def open_runtime(settings: Settings, assets: Assets, run: Path) -> Runtime:
    try:
        installed.check_kvm(Path("/proc/cpuinfo").read_text(), allow_pvm=settings.firecracker.allow_pvm)
        found = await installed.find(settings, assets)
    except Unsupported as error:
        raise Unsupported(f"cannot run Firecracker on this host: {error}") from None
    if not found.version.tried:
        tried = [str(version) for version in TRIED]
        log.warning("this release of Firecracker is untried", version=str(found.version), tried=tried)
    return FirecrackerRuntime(MicroVmDeps(settings, found, working_set.Loaded()))


class FirecrackerRuntime:
    applies_lag = False

    def __init__(self, deps: MicroVmDeps) -> None:
        self._deps = deps
        self._scale = deps.settings.deadline_scale
        self.info = RuntimeInfo(name="firecracker", version=str(deps.installed.version), cpu=cpu_identity())

    def check_origin(self, origin: str) -> None:
        """Only the guest's own kernel mounts it."""

    async def prepare(self, cell: Cell) -> MicroVm:
        await cell.network.attach_tap(uid_of(cell.network.namespace))
        return MicroVm(self._deps, cell, await self._deps.start_jail(cell))

    async def adopt(self, cell: Cell, *, frozen: bool = False) -> MicroVm | None:
        jail = await Jail.find(cell.folder, uid_of(cell.network.namespace), cell.cgroup.processes())
        if jail is None:
            return None
        machine = MicroVm(self._deps, cell, jail)
        try:
            async with asyncio.timeout(ADOPTION_SECONDS * self._scale):
                if await machine.take_over(frozen=frozen):
                    return machine
        except (AenvError, OSError) as error:
            log.warning("cannot take over a microVM", cell=cell.id, error=str(error) or "it does not answer")
        await machine.stop()
        return None

    async def close(self) -> None:
        """Whatever a microVM holds is in its cell."""
