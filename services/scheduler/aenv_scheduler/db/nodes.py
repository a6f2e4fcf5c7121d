"""The rows of nodes, and the notices that wait for them."""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, bindparam, delete, insert, select, update

from aenv_core.v1.nodelet_pb2 import Target
from aenv_scheduler.db.schema import nodes, notices
from aenv_scheduler.entry import Copy
from aenv_scheduler.placement import Usage

_NOTICES_PER_REPLY = 2000
_FORGET_SECONDS = 86400


class NodeRow(NamedTuple):
    id: str
    version: int
    info: bytes
    beats: int
    lost: bool
    complete_at: float
    draining: bool
    usage: Usage


def _parse(row: Row[*tuple[Any, ...]]) -> NodeRow:
    node_id, version, info, beats, lost_at, complete_at, draining, *usage = row
    return NodeRow(node_id, version, info, beats, lost_at is not None, complete_at, draining, Usage(*usage))


_CHANGE = update(nodes).where(nodes.c.id == bindparam("node")).values(version=nodes.c.version + 1)
_CHARGE = _CHANGE.values({name: nodes.c[name] + bindparam(f"more_{name}") for name in Usage._fields})
_CHARGE = _CHARGE.returning(nodes)


def load(connection: Connection) -> list[NodeRow]:
    return [_parse(row) for row in connection.execute(select(nodes))]


def charge(connection: Connection, node_id: str, more: Usage) -> list[NodeRow]:
    values = {f"more_{name}": amount for name, amount in more._asdict().items()}
    return [_parse(row) for row in connection.execute(_CHARGE, {"node": node_id, **values})]


def register(connection: Connection, node_id: str, info: bytes, new_instance: bool) -> NodeRow:
    values: dict[str, object] = {"info": info, "beats": nodes.c.beats + 1, "lost_at": None}
    if new_instance:
        values["complete_at"] = 0
    row = connection.execute(_CHANGE.values(values).returning(nodes), {"node": node_id}).first()
    first = insert(nodes).values(
        id=node_id, version=1, info=info, beats=1, complete_at=0, draining=False, **Usage()._asdict()
    )
    return _parse(row or connection.execute(first.returning(nodes)).one())


def note_complete(connection: Connection, node_id: str, when: float) -> list[NodeRow]:
    change = _CHANGE.values(complete_at=when).returning(nodes)
    return [_parse(row) for row in connection.execute(change, {"node": node_id})]


def set_draining(connection: Connection, node_id: str, draining: bool) -> list[NodeRow]:
    change = _CHANGE.values(draining=draining).returning(nodes)
    return [_parse(row) for row in connection.execute(change, {"node": node_id})]


def beat(connection: Connection, node_ids: Collection[str]) -> None:
    if node_ids:
        # Locked in the order that every transaction keeps to.
        locked = select(nodes.c.id).where(nodes.c.id.in_(node_ids)).order_by(nodes.c.id).with_for_update()
        connection.execute(update(nodes).where(nodes.c.id.in_(locked)).values(beats=nodes.c.beats + 1))


def mark_lost(connection: Connection, silent: NodeRow, now: float) -> list[NodeRow]:
    """Does nothing if a replica has heard from the node since `silent` was read."""
    change = _CHANGE.where(nodes.c.beats == silent.beats, nodes.c.lost_at.is_(None))
    change = change.values(lost_at=now, complete_at=0).returning(nodes)
    return [_parse(row) for row in connection.execute(change, {"node": silent.id})]


def forget_long_lost(connection: Connection, now: float) -> None:
    empty = nodes.c.starting + nodes.c.running + nodes.c.paused == 0
    gone = delete(nodes).where(nodes.c.lost_at < now - _FORGET_SECONDS, empty).returning(nodes.c.id)
    if node_ids := connection.scalars(gone).all():
        connection.execute(delete(notices).where(notices.c.node_id.in_(node_ids)))


def add_notices(connection: Connection, rows: Iterable[tuple[str, str, int]]) -> None:
    if values := [{"node_id": node, "sandbox_id": sandbox, "epoch": epoch} for node, sandbox, epoch in rows]:
        connection.execute(insert(notices), values)


def with_notices(connection: Connection) -> set[str]:
    waiting = select(notices.c.id).where(notices.c.node_id == nodes.c.id).exists()
    return set(connection.scalars(select(nodes.c.id).where(waiting)))


def to_drop(connection: Connection, node_ids: Collection[str], sandbox_ids: Collection[str]) -> set[Copy]:
    """The copies of these sandboxes that these nodes have yet to be told to drop."""
    query = select(notices.c.sandbox_id, notices.c.node_id, notices.c.epoch).where(
        notices.c.node_id.in_(node_ids), notices.c.sandbox_id.in_(sandbox_ids), notices.c.epoch > 0
    )
    return {Copy(*row) for row in connection.execute(query)}


def take_notices(connection: Connection, node_id: str) -> list[Target]:
    some = select(notices.c.id).where(notices.c.node_id == node_id).limit(_NOTICES_PER_REPLY)
    taken = delete(notices).where(notices.c.id.in_(some)).returning(notices.c.sandbox_id, notices.c.epoch)
    return [Target(sandbox_id=sandbox_id, epoch=epoch) for sandbox_id, epoch in connection.execute(taken)]
