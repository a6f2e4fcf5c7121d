"""This replica's view of the nodes: the database's rows, at most a tick old, and its own observations."""

import asyncio
import contextlib
import functools
import itertools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass

import structlog
from sqlalchemy import Connection

from aenv_core import rpc
from aenv_core.errors import TimedOut, Unavailable
from aenv_core.runtimes import Runtime, runtime_of
from aenv_core.v1 import scheduler_pb2
from aenv_core.v1.nodelet_pb2 import Capacity, NodeInfo
from aenv_core.v1.nodelet_pb2_grpc import NodeletStub
from aenv_scheduler.db import nodes
from aenv_scheduler.db.database import Database
from aenv_scheduler.db.nodes import NodeRow
from aenv_scheduler.placement import Usage
from aenv_scheduler.timeouts import Timeouts

log = structlog.get_logger()


class NodeletClient:
    """The connection to one instance of a nodelet."""

    def __init__(self, info: NodeInfo, token: str) -> None:
        self._name = f"node {info.id}"
        self._connection = rpc.Connection(self._name, info.address, token)
        self._stub = self._connection.stub(NodeletStub)
        self._calls: set[asyncio.Timeout] = set()

    @property
    def idle(self) -> bool:
        return not self._calls

    @contextlib.asynccontextmanager
    async def calling(self) -> AsyncIterator[NodeletStub]:
        try:
            async with asyncio.timeout(None) as call:
                self._calls.add(call)
                try:
                    yield self._stub
                finally:
                    self._calls.discard(call)
        except TimeoutError:
            raise Unavailable(f"{self._name} was lost before it answered") from None

    def abort(self) -> None:
        """Fails the calls under way. A host that has vanished would leave them waiting to their deadlines."""
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)

    async def close(self) -> None:
        await self._connection.close()


@dataclass
class Node:
    row: NodeRow
    info: NodeInfo
    client: NodeletClient | None = None
    # The node has reported to some replica since this replica started.
    heard: bool = False
    # Seconds since its last report, counting only the time in which this replica would have known.
    silence: float = 0
    # A call has failed since its last report.
    unreachable: bool = False
    # Reservations that are not in `row` yet, and how many of this replica's starts are under way.
    reserved: Usage = Usage()  # noqa: RUF009 (a tuple)
    starts: int = 0
    # When the node last refused a start as full, and its message.
    refused_at: float = -math.inf
    refusal: str = ""

    @property
    def alive(self) -> bool:
        return self.heard and not self.row.lost

    def describe(self) -> scheduler_pb2.Node:
        usage = self.row.usage
        active = usage.starting + usage.running
        return scheduler_pb2.Node(
            info=self.info,
            alive=self.alive,
            promised=Capacity(cpu_count=usage.cpu_count, memory_mib=usage.memory_mib, sandboxes=active),
            starting_count=usage.starting,
            running_count=usage.running,
            paused_count=usage.paused,
            draining=self.row.draining,
        )


class Fleet:
    def __init__(self, database: Database, token: str, timeouts: Timeouts) -> None:
        self.nodes: dict[str, Node] = {}
        # The ids of the nodes of each runtime, and of all under None, to draw samples from.
        self._groups: dict[Runtime | None, list[str]] = {}
        self.with_notices: set[str] = set()
        # Called with a node that may have room that it did not have.
        self.on_room: Callable[[Node], None] = lambda node: None
        self._database = database
        self._token = token
        self._timeouts = timeouts
        self._beating: set[str] = set()
        self._retired: list[NodeletClient] = []
        self._ticked = time.monotonic()

    async def find(self, node_id: str) -> Node | None:
        if node_id and node_id not in self.nodes:  # it may have just joined through another replica
            await self.refresh()
        return self.nodes.get(node_id)

    def able_to_restore(self, saved: Runtime | None) -> list[str]:
        """The ids of those nodes, or of all for None. The list must not be changed."""
        if saved is None:
            return self._groups.get(None, [])
        fitting = [
            ids for runtime, ids in self._groups.items() if ids and runtime and runtime.restores(saved)
        ]
        return fitting[0] if len(fitting) == 1 else list(itertools.chain.from_iterable(fitting))

    async def refresh(self) -> None:
        self.update(await self._database.read(nodes.load))

    @contextlib.asynccontextmanager
    async def calling(self, node_id: str) -> AsyncIterator[NodeletStub]:
        node = await self.find(node_id)
        if node is None or node.row.lost:
            raise Unavailable(f"node {node_id} is lost")
        node.client = node.client or NodeletClient(node.info, self._token)
        try:
            async with node.client.calling() as nodelet:
                yield nodelet
        except (Unavailable, TimedOut):
            node.unreachable = True
            raise

    def is_silent(self, node: Node) -> bool:
        return node.row.lost or node.unreachable or node.silence > self._timeouts.late

    def count_nodes(self) -> dict[str, int]:
        counts = {"ready": 0, "draining": 0, "unhealthy": 0}
        for node in self.nodes.values():
            leaving = node.row.draining or node.info.stopping
            counts[("draining" if leaving else "ready") if node.alive else "unhealthy"] += 1
        return counts

    def count_sandboxes(self) -> dict[str, int]:
        total = functools.reduce(Usage.plus, (node.row.usage for node in self.nodes.values()), Usage())
        return {"starting": total.starting, "running": total.running, "paused": total.paused}

    def hear(self, node: Node) -> None:
        """Notes a report. The database learns of it at the next tick, with all the others."""
        self._beating.add(node.row.id)
        self._revive(node)

    def update(self, rows: Iterable[NodeRow]) -> None:
        """Takes rows that any transaction has read or written, in any order."""
        for row in rows:
            node = self.nodes.get(row.id)
            if node is None:
                node = self.nodes[row.id] = Node(row, NodeInfo.FromString(row.info))
                self._group(node, list.append)
                continue
            before = node.row
            if row.version > before.version:
                node.row = row
                if row.info != before.info:
                    self._reidentify(node)
                if row.lost and node.client:
                    node.client.abort()
                if row.usage.running < before.usage.running or row.info != before.info:
                    node.refused_at = -math.inf
                freed = row.usage.memory_mib < before.usage.memory_mib or row.draining < before.draining
                if freed or row.info != before.info:
                    self.on_room(node)
            node.row = node.row._replace(beats=max(row.beats, before.beats))
            if row.beats > before.beats and not row.lost:
                self._revive(node)

    async def tick(self) -> None:
        """Shares heartbeats with the other replicas, and marks the nodes that none of them hears as lost."""
        beating, self._beating = self._beating, set()
        known = set(self.nodes)
        if beating:
            await self._database.write(lambda connection: nodes.beat(connection, beating))

        def look(connection: Connection) -> tuple[list[NodeRow], set[str]]:
            return nodes.load(connection), nodes.with_notices(connection)

        rows, self.with_notices = await self._database.read(look)
        # A long gap means that this process or the database stood still, which is no fault of the nodes.
        elapsed = min(time.monotonic() - self._ticked, 2 * self._timeouts.tick)
        self._ticked = time.monotonic()
        for node in self.nodes.values():
            node.silence += elapsed
        self.update(rows)
        for node_id in known - {row.id for row in rows}:
            self._group(node := self.nodes.pop(node_id), list.remove)
            self._retire(node)
        for node in list(self.nodes.values()):
            if node.silence > self._timeouts.node_timeout and not node.row.lost:
                await self._mark_lost(node.row)
        for client in [client for client in self._retired if client.idle]:
            self._retired.remove(client)
            await client.close()

    async def close(self) -> None:
        for node in self.nodes.values():
            self._retire(node)
        await asyncio.gather(*(client.close() for client in self._retired))

    async def _mark_lost(self, row: NodeRow) -> None:
        if lost := await self._database.write(
            lambda connection: nodes.mark_lost(connection, row, time.time())
        ):
            log.warning("node lost", node_id=row.id)
            self.update(lost)

    def _revive(self, node: Node) -> None:
        was_away = not node.heard or node.silence > self._timeouts.late
        node.heard, node.silence, node.unreachable = True, 0, False
        if was_away:
            self.on_room(node)

    def _reidentify(self, node: Node) -> None:
        self._group(node, list.remove)
        before, node.info = node.info, NodeInfo.FromString(node.row.info)
        self._group(node, list.append)
        if node.client and before.address != node.info.address:
            node.client.abort()
        # The old connection may be waiting to try again, and would fail calls until then.
        if (before.instance_id, before.address) != (node.info.instance_id, node.info.address):
            self._retire(node)

    def _group(self, node: Node, change: Callable[[list[str], str], None]) -> None:
        for key in (None, runtime_of(node.info.runtime)):
            change(self._groups.setdefault(key, []), node.row.id)

    def _retire(self, node: Node) -> None:
        if node.client:
            self._retired.append(node.client)
        node.client = None
