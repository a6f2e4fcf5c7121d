"""Whether this host can run microVMs. /dev/kvm proves nothing, so the answer comes from booting one."""

import asyncio
import contextlib
import tempfile
from pathlib import Path

from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.errors import AenvError
from aenv_core.v1.sandbox_pb2 import Resources
from aenv_nodelet.linux import mounts
from aenv_nodelet.runtimes.firecracker import devices, endings, installed
from aenv_nodelet.runtimes.firecracker.jail import FIRST_UID, Jail

# Real hardware needs under a second.
BOOT_SECONDS = 10
SIZE = Resources(cpu_count=1, memory_mib=128)
# Given this argument, the initramfs exits with its value, which the kernel's panic then shows.
TRIAL_ARGUMENT = "aenv_trial=42"
PROOF = f"exitcode={42 << 8:#010x}"


async def probe(settings: Settings, assets: Assets) -> str | None:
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
