"""Telling the scheduler that the node is alive, and what has changed on it."""

import asyncio
import contextlib

import structlog

from aenv_core import metrics
from aenv_core.errors import AenvError, Unavailable
from aenv_core.v1.nodelet_pb2 import NodeInfo, NodeReport, Target
from aenv_core.v1.nodelet_pb2_grpc import NodeRegistryStub
from aenv_nodelet.sandboxes.roster import Roster
from aenv_nodelet.sandboxes.states import ENDED

log = structlog.get_logger()

HEARTBEAT_SECONDS = 1
# Gathers a burst into one report, and lets the reply to the call that caused a change go first.
GATHER_SECONDS = 0.05
RETRY_SECONDS = 0.2
CALL_SECONDS = 10


async def report_forever(registry: NodeRegistryStub, roster: Roster, node: NodeInfo, scale: float) -> None:
    complete, failing = True, False

    async def takes_sandboxes() -> None:
        if failing or roster.stopping:
            raise Unavailable("it is stopping" if roster.stopping else "it cannot report to the scheduler")

    while True:
        roster.news.clear()
        with contextlib.suppress(OSError):  # as when it is out of descriptors
            roster.promises.measure(roster.services.headroom.supply(), roster.services.records.folder)
        node.memory_used_percent = roster.promises.memory.used_percent
        node.disk_used_percent = roster.promises.disk.used_percent
        node.stopping = roster.stopping
        ids = list(roster.sandboxes if complete else roster.unreported)
        statuses = [roster.sandboxes[sandbox_id].status for sandbox_id in ids]
        report = NodeReport(node=node, statuses=statuses, complete=complete)
        try:
            reply = await registry.Report(report, timeout=CALL_SECONDS * scale)
        except AenvError as error:
            if not failing:
                log.warning("cannot report to the scheduler", error=str(error))
            failing = True
            await asyncio.sleep(RETRY_SECONDS * scale)
            continue
        complete, failing = reply.send_complete, False
        metrics.ready(takes_sandboxes)

        for status in report.statuses:
            if (sandbox := roster.sandboxes.get(status.sandbox_id)) and sandbox.status == status:
                roster.unreported.discard(sandbox.id)
                if status.state == ENDED:
                    roster.drop(Target(sandbox_id=sandbox.id, epoch=status.epoch))
        for target in reply.stale:
            roster.drop(target)

        if not complete and not roster.unreported:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await roster.news.wait()
        await asyncio.sleep(GATHER_SECONDS)
