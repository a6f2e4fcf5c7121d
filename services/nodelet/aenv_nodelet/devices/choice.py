"""Choosing the transport of disks. As a program it prints why this host cannot use ublk, or nothing."""

import asyncio
import os
import re
import tempfile
from pathlib import Path
from typing import Literal

import structlog

from aenv_core.config import Settings, load_settings
from aenv_core.errors import Unsupported
from aenv_nodelet.children.helpers import run_module
from aenv_nodelet.linux import ublk

log = structlog.get_logger()

TRIAL = f"{__package__}.trial"
TRIAL_SECONDS = 20
# These have the driver's NUMA-aware allocation (529d4d632788) without the change that it needs
# (011af85ccd87), so adding a device dereferences NULL. Ubuntu's builds are named like 6.17.0-1015-azure.
CRASHING_KERNELS = re.compile(r"6\.18\.[45](?![0-9])|6\.17\.0-[0-9]+-")


async def choose(settings: Settings, run: Path) -> Literal["fuse", "ublk"]:
    """A trial that worked is noted in `run`, which ends with the host's boot. It holds for the same /dev."""
    if settings.node.disk_transport == "fuse":
        return "fuse"
    note = run / f"ublk-works-{os.stat('/dev').st_dev}"
    if note.exists() and os.path.exists(ublk.CONTROL):
        return "ublk"
    if not (obstacle := await why_no_ublk(settings.deadline_scale)):
        run.mkdir(parents=True, exist_ok=True)
        note.touch()
        return "ublk"
    if settings.node.disk_transport == "ublk":
        raise Unsupported(f"cannot serve disks through ublk: {obstacle}")
    log.info("disks are served through FUSE instead of ublk", cause=obstacle)
    return "fuse"


async def why_no_ublk(deadline_scale: float) -> str | None:
    if CRASHING_KERNELS.match(release := os.uname().release):
        return f"Linux {release} may crash when a ublk device is added; 6.18.6 and later do not"
    if not os.path.exists(ublk.CONTROL):
        return ublk.problem()
    seconds = TRIAL_SECONDS * deadline_scale
    with tempfile.TemporaryDirectory() as home:
        if obstacle := await _run_trial("try", home, seconds):
            await _run_trial("clear", home, seconds)
    return obstacle


async def _run_trial(verb: str, home: str, seconds: float) -> str | None:
    """In a process of its own: a driver that fails may never answer, and may hold its caller past SIGKILL."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = run_module(TRIAL, [verb, home], output.fileno())
        try:
            async with asyncio.timeout(seconds):
                await process.wait()
        except TimeoutError:
            return f"a trial device did not work within {seconds:g} s"
        finally:
            await process.kill(seconds / 10)
        if process.returncode == 0:
            return None
        output.seek(0)
        return output.read().strip().rpartition("\n")[2] or f"a trial ended with {process.returncode}"


if __name__ == "__main__":
    print(asyncio.run(why_no_ublk(load_settings().deadline_scale)) or "")
