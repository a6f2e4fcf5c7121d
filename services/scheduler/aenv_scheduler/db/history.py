"""The commands and log entries of sandboxes, as their nodes send them."""

import random
from collections.abc import Iterable, Iterator

from sqlalchemy import ColumnElement, Connection, delete, select

from aenv_core.v1.history_pb2 import Command
from aenv_core.v1.nodelet_pb2 import History
from aenv_core.v1.sandbox_pb2 import LogEntry
from aenv_scheduler.db.database import upsert
from aenv_scheduler.db.schema import history, sandboxes

COMMAND, LOG = 1, 2
# Of each kind, for each sandbox. Counting them takes long, so it is done for one new item in so many.
KEPT = 10_000
TRIM_EVERY = 500
END_OF_TIME = (1 << 63) - 1


def add(connection: Connection, items: Iterable[History.Item]) -> None:
    """Leaves out the items of sandboxes that it does not know, which nothing would ever delete."""
    newest: dict[tuple[str, int, int], History.Item] = {}
    for item in items:
        kind, time = (COMMAND, item.command.started_at) if item.HasField("command") else (LOG, item.log.time)
        newest[item.sandbox_id, kind, time.ToNanoseconds()] = item
    known = set(
        connection.scalars(select(sandboxes.c.id).where(sandboxes.c.id.in_({it[0] for it in newest})))
    )
    rows = []
    for (sandbox_id, kind, nanoseconds), item in sorted(newest.items()):
        if sandbox_id in known:
            content = (item.command if kind == COMMAND else item.log).SerializeToString()
            key = {"sandbox_id": sandbox_id, "kind": kind, "time": nanoseconds}
            rows.append(key | {"revision": item.revision, "item": content})
    if rows:
        insert = upsert(connection, history)
        new = {"revision": insert.excluded.revision, "item": insert.excluded["item"]}
        is_newer = history.c.revision < insert.excluded.revision
        connection.execute(
            insert.on_conflict_do_update(index_elements=list(history.primary_key), set_=new, where=is_newer),
            rows,
        )
    for sandbox_id, kind in {key[:2] for key in newest if not random.randrange(TRIM_EVERY)}:
        edge = select(history.c.time).where(*_of(sandbox_id, kind)).order_by(history.c.time.desc())
        if last := connection.scalar(edge.offset(KEPT).limit(1)):
            connection.execute(delete(history).where(*_of(sandbox_id, kind), history.c.time <= last))


def commands(
    connection: Connection,
    sandbox_id: str,
    after: int,
    before: int,
    limit: int,
    *,
    newest_first: bool = False,
) -> Iterator[Command]:
    """Those that started between the two times."""
    query = select(history.c["item"]).where(
        *_of(sandbox_id, COMMAND), history.c.time > after, history.c.time < before
    )
    order = history.c.time.desc() if newest_first else history.c.time
    return map(Command.FromString, connection.scalars(query.order_by(order).limit(limit)).all())


def commands_across(connection: Connection, sandbox_id: str, time: int) -> Iterator[Command]:
    """Those that started before that time, and may have ended after it."""
    across = history.c.time < time, history.c.revision >= time
    query = select(history.c["item"]).where(*_of(sandbox_id, COMMAND), *across)
    return map(Command.FromString, connection.scalars(query).all())


def log(connection: Connection, sandbox_id: str, since: int, limit: int) -> Iterator[LogEntry]:
    query = select(history.c["item"]).where(*_of(sandbox_id, LOG), history.c.time >= since)
    return map(LogEntry.FromString, connection.scalars(query.order_by(history.c.time).limit(limit)).all())


def _of(sandbox_id: str, kind: int) -> tuple[ColumnElement[bool], ColumnElement[bool]]:
    return history.c.sandbox_id == sandbox_id, history.c.kind == kind
