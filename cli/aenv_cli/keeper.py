"""The parent of a deployed nodelet.

Sandboxes outlive a nodelet, but not the container that it runs in. So a nodelet that dies is started again
from here, and the container's end comes only after its sandboxes are safe. It also does for one node what
`aenv up` does for a local cluster: forwarding, and the template `base`.
"""

import asyncio
import contextlib
import os
import signal
import socket
import time
from typing import Literal

import structlog
from google.protobuf.empty_pb2 import Empty

from aenv_cli import forwarding
from aenv_cli.cluster import base
from aenv_core import credentials
from aenv_core.assets import Assets
from aenv_core.config import Settings
from aenv_core.errors import AenvError, NotFound
from aenv_core.folders import node_folders
from aenv_core.rpc import Connection, secure
from aenv_core.settings_types import Address
from aenv_core.v1.nodelet_pb2 import ShutdownRequest
from aenv_core.v1.nodelet_pb2_grpc import NodeletStub
from aenv_core.v1.scheduler_pb2 import NodeId
from aenv_core.v1.scheduler_pb2_grpc import SchedulerStub
from aenv_core.v1.store_pb2_grpc import StoreStub

log = structlog.get_logger()

# What becomes of the sandboxes when the keeper is told to stop.
OnStop = Literal["keep", "pause", "drain"]

RETRY_SECONDS = 1
# Leaves a third of the manifests' grace period for pausing what has not moved.
DRAIN_SECONDS = 600
# How long a drain that fails is tried again: enough for a pod and its volume to come up on another host.
REDRAIN_SECONDS = 180
# A nodelet that fails this often in a row without ever listening has a fault that its log names.
HOPELESS_STARTS = 3


class Keeper:
    def __init__(self, settings: Settings, command: list[str]) -> None:
        self._settings = settings
        # Were this process killed, a nodelet left behind would keep the next from starting.
        self._command = ["setpriv", "--pdeathsig", "TERM", *command]
        secure(settings.tls)
        self._token = credentials.cluster_token(settings)
        self._listen = settings.node.listen
        if not self._listen.port:
            with socket.create_server(self._listen, family=self._listen.family) as probe:
                self._listen = Address(self._listen.host, probe.getsockname()[1])
        self._nodelet: asyncio.subprocess.Process | None = None
        self._leaving = False
        data, self._run = node_folders(settings.home, settings.node.id)
        # This file exists from the keeper's own drain until the next start has undone that drain.
        self._undrain = data / "drained-at-stop"

    async def run(self, on_stop: OnStop) -> int:
        """Returns the exit code."""
        orders: asyncio.Queue[OnStop] = asyncio.Queue()
        meanings: dict[int, OnStop] = {
            signal.SIGTERM: on_stop,
            signal.SIGINT: on_stop,
            signal.SIGUSR1: "pause",
        }
        for number, order in meanings.items():
            asyncio.get_running_loop().add_signal_handler(number, orders.put_nowait, order)
        assets = Assets.load(self._settings.cache)
        for change in forwarding.enable(self._settings):
            log.info(change)
        async with asyncio.TaskGroup() as group:
            joined, ordered = group.create_task(self._join(assets)), group.create_task(orders.get())
            # Once the nodelet listens it counts as ready, so `base` comes first. Sandboxes that wait to be
            # taken over do not wait for the store, though.
            if not (inherits := os.path.ismount(self._run)):
                await asyncio.wait([joined, ordered], return_when=asyncio.FIRST_COMPLETED)
            code, obeying = 0, group.create_task(self._obey(ordered))
            maintaining = group.create_task(forwarding.maintain(self._settings))
            if inherits or not ordered.done():
                code = await self._keep_running()
            for chore in (joined, ordered, obeying, maintaining):
                chore.cancel()
        forwarding.undo(self._settings)
        return code

    async def _keep_running(self) -> int:
        failures = 0
        while failures < HOPELESS_STARTS:
            env = os.environ | {"AENV_NODE_LISTEN": str(self._listen)}
            self._nodelet = nodelet = await asyncio.create_subprocess_exec(*self._command, env=env)
            while nodelet.returncode is None and not await self._listens():
                await asyncio.sleep(0.1)
            failures = 0 if nodelet.returncode is None else failures + 1
            code = await nodelet.wait()
            if self._leaving and code in (0, -signal.SIGTERM):
                return 0
            log.warning("the nodelet has exited", exit_code=code)
            await asyncio.sleep(failures * RETRY_SECONDS)
        return 1

    async def _listens(self) -> bool:
        try:
            (await asyncio.open_connection(*self._listen.dialable()))[1].close()
        except OSError:
            return False
        return True

    async def _join(self, assets: Assets) -> None:
        settings = self._settings
        async with (
            Connection("the store", settings.store_address, self._token) as store,
            Connection("the scheduler", settings.scheduler_address, self._token) as scheduler,
        ):
            while True:
                try:
                    await base.seed(store.stub(StoreStub), assets)
                    if self._undrain.exists():
                        with contextlib.suppress(NotFound):
                            await scheduler.stub(SchedulerStub).UndrainNode(NodeId(node_id=settings.node.id))
                        self._undrain.unlink()
                    return
                except AenvError as error:
                    log.warning("cannot join the cluster yet", error=str(error))
                await asyncio.sleep(RETRY_SECONDS)

    async def _drain(self) -> None:
        """Tries for a while, since a rollout replaces the scheduler and the store along with this node."""
        settings, began = self._settings, time.monotonic()
        node, patience = NodeId(node_id=settings.node.id), DRAIN_SECONDS * settings.deadline_scale
        async with Connection("the scheduler", settings.scheduler_address, self._token) as connection:
            scheduler, alone = connection.stub(SchedulerStub), False
            while True:
                try:
                    nodes = (await scheduler.ListNodes(Empty(), timeout=patience)).nodes
                    others = [each for each in nodes if each.info.id != node.node_id]
                    alone = all(each.draining or each.info.stopping for each in others)
                    # An operator's drain stays in force. Ours must not, or the next nodelet would stand idle.
                    if not any(each.info.id == node.node_id and each.draining for each in nodes):
                        self._undrain.touch()
                    await scheduler.DrainNode(node, timeout=began + patience - time.monotonic())
                    return
                except AenvError as error:
                    if alone or time.monotonic() - began > REDRAIN_SECONDS * settings.deadline_scale:
                        log.warning("pausing the sandboxes that did not move", error=str(error))
                        return
                    log.warning("cannot drain this node yet", error=str(error))
                await asyncio.sleep(RETRY_SECONDS)

    async def _obey(self, ordered: asyncio.Task[OnStop]) -> None:
        order = await ordered
        if order == "drain":
            await self._drain()
        self._leaving = True
        async with Connection("the nodelet", self._listen.dialable(), self._token) as nodelet:
            while True:  # it may be starting, or crash on its way out
                with contextlib.suppress(AenvError, ProcessLookupError):
                    if order != "keep":
                        await nodelet.stub(NodeletStub).Shutdown(ShutdownRequest(force=True))
                    elif self._nodelet:
                        self._nodelet.terminate()
                await asyncio.sleep(RETRY_SECONDS)
