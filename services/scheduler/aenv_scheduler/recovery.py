"""Noticing that the database is new or has been restored, and filling in what it lacks.

A restored database looks whole from within. So the scheduler keeps the position of its last event in the
repository, with the ids of the live nodes. A database that is behind that position has lost writes. Until
those nodes have reported and the repository has been read, the directory is not trusted: a missing entry
may be a live sandbox, and a paused one may be running.
"""

import asyncio
import time
from collections import defaultdict
from typing import NamedTuple

import structlog
from sqlalchemy import select

from aenv_core.errors import Corrupt
from aenv_core.v1.store_pb2 import ListRefsRequest
from aenv_scheduler import adoption
from aenv_scheduler.db import events
from aenv_scheduler.db.schema import sandboxes
from aenv_scheduler.db.transaction import Transaction
from aenv_scheduler.dependencies import Dependencies
from aenv_scheduler.entry import Copy

log = structlog.get_logger()

REF = "scheduler/progress"
# A ref's labels take 64 KiB.
_MAX_NODES_BYTES = 60_000
_POLL_SECONDS = 0.1


class Progress(NamedTuple):
    position: int = 0
    # Their ids, with spaces between. None if they are not known, or too many to list.
    nodes: str | None = None
    # Tells other replicas, and this one after a restart, that the position proves nothing yet.
    recovering: bool = False


class Recovery:
    def __init__(self, deps: Dependencies) -> None:
        self._deps = deps
        # What the repository has, once it has answered.
        self._stored: Progress | None = None
        self._recovered = False
        self.under_way = False
        # The ids of the sandboxes that were taken from nodes in this recovery.
        self.adopted: set[str] = set()

    def begin(self) -> None:
        """Also for a node that shows the database to be behind, by less than the repository has noted."""
        if not (self.under_way or self._recovered):
            log.warning(
                "the database is new or was restored: adopting what the nodes and the repository hold"
            )
            self.under_way = True
            self._deps.directory.set_trusted(False)

    async def check(self) -> Progress:
        deps = self._deps
        if self._stored is None:
            # In this order, as another replica may raise both meanwhile.
            stored, position = await self._load(), await deps.database.read(events.last_position)
            if stored.recovering or stored.position > position or (not position and await self._any_paused()):
                self.begin()
            self._stored = stored
            if not self.under_way:
                deps.directory.set_trusted(True)
        return self._stored

    async def tick(self) -> None:
        deps, stored = self._deps, await self.check()
        if self.under_way:
            await self._save(stored._replace(recovering=True))
            await deps.database.write(lambda connection: events.skip_to(connection, stored.position))
            await self._await_nodes(stored)
            await self._read_repository()
            await deps.directory.write(self._deliver_started)
            self.under_way, self._recovered, self.adopted = False, True, set()
            deps.directory.set_trusted(True)
            log.info("the database has caught up")
        nodes = " ".join(sorted(node_id for node_id, node in deps.fleet.nodes.items() if not node.row.lost))
        position = await deps.database.read(events.last_position)
        await self._save(Progress(position, nodes if len(nodes) <= _MAX_NODES_BYTES else None))

    async def _await_nodes(self, stored: Progress) -> None:
        """Waits for a complete report from each node, or until the node would count as lost.

        A node that reports but cannot be called is given up once nothing has been adopted for a while.
        """
        deps, began = self._deps, time.monotonic()
        count, grew = 0, began
        while time.monotonic() < grew + deps.timeouts.node_timeout + deps.timeouts.call:
            if len(self.adopted) > count:
                count, grew = len(self.adopted), time.monotonic()
            known, waited = deps.fleet.nodes, time.monotonic() - began
            all_known = stored.nodes is not None and known.keys() >= set(stored.nodes.split())
            if (all_known or waited > deps.timeouts.node_timeout) and all(
                node.row.lost or node.row.complete_at >= deps.directory.since for node in known.values()
            ):
                return
            await asyncio.sleep(_POLL_SECONDS)

    async def _read_repository(self) -> None:
        deps = self._deps
        stale: dict[str, set[Copy]] = defaultdict(set)
        for copy in await deps.sandbox_refs.stale():
            stale[copy.sandbox_id].add(copy)
        named: set[tuple[str, str]] = set()
        async for paused in deps.sandbox_refs.all_paused():
            await adoption.from_repository(deps, paused, stale.get(paused.sandbox_id, ()))
            named.update((paused.sandbox_id, ref.manifest) for ref in paused.states.values())
        query = select(sandboxes.c.id, sandboxes.c.manifest).where(sandboxes.c.manifest != "")
        durable = await deps.database.read(lambda connection: connection.execute(query).all())
        for sandbox_id in {row.id for row in durable if (row.id, row.manifest) not in named} | stale.keys():
            await adoption.end_if_gone(deps, sandbox_id, stale.get(sandbox_id, ()))

    def _deliver_started(self, transaction: Transaction) -> None:
        """A create that the backup shows as under way, and whose sandbox runs, has most likely returned.

        Its claim tells nothing, since a recent backup shows that as held too.
        """
        started = select(sandboxes.c.id).filter_by(unborn=True, pending=False, bound=True)
        for entry in transaction.lock(transaction.connection.scalars(started).all()).values():
            entry.unborn, entry.claim = False, ""

    async def _any_paused(self) -> bool:
        request = ListRefsRequest(prefix="paused/", limit=1)
        return bool((await self._deps.store.ListRefs(request, timeout=self._deps.timeouts.lookup)).refs)

    async def _load(self) -> Progress:
        try:
            ref = await self._deps.templates.find(REF)
        except Corrupt:
            return Progress(recovering=True)
        if ref is None:
            return Progress()
        return Progress(int(ref.labels["position"]), ref.labels.get("nodes"), "recovering" in ref.labels)

    async def _save(self, progress: Progress) -> None:
        if progress != self._stored:
            labels = {"position": str(progress.position)}
            if progress.nodes is not None:
                labels["nodes"] = progress.nodes
            if progress.recovering:
                labels["recovering"] = "true"
            await self._deps.sandbox_refs.put_labels(REF, labels)
            self._stored = progress
