"""The container runtime, and the check of whether a host can run it."""

import asyncio
import contextlib
import os
import platform
import shutil
import socket
import tempfile
from pathlib import Path

from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.errors import AenvError, Unsupported
from aenv_core.references import Reference, listed
from aenv_core.v1.sandbox_pb2 import RuntimeInfo
from aenv_nodelet.children.process import ENVIRONMENT, Process
from aenv_nodelet.linux import loop
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.threads import Threads
from aenv_nodelet.runtimes import cpu
from aenv_nodelet.runtimes.container.deps import ContainerDeps
from aenv_nodelet.runtimes.container.machine import Container
from aenv_nodelet.runtimes.interface import Cell, Machine, Runtime

PROGRAMS = {"nsenter": "util-linux", "unshare": "util-linux", "tar": "tar"}
REHEARSAL_SECONDS = 30


class ContainerRuntime:
    applies_lag = True

    def __init__(self, deps: ContainerDeps, info: RuntimeInfo) -> None:
        self._deps = deps
        self.info = info

    def needs_of(self, saved: RuntimeInfo | None) -> RuntimeInfo:
        """From now on its programs see all of this host's CPU."""
        return self.info

    def check_origin(self, origin: str) -> None:
        if not listed(self._deps.trusted, *Reference.parse(origin)[:2]):
            raise Unsupported(
                f"the container runtime would mount a file system from {origin} in the host's kernel: "
                "if you trust it, list it in images.trusted"
            )

    async def prepare(self, cell: Cell) -> Machine:
        container = Container(self._deps, cell)
        try:
            await container.prepare()
        except BaseException:
            await container.stop()
            raise
        return container

    async def adopt(self, cell: Cell, *, frozen: bool = False) -> Machine | None:
        container = Container(self._deps, cell)
        if await container.adopt(frozen=frozen):
            return container
        await container.stop()
        return None

    async def close(self) -> None:
        await self._deps.close()


async def open_runtime(settings: Settings, assets: Assets, run: Path) -> Runtime:
    return await _open(settings, assets)


async def probe(settings: Settings, assets: Assets) -> str | None:
    """Why this host cannot run containers, with the cure; None if it can."""
    try:
        runtime = await _open(settings, assets)
    except AenvError as error:
        return str(error)
    await runtime.close()
    return None


async def _open(settings: Settings, assets: Assets) -> ContainerRuntime:
    if os.geteuid():
        raise Unsupported("containers need root: use sudo")
    if platform.machine() != "x86_64":
        raise Unsupported(f"containers need an x86-64 host, not {platform.machine()}")
    if not assets.criu or not assets.criu.hold:
        raise Unsupported("CRIU is not set up with aenv's additions: run `aenv setup`")
    for program, package in PROGRAMS.items():
        if not shutil.which(program, path=ENVIRONMENT["PATH"]):
            raise Unsupported(f"containers need the program {program}: install {package}")
    if not loop.CONTROL.exists():
        raise Unsupported("containers need loop devices: run `modprobe loop`")
    # A capture holds the guest's view of its cgroup, which differs between the two kinds.
    version = assets.criu.version + ("" if Cgroup.subtree("aenv").unified else "+cgroup1")

    try:
        deps = await ContainerDeps.open(settings, assets.criu)
    except OSError as error:
        raise Unsupported(f"containers need CAP_SYS_ADMIN and Linux 6.1 or later: {error}") from None
    try:
        async with asyncio.timeout(REHEARSAL_SECONDS * settings.deadline_scale):
            await _rehearse(deps, assets)
    except BaseException as error:
        await deps.close()
        if isinstance(error, (AenvError, OSError)):
            reason = str(error) or "CRIU did not answer"
            raise Unsupported(
                f"containers do not work on this host: {reason}; see docs/reference/setup.md"
            ) from None
        raise
    info = cpu.of_containers()
    info.name, info.version = "container", version
    return ContainerRuntime(deps, info)


async def _rehearse(deps: ContainerDeps, assets: Assets) -> None:
    """Mounts the tools drive and captures a process, as a CRIU can pass its own check and fail every dump.

    That also leaves CRIU's findings about the kernel in the stage, for every later run.
    """
    await Threads().run(lambda: os.close(deps.stage.tools(assets.tools.path)))
    # Its open files must be the stage's too. It closes the socket once they are.
    stage = f"--mount=/proc/{os.getpid()}/fd/{deps.stage.fd}"
    command = ["nsenter", stage, "/bin/sh", "-c", "exec sleep 600 <>/dev/null >&0 2>&0"]
    async with contextlib.AsyncExitStack() as stack:
        ours, theirs = socket.socketpair()
        stack.enter_context(ours).setblocking(False)
        with theirs:
            subject = Process.spawn(command, output=theirs.fileno())
        stack.push_async_callback(subject.kill)
        if complaint := await asyncio.get_running_loop().sock_recv(ours, 500):
            raise AenvError(complaint.decode(errors="replace").strip())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        criu = deps.dumper()
        stack.push_async_callback(criu.close)
        criu.dump(subject.pid, folder, folder, {}, deps.seize_seconds)
        await criu.run_until(None)
