"""The NodeRegistry service: takes the nodelets' reports, and tells them which of their copies are stale."""

import asyncio
import re
import time
from collections.abc import Sequence
from weakref import WeakValueDictionary

import structlog
from google.protobuf.empty_pb2 import Empty
from sqlalchemy import select

from aenv_core.errors import AenvError, AlreadyExists, InvalidArgument, NotFound, StaleEpoch, WrongState
from aenv_core.tasks import Tasks
from aenv_core.v1.nodelet_pb2 import (
    History,
    NodeInfo,
    NodeReport,
    NodeReportReply,
    SetDeadlineRequest,
    Target,
)
from aenv_core.v1.nodelet_pb2_grpc import NodeRegistryServicer
from aenv_core.v1.sandbox_pb2 import SandboxStatus
from aenv_scheduler import adoption
from aenv_scheduler.db import history, nodes
from aenv_scheduler.db.schema import sandboxes
from aenv_scheduler.db.transaction import Transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import ENDED, STARTING, Entry
from aenv_scheduler.fleet import Node
from aenv_scheduler.recovery import Recovery

log = structlog.get_logger()

# Statuses to a transaction, so that a large report does not hold up creates and resumes.
_BATCH = 100
# Notices are sent once. A complete report now and then makes up for one whose reply was lost.
_COMPLETE_EVERY_SECONDS = 300


class Registry(NodeRegistryServicer):
    def __init__(self, deps: Dependencies, recovery: Recovery, tasks: Tasks) -> None:
        self._deps = deps
        self._tasks = tasks
        self._recovery = recovery
        self._merging: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def Report(self, request: NodeReport, context: object) -> NodeReportReply:
        return await self._tasks.finish(self._take(request))

    async def PutHistory(self, request: History, context: object) -> Empty:
        deps = self._deps
        # Until then it may not know a sandbox that it is about to adopt.
        await deps.directory.until_trusted()
        items = [item for item in request.items if deps.record_commands or not item.HasField("command")]
        await deps.database.write(lambda connection: history.add(connection, items))
        return Empty()

    async def _take(self, report: NodeReport) -> NodeReportReply:
        """A report that says nothing new costs no transaction."""
        deps, began = self._deps, time.time()
        node = await self._register(report.node)
        node_id = report.node.id
        reply = NodeReportReply(ignore_commands=not deps.record_commands)
        # Adopting thousands takes longer than a node waits, so its next try must not start the work again.
        async with self._merging.setdefault(node_id, asyncio.Lock()):
            for start in range(0, len(report.statuses), _BATCH):
                batch = report.statuses[start : start + _BATCH]
                reply.stale.extend(await self._merge(node_id, batch, report.complete))
                deps.fleet.hear(node)
        if report.complete:
            # A sandbox that is missing here may be on a node that has not reported yet.
            when = began if not deps.directory.trusted or await self._settle(report) else 0
            deps.fleet.update(await deps.database.write(lambda c: nodes.note_complete(c, node_id, when)))
        reply.send_complete = node.row.complete_at < max(
            deps.directory.since, time.time() - _COMPLETE_EVERY_SECONDS
        )
        if node_id in deps.fleet.with_notices:
            deps.fleet.with_notices.discard(node_id)
            for notice in await deps.database.write(lambda c: nodes.take_notices(c, node_id)):
                if notice.epoch:
                    reply.stale.append(notice)
                else:
                    reply.send_complete = True
        return reply

    async def _register(self, info: NodeInfo) -> Node:
        fleet = self._deps.fleet
        encoded = info.SerializeToString(deterministic=True)
        node = fleet.nodes.get(info.id)
        if node is None or node.row.lost or node.row.info != encoded:
            if not (re.fullmatch(r"[!-~]{1,128}", info.id) and info.instance_id and info.address):
                raise InvalidArgument("cannot register a node that lacks an id, an instance id or an address")
            new = node is None or node.info.instance_id != info.instance_id
            if node and new and self._is_in_use(node) and _host(node.info) != _host(info):
                # Each would report the other's sandboxes as missing.
                raise AlreadyExists(
                    f"cannot register node {info.id} at {info.address}: the node at {node.info.address} "
                    "has that id; give each its own node.id"
                )
            if node:
                fleet.hear(node)  # even if the database is full, or the node would be lost once it has room
            if node is None or new or node.row.lost or node.info.stopping != info.stopping:
                log.info("node registered", node_id=info.id, address=info.address, stopping=info.stopping)
            fleet.update(
                [await self._deps.database.write(lambda c: nodes.register(c, info.id, encoded, new))]
            )
        node = fleet.nodes[info.id]
        fleet.hear(node)
        return node

    def _is_in_use(self, node: Node) -> bool:
        return not node.row.lost and not node.info.stopping and node.silence < self._deps.timeouts.late

    async def _merge(self, node_id: str, statuses: Sequence[SandboxStatus], complete: bool) -> list[Target]:
        def merge(transaction: Transaction) -> tuple[list[SandboxStatus], list[SandboxStatus]]:
            entries = transaction.lock(status.sandbox_id for status in statuses)
            stale, unknown = [], []
            for status in statuses:
                entry = entries.get(status.sandbox_id)
                doubtful = recheck and status.sandbox_id not in self._recovery.adopted
                if entry is None or (entry.state != ENDED and (doubtful or status.epoch > entry.epoch)):
                    unknown.append(status)
                elif not entry.merge(node_id, status):
                    stale.append(status)
            return stale, unknown

        async def adopt(status: SandboxStatus) -> None:
            if not await adoption.from_node(self._deps, node_id, status):
                stale.append(status)
            elif status.state != ENDED:
                self._recovery.begin()
                if self._recovery.under_way:
                    self._recovery.adopted.add(status.sandbox_id)

        # A restored entry may have an older network policy, which no status shows.
        recheck = complete and self._recovery.under_way
        stale, unknown = await self._deps.directory.write(merge)
        await asyncio.gather(*(adopt(status) for status in unknown if status.state != STARTING))
        return [Target(sandbox_id=one.sandbox_id, epoch=one.epoch) for one in stale if one.state != ENDED]

    async def _settle(self, report: NodeReport) -> bool:
        """Reconciles the sandboxes that a complete report lacks. False if that takes another report."""
        states = {status.sandbox_id: status.state for status in report.statuses}
        # A node may forget a durable sandbox, whose node is then only the first choice for its resume.
        query = select(sandboxes.c.id, sandboxes.c.pending).filter_by(node_id=report.node.id, bound=True)
        rows = await self._deps.database.read(lambda connection: connection.execute(query).all())
        doubtful = [sandbox_id for sandbox_id, pending in rows if pending or sandbox_id not in states]
        settled = True
        for start in range(0, len(doubtful), _BATCH):
            batch = doubtful[start : start + _BATCH]
            outcomes = await asyncio.gather(
                *(self._check(report.node.id, one, states.get(one)) for one in batch)
            )
            settled &= all(outcomes)
        return settled

    async def _check(self, node_id: str, sandbox_id: str, reported: int | None) -> bool:
        deps = self._deps
        seen = await deps.directory.find(sandbox_id)
        if seen is None or seen.node_id != node_id or seen.state in (STARTING, ENDED):
            return True
        if seen.pending and seen.claim:
            return True  # the resume is under way, and will hear from the node itself
        if reported == STARTING:
            return False
        if reported is None:
            # The report may be older than the sandbox's start, so only a fresh answer counts.
            try:
                async with deps.fleet.calling(node_id) as nodelet:
                    unchanged = SetDeadlineRequest(target=seen.target, extend_only=True)
                    await nodelet.SetDeadline(unchanged, timeout=deps.timeouts.report)
                return True
            except (WrongState, StaleEpoch):
                return not seen.pending
            except NotFound:
                pass
            except AenvError:
                return False

        def settle(entry: Entry) -> None:
            if (entry.epoch, entry.seen, entry.node_id, entry.claim) != (
                seen.epoch,
                seen.seen,
                node_id,
                seen.claim,
            ):
                return
            if reported is None:
                entry.lose_copy(node_id, f"node {node_id} no longer has it", time.time())
            elif entry.pending:
                entry.give_up_resume()

        await deps.directory.change(sandbox_id, settle)
        return True


def _host(info: NodeInfo) -> str:
    return info.address.rpartition(":")[0]
