"""Clearing whatever keeps a node from stopping, once the user has said that it must.

A nodelet that hangs is killed, and its successor stops the node in order. A block server that hangs is killed
too, and has its FUSE connection aborted: until then neither it nor any guest that waits for it may be able to
die, and every `sync` on the host waits with them.
"""

import asyncio
import contextlib
import ctypes
import os
import signal
from collections.abc import Awaitable
from pathlib import Path

import structlog

from aenv_cli.cluster.state import Service
from aenv_core import credentials
from aenv_core.config import Settings
from aenv_core.errors import AenvError
from aenv_core.folders import find_server, node_folders
from aenv_core.rpc import Connection
from aenv_core.v1.nodelet_pb2_grpc import NodeletStub
from aenv_core.v1.sandbox_pb2 import GetMetricsRequest

log = structlog.get_logger()

ANSWER_SECONDS = 10
REST_SECONDS = 0.5
MNT_FORCE, MNT_DETACH = 0x1, 0x2


async def rescue_forever(settings: Settings, nodelet: Service) -> None:
    while True:
        await asyncio.gather(_check_nodelet(settings, nodelet), check_block_servers(settings, nodelet))
        await asyncio.sleep(REST_SECONDS)


async def check_block_servers(settings: Settings, nodelet: Service) -> None:
    async def check(folder: Path) -> None:
        pid = find_server(folder)
        _send(pid, signal.SIGCONT)
        # The kernel never answers this for the server.
        if await _hangs(settings, asyncio.to_thread(os.statvfs, folder / "files")):
            log.error("a block server hangs, and is ended by force", folder=str(folder))
            # First, so that the nodelet knows whose fault the failed requests are.
            _send(pid, signal.SIGKILL)
            ctypes.CDLL(None).umount2(bytes(folder / "files"), MNT_FORCE | MNT_DETACH)

    await asyncio.gather(*map(check, node_folders(settings.home, nodelet.name)[1].glob("disks/*")))


async def _check_nodelet(settings: Settings, nodelet: Service) -> None:
    if process := nodelet.process:
        async with Connection(
            nodelet.name, nodelet.address, credentials.cluster_token(settings)
        ) as connection:
            hangs = await _hangs(settings, connection.stub(NodeletStub).GetMetrics(GetMetricsRequest()))
        if hangs and process.alive:
            log.error("a nodelet hangs, and is killed", name=nodelet.name)
            _send(process.pid, signal.SIGKILL)


async def _hangs(settings: Settings, question: Awaitable[object]) -> bool:
    """An error is an answer too."""
    with contextlib.suppress(AenvError, OSError):  # TimeoutError is an OSError
        async with asyncio.timeout(ANSWER_SECONDS * settings.deadline_scale) as timeout:
            await question
    return timeout.expired()


def _send(pid: int | None, number: int) -> None:
    if pid:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
