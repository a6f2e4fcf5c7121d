"""The nodelet's side of `launch.py`."""

import asyncio
import json
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from aenv_core.errors import AenvError
from aenv_nodelet.children.process import Process
from aenv_nodelet.runtimes.container import launch, layout, seccomp
from aenv_nodelet.runtimes.interface import Cell, Drive


class Launcher:
    def __init__(self, cell: Cell, stage: int, console: int) -> None:
        self._unified = cell.cgroup.unified
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs:
            fds = [theirs.fileno(), stage]
            command = cell.cgroup.wrap([sys.executable, "-IB", launch.__file__, *map(str, fds)])
            self._process = Process.spawn(command, output=console, pass_fds=fds)

    async def make_init(self) -> int:
        """The pid of a process that waits in new, empty namespaces. Call it once."""
        with self._process.kept_running():
            await self._process.wait()
        answer = await self._receive()
        if not answer.isdigit():
            raise AenvError(f"cannot boot the container: {answer or 'its launcher crashed'}")
        return int(answer)

    async def start(self, pid: int, drives: Sequence[Drive]) -> None:
        """Returns once that process has become `guest.INIT`."""
        for name in ("uid_map", "gid_map"):
            Path(f"/proc/{pid}/{name}").write_text(layout.ID_MAP)
        plan = launch.Plan(
            root=layout.ROOT,
            binds=list(layout.binds(self._unified).values()),
            drives=[(layout.drive(number), drive.mount_path) for number, drive in enumerate(drives)],
            seccomp=seccomp.program().hex(),
        )
        self._socket.send(json.dumps(plan).encode())
        if failure := await self._receive():
            raise AenvError(f"cannot boot the container: {failure}")

    async def close(self) -> None:
        await self._process.kill()
        self._socket.close()

    async def _receive(self) -> str:
        return (await asyncio.get_running_loop().sock_recv(self._socket, 4096)).decode(errors="replace")
