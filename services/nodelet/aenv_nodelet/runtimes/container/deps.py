"""What all the containers of a node share."""

import asyncio
import math
from pathlib import Path

from aenv_core import assets
from aenv_core.config import Settings
from aenv_core.tasks import Tasks
from aenv_nodelet.children.process import Spares
from aenv_nodelet.linux.cgroups import Cgroup
from aenv_nodelet.linux.processes import cores
from aenv_nodelet.linux.threads import Threads
from aenv_nodelet.runtimes.container.cpus import Cpus
from aenv_nodelet.runtimes.container.criu import Criu
from aenv_nodelet.runtimes.container.meminfo import Meminfos
from aenv_nodelet.runtimes.container.stage import NodeStage

# How long a dump waits for a task to stop, such as one that is stuck on its disk.
SEIZE_SECONDS = 10
# One that was frozen halfway through vfork() never stops, so then the wait is shorter.
FROZEN_SEIZE_SECONDS = 2
# No dump is tried again later than this after the first began.
RETRY_SECONDS = 5
# By then a dump is past its first stages, at each of which it waits for the event loop.
SPARE_SECONDS = 0.01


class ContainerDeps:
    def __init__(self, settings: Settings, criu: assets.Criu, stage: NodeStage) -> None:
        self.meminfos = Meminfos()
        self.hold = criu.hold
        self.stage = stage
        self.cpus = Cpus()
        self.max_processes = settings.node.max_processes
        self.trusted = settings.images.trusted
        self.seize_seconds = int(SEIZE_SECONDS * settings.deadline_scale)
        self.frozen_seize_seconds = math.ceil(FROZEN_SEIZE_SECONDS * settings.deadline_scale)
        self.retry_seconds = RETRY_SECONDS * settings.deadline_scale
        self.tasks = Tasks()
        self._criu = criu.command
        self._balancer = Tasks()
        self._balancer.spawn(self.cpus.balance_forever())
        self._dumpers = Spares(lambda: Criu(criu.command, stage.fd))
        self._closed = False

    @classmethod
    async def open(cls, settings: Settings, criu: assets.Criu) -> "ContainerDeps":
        stage = await Threads().run(NodeStage, Path(settings.cache))
        try:
            return cls(settings, criu, stage)
        except OSError:
            stage.close()
            raise

    def restorer(self, stage: int, cgroup: Cgroup) -> Criu:
        return Criu(self._criu, stage, cgroup)

    def dumper(self) -> Criu:
        """It is in no guest's cgroup, so a guest at its limits can be captured. Some are kept ready."""
        asyncio.get_running_loop().call_later(SPARE_SECONDS, self._dumpers.fill, max(cores() // 16, 1))
        return self._dumpers.take()

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        await self._balancer.cancel()
        self.meminfos.close()
        await self._dumpers.close()
        await self.tasks.drain()
        await Threads().run(self.stage.close)
