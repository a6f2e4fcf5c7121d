"""Lifecycle events, by sandbox and as one stream.

Serial ids will not do for the stream: PostgreSQL commits them out of order, so a reader would step over
one that appears later. Taking a lock to number them would make all transactions wait for each other. So
an event is written with no position, and is given one afterwards, by whichever replica comes first.
"""

import heapq
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, insert, select, update

from aenv_core.v1.scheduler_pb2 import EVENT_TYPE_ENDED, Event
from aenv_scheduler.db.schema import events, stream

BATCH = 1000
KEPT = 1000

_ADD = insert(events)
_UNPLACED = select(events.c.id).where(events.c.position == 0).order_by(events.c.id).limit(BATCH)
_PLACE = update(events).where(events.c.id == bindparam("event_id"))


def add(connection: Connection, new: Sequence[Event]) -> None:
    if new:
        rows = [
            {"sandbox_id": one.sandbox_id, "event": one.SerializeToString(), "position": 0} for one in new
        ]
        connection.execute(_ADD, rows)


def of_sandbox(connection: Connection, sandbox_id: str) -> list[Event]:
    """A guest can cause any number of events, so those give way before a platform fault does."""
    query = select(events.c.id, events.c.event).where(events.c.sandbox_id == sandbox_id)
    found = ((number, Event.FromString(data)) for number, data in connection.execute(query))
    kept = heapq.nlargest(
        KEPT, found, key=lambda one: (one[1].platform_fault or one[1].type == EVENT_TYPE_ENDED, one[0])
    )
    return [event for _, event in sorted(kept)]


def unplaced(connection: Connection) -> bool:
    return connection.scalar(_UNPLACED.limit(1)) is not None


def sequence(connection: Connection) -> int:
    """Gives the next positions to a batch of committed events, and says to how many."""
    last = connection.execute(select(stream.c.position).with_for_update()).scalar_one()
    if ids := connection.scalars(_UNPLACED).all():
        connection.execute(
            _PLACE, [{"event_id": one, "position": at} for at, one in enumerate(ids, last + 1)]
        )
        connection.execute(update(stream).values(position=last + len(ids)))
    return len(ids)


def skip_to(connection: Connection, position: int) -> None:
    """Keeps positions that a lost database gave out from being given out again."""
    connection.execute(update(stream).where(stream.c.position < position).values(position=position))


def last_position(connection: Connection) -> int:
    return int(connection.execute(select(stream.c.position)).scalar_one())


def after(connection: Connection, position: int) -> list[Event]:
    query = select(events.c.position, events.c.event).where(events.c.position > position)
    found = []
    for place, data in connection.execute(query.order_by(events.c.position).limit(BATCH)):
        found.append(Event.FromString(data))
        found[-1].position = place
    return found
