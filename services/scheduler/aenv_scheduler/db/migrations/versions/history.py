"""Commands and logs, the overview's figures, and filters on events, ended sandboxes and forks."""

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Integer,
    LargeBinary,
    Text,
    bindparam,
    column,
    select,
    table,
)

from aenv_core.v1.sandbox_pb2 import SANDBOX_STATE_ENDED, Sandbox
from aenv_core.v1.scheduler_pb2 import Event
from aenv_scheduler.db import listing

revision = "3"
down_revision = "2"

_BATCH = 1000


def upgrade() -> None:
    op.create_table(
        "history",
        Column("sandbox_id", Text, primary_key=True),
        Column("kind", Integer, primary_key=True),
        Column("time", BigInteger, primary_key=True),
        Column("revision", BigInteger, nullable=False),
        Column("item", LargeBinary, nullable=False),
    )
    op.create_table(
        "tallies",
        Column("slot", BigInteger, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("value", BigInteger, nullable=False),
    )
    # With defaults, so that a replica of the last release can still add events until it is replaced.
    op.add_column("events", Column("type", Integer, nullable=False, server_default="0"))
    op.add_column("events", Column("fault", Boolean, nullable=False, server_default="0"))
    _describe_events(op.get_bind())
    _add_terms(op.get_bind())


def _describe_events(connection: Connection) -> None:
    events = table("events", column("id"), column("event"), column("type"), column("fault", Boolean))
    query, last = select(events.c.id, events.c.event).order_by(events.c.id).limit(_BATCH), -1
    while rows := connection.execute(query.where(events.c.id > last)).all():
        found = {row.id: Event.FromString(row.event) for row in rows}
        values = [{"key": key, "type": it.type, "fault": it.platform_fault} for key, it in found.items()]
        connection.execute(events.update().where(events.c.id == bindparam("key")), values)
        last = rows[-1].id


def _add_terms(connection: Connection) -> None:
    sandboxes = table("sandboxes", column("id"), column("sandbox"), column("unborn", Boolean))
    terms = table("terms", *map(column, ("sandbox_id", "term", "state", "started")))
    query, last = select(sandboxes).order_by(sandboxes.c.id).limit(_BATCH), ""
    while rows := connection.execute(query.where(sandboxes.c.id > last)).all():
        values = []
        for row in rows:
            sandbox = Sandbox.FromString(row.sandbox)
            state, new = sandbox.status.state, set[bytes]()
            if state == SANDBOX_STATE_ENDED:
                new = listing.terms_of(sandbox)
            elif sandbox.parent_id and not row.unborn:
                new = {listing.parent_term(sandbox.parent_id)}
            place = {"sandbox_id": row.id, "state": state, "started": listing.start_of(sandbox)}
            values += [place | {"term": term} for term in new]
        if values:
            connection.execute(terms.insert(), values)
        last = rows[-1].id
