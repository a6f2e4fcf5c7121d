"""Making microVMs, finding those of an earlier nodelet, and the check of whether a host can run any."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

import structlog

from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.errors import AenvError, Unsupported
from aenv_core.v1.sandbox_pb2 import Resources, RuntimeInfo
from aenv_nodelet.linux import mounts
from aenv_nodelet.runtimes import cpu
from aenv_nodelet.runtimes.firecracker import devices, endings, installed, working_set
from aenv_nodelet.runtimes.firecracker.installed import TRIED
from aenv_nodelet.runtimes.firecracker.jail import FIRST_UID, Jail, uid_of
from aenv_nodelet.runtimes.firecracker.machine import MicroVm, MicroVmDeps
from aenv_nodelet.runtimes.interface import Cell, Runtime

log = structlog.get_logger()

# It may be writing a snapshot for the nodelet that died.
ADOPTION_SECONDS = 60
# Real hardware needs under a second.
BOOT_SECONDS = 10
SIZE = Resources(cpu_count=1, memory_mib=128)
# Given this argument, the initramfs exits with its value, which the kernel's panic then shows.
TRIAL_ARGUMENT = "aenv_trial=42"
PROOF = f"exitcode={42 << 8:#010x}"


async def probe(settings: Settings, assets: Assets) -> str | None:
    """Whether this host can run microVMs. /dev/kvm proves nothing, so the answer comes from booting one."""
    seconds = BOOT_SECONDS * settings.deadline_scale
    try:
        installed.check_kvm(Path("/proc/cpuinfo").read_text(), allow_pvm=settings.firecracker.allow_pvm)
        found = await installed.find(settings, assets)
        return await _boot(found, settings.firecracker.extra_boot_args, seconds)
    except (AenvError, OSError) as error:
        return str(error)


async def _boot(found: installed.Installed, boot_args: str, seconds: float) -> str | None:
    jail = None
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="aenv-trial-")))
        # The jail holds a program and devices, which a host's temporary folder often forbids.
        mounts.mount("aenv", folder, "tmpfs", options="mode=0700")
        stack.callback(mounts.unmount, folder)
        try:
            async with asyncio.timeout(seconds):
                jail = await Jail.start(found, folder, FIRST_UID, None, lambda c: ["unshare", "--net", *c])
                stack.push_async_callback(jail.close)
                await jail.expose({devices.KERNEL: found.kernel, devices.INITRD: found.initrd}, {})
                for request in (*devices.core(SIZE, f"{boot_args} {TRIAL_ARGUMENT}"), devices.START):
                    await jail.api.call(*request)
                await jail.process.wait()
            problem = "a trial guest ended before it ran a program"
        except TimeoutError:
            problem = f"a trial guest did not boot within {seconds:g} s"
        console, log = (jail.console.text(), jail.log.text()) if jail else ("", "")
    if PROOF in console:
        return None
    said = " ".join(endings.quote(console, log).split())[-400:]
    cure = "check that KVM works here, and that the guest kernel suits it"
    return f"{problem}; {cure}" + (f" (it last logged: {said})" if said else "")


async def open_runtime(settings: Settings, assets: Assets, run: Path) -> Runtime:
    try:
        installed.check_kvm(Path("/proc/cpuinfo").read_text(), allow_pvm=settings.firecracker.allow_pvm)
        found = await installed.find(settings, assets)
        info = cpu.of_microvms()
    except (Unsupported, OSError) as error:
        raise Unsupported(f"cannot run Firecracker on this host: {error}") from None
    if not found.version.tried:
        tried = [str(version) for version in TRIED]
        log.warning("this release of Firecracker is untried", version=str(found.version), tried=tried)
    others = await installed.find_others(settings, found)
    info.name, info.version = "firecracker", str(found.version)
    info.other_versions.extend(others)
    return FirecrackerRuntime(MicroVmDeps(settings, found, others, working_set.Loaded()), info)


class FirecrackerRuntime:
    applies_lag = False

    def __init__(self, deps: MicroVmDeps, info: RuntimeInfo) -> None:
        self._deps = deps
        self._scale = deps.settings.deadline_scale
        self.info = info

    def needs_of(self, saved: RuntimeInfo | None) -> RuntimeInfo:
        """A microVM keeps the release and the CPUID that it was booted with."""
        if saved and saved.cpu_traits:
            return saved
        # Memory that names no traits was saved on a host with the same flags as this one.
        needs = RuntimeInfo()
        needs.CopyFrom(self.info)
        needs.version = (saved or self.info).version
        needs.ClearField("other_versions")
        return needs

    def check_origin(self, origin: str) -> None:
        """Only the guest's own kernel mounts it."""

    async def prepare(self, cell: Cell) -> MicroVm:
        await cell.network.attach_tap(uid_of(cell.network.namespace))
        return MicroVm(self._deps, cell, await self._deps.start_jail(cell, self._deps.installed))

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
