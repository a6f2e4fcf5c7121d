"""Loading and saving entries. A change's side effects are written with it, here and nowhere else.

A transaction locks a private network first, then sandboxes and then nodes, each in the order of their ids.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, delete, func, insert, select, update

from aenv_core import networks
from aenv_core.v1.sandbox_pb2 import Sandbox
from aenv_core.v1.scheduler_pb2 import EVENT_TYPE_INTERRUPTED, EVENT_TYPE_PEER_FAULT, Event
from aenv_scheduler.db import events, listing, nodes, schema
from aenv_scheduler.db.schema import prunings, sandboxes
from aenv_scheduler.entry import ENDED, Entry, Pruning
from aenv_scheduler.placement import Usage

_ID = re.compile(r"[a-z0-9]{1,64}")
_ONE = select(sandboxes).where(sandboxes.c.id == bindparam("key"))
_LOCK_ONE = _ONE.with_for_update()
_LOCK = (
    select(sandboxes).where(sandboxes.c.id.in_(bindparam("keys"))).order_by(sandboxes.c.id).with_for_update()
)
_INSERT = insert(sandboxes)
_UPDATE = update(sandboxes).where(sandboxes.c.id == bindparam("key"))


def find(connection: Connection, sandbox_id: str) -> Entry | None:
    row = connection.execute(_ONE, {"key": sandbox_id}).first() if _ID.fullmatch(sandbox_id) else None
    return _entry(row) if row else None


def find_many(connection: Connection, sandbox_ids: Iterable[str]) -> dict[str, Entry]:
    query = select(sandboxes).where(sandboxes.c.id.in_(set(filter(_ID.fullmatch, sandbox_ids))))
    return {row.id: _entry(row) for row in connection.execute(query)}


def members(connection: Connection, network: str) -> list[Entry]:
    """Those that have not ended, with those that are starting."""
    query = select(sandboxes).where(sandboxes.c.network == network).order_by(sandboxes.c.id)
    return [_entry(row) for row in connection.execute(query)] if networks.is_name(network) else []


class _Before(NamedTuple):
    columns: dict[str, object] | None = None
    node_id: str = ""
    usage: Usage = Usage()
    place: listing.Place | None = None
    metadata: dict[str, str] | None = None


class Transaction:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        # Known after `save`.
        self.changed: list[str] = []
        self.prunes = False
        self.node_rows: list[nodes.NodeRow] = []
        self._entries: list[tuple[Entry, _Before]] = []
        self._removed: set[str] = set()

    def lock(self, sandbox_ids: Iterable[str]) -> dict[str, Entry]:
        """Locks the entries that exist. The caller's changes to them are saved."""
        keys = [key for key in sandbox_ids if _ID.fullmatch(key)]
        query, values = (_LOCK_ONE, {"key": keys[0]}) if len(keys) == 1 else (_LOCK, {"keys": keys})
        entries = [_entry(row) for row in self.connection.execute(query, values)]
        for entry in entries:
            metadata = dict(entry.sandbox.spec.metadata)
            before = _Before(_columns(entry), entry.node_id, entry.usage, listing.place(entry), metadata)
            self._entries.append((entry, before))
        return {entry.id: entry for entry in entries}

    def lock_network(self, network: str) -> list[Entry]:
        """Its members, to read. Until the end no other transaction adds one, or gives one a node."""
        if self.connection.dialect.name != "sqlite":
            self.connection.execute(select(func.pg_advisory_xact_lock(func.hashtextextended(network, 0))))
        return members(self.connection, network)

    def add(self, entry: Entry) -> None:
        self._entries.append((entry, _Before()))

    def remove(self, entry: Entry) -> None:
        """Forgets a locked entry that neither runs nor is paused, with its events and history."""
        self._removed.add(entry.id)

    def save(self) -> None:
        connection = self.connection
        charges: dict[str, Usage] = {}
        for entry, before in self._entries:
            if entry.pruning or entry.void_copies:
                pruning = entry.pruning or Pruning(below=0)
                connection.execute(insert(prunings), {"sandbox_id": entry.id, **pruning._asdict()})
                self.prunes = True
            columns = _columns(entry)
            if entry.id in self._removed:
                connection.execute(delete(sandboxes).where(sandboxes.c.id == entry.id))
                for table in (schema.events, schema.history, schema.terms):
                    connection.execute(delete(table).where(table.c.sandbox_id == entry.id))
            elif columns == before.columns:
                continue
            else:
                statement, key = (_UPDATE, "key") if before.columns else (_INSERT, "id")
                connection.execute(statement, {key: entry.id, **columns})
                place = before.place
                if place and before.metadata != dict(entry.sandbox.spec.metadata):
                    listing.move(connection, entry.sandbox, place, place := None)
                listing.move(connection, entry.sandbox, place, listing.place(entry))
                charges[entry.node_id] = charges.get(entry.node_id, Usage()).plus(entry.usage)
            charges[before.node_id] = charges.get(before.node_id, Usage()).plus(before.usage, -1)
            self.changed.append(entry.id)

        entries = [entry for entry, _ in self._entries]
        events.add(connection, [event for entry in entries for event in entry.events])
        events.add(connection, [event for entry in entries for event in _peer_faults(connection, entry)])
        nodes.add_notices(connection, ((to, one.id, epoch) for one in entries for to, epoch in one.notices))
        for node_id, more in sorted(charges.items()):
            if node_id and any(more):
                self.node_rows += nodes.charge(connection, node_id, more)


def _peer_faults(connection: Connection, entry: Entry) -> Iterator[Event]:
    """What breaks one member changes what the others see. A request that was cut off concerns only one."""
    faults = (it for it in entry.events if it.platform_fault and it.type != EVENT_TYPE_INTERRUPTED)
    if entry.membership.interfaces and not entry.unborn and (fault := next(faults, None)):
        detail = f"the platform broke sandbox {entry.id} of its private network: {fault.detail}"
        for peer in members(connection, entry.network):
            if peer.id != entry.id and peer.membership.interfaces:
                about = Event(sandbox_id=peer.id, node_id=peer.node_id, epoch=peer.epoch, time=fault.time)
                about.type, about.platform_fault, about.detail = EVENT_TYPE_PEER_FAULT, True, detail
                yield about


def _entry(row: Row[*tuple[Any, ...]]) -> Entry:
    _, data, epoch, unborn, pending, claim, claim_due, holder, *seen, manifest, paused_epoch = row[:12]
    sandbox = Sandbox.FromString(data)
    entry = Entry(
        sandbox, epoch, unborn, pending, claim, claim_due, holder, (seen[0], seen[1]), manifest, paused_epoch
    )
    entry.mover, entry.move_due = row.mover, row.move_due or 0
    return entry


def _columns(entry: Entry) -> dict[str, object]:
    return {
        "sandbox": entry.sandbox.SerializeToString(deterministic=True),
        "epoch": entry.epoch,
        "unborn": entry.unborn,
        "pending": entry.pending,
        "claim": entry.claim,
        "claim_due": entry.claim_due,
        "holder": entry.holder,
        "seen_epoch": entry.seen[0],
        "seen_revision": entry.seen[1],
        "manifest": entry.manifest,
        "paused_epoch": entry.paused_epoch,
        "mover": entry.mover,
        "move_due": entry.move_due if entry.mover else None,
        "node_id": None if entry.state == ENDED else entry.node_id,
        "bound": entry.bound,
        "due": entry.due,
        "network": entry.network if entry.network and entry.state != ENDED else None,
    }
