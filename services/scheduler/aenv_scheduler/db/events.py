"""Lifecycle events, by sandbox and as one stream.

Serial ids will not do for the stream: PostgreSQL commits them out of order, so a reader would step over
one that appears later. Taking a lock to number them would make all transactions wait for each other. So
an event is written with no position, and is given one afterwards, by whichever replica comes first.
"""

import heapq
from collections import Counter
from collections.abc import Sequence

from sqlalchemy import Connection, bindparam, insert, select, update

from aenv_core.sandboxes import reason_name
from aenv_core.v1.sandbox_pb2 import Sandbox
from aenv_core.v1.scheduler_pb2 import (
    EVENT_TYPE_CREATED,
    EVENT_TYPE_ENDED,
    Event,
    ListEventsRequest,
    ListEventsResponse,
)
from aenv_scheduler.db import listing, tallies
from aenv_scheduler.db.schema import events, sandboxes, stream

BATCH = 1000
KEPT = 1000
# A page whose sandboxes have much metadata is cut short, to fit in a message.
_MAX_PAGE_BYTES = 16 << 20

_ADD = insert(events)
_UNPLACED = select(events).where(events.c.position == 0).order_by(events.c.id).limit(BATCH)
_PLACE = update(events).where(events.c.id == bindparam("event_id"))


def add(connection: Connection, new: Sequence[Event]) -> None:
    if new:
        rows = [
            {"sandbox_id": one.sandbox_id, "event": one.SerializeToString(), "position": 0}
            | {"type": one.type, "fault": one.platform_fault}
            for one in new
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
    if rows := connection.execute(_UNPLACED).all():
        connection.execute(
            _PLACE, [{"event_id": it.id, "position": at} for at, it in enumerate(rows, last + 1)]
        )
        connection.execute(update(stream).values(position=last + len(rows)))
        _tally(connection, [Event.FromString(row.event) for row in rows])
    return len(rows)


def _tally(connection: Connection, placed: list[Event]) -> None:
    """Here, as each event gets its position once."""
    ended = [event.sandbox_id for event in placed if event.type == EVENT_TYPE_ENDED]
    blamed = select(events.c.sandbox_id).where(events.c.sandbox_id.in_(ended), events.c.fault)
    faulted, counts = set(connection.scalars(blamed) if ended else ()), Counter[tuple[int, str]]()
    for event in placed:
        slot = tallies.slot_of(event.time.seconds)
        if event.type == EVENT_TYPE_CREATED:
            counts[slot, tallies.STARTED] += 1
        elif event.type == EVENT_TYPE_ENDED:
            counts[slot, f"{tallies.ENDED} {reason_name(event.reason)}"] += 1
            counts[slot, tallies.FAULTED] += event.sandbox_id in faulted
    tallies.add(connection, counts)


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


def page(connection: Connection, request: ListEventsRequest) -> ListEventsResponse:
    """The request has its limit, and is `oldest_first` if it has `after`."""
    last = last_position(connection)
    query = select(events.c.position, events.c.event).where(
        events.c.position > request.after,
        events.c.position <= last,
        *listing.having(connection, events.c.sandbox_id, request.metadata),
    )
    if request.sandbox_id:
        query = query.where(events.c.sandbox_id == request.sandbox_id)
    if request.types:
        query = query.where(events.c.type.in_(request.types))
    if request.only_platform_faults:
        query = query.where(events.c.fault)
    order = events.c.position if request.oldest_first else events.c.position.desc()
    rows = connection.execute(query.order_by(order).offset(request.offset).limit(request.limit)).all()
    found = [Event.FromString(row.event) for row in rows]

    owners = select(sandboxes.c.id, sandboxes.c.sandbox).where(
        sandboxes.c.id.in_({it.sandbox_id for it in found})
    )
    records = {row.id: Sandbox.FromString(row.sandbox) for row in connection.execute(owners)}
    response, room = ListEventsResponse(position=last), _MAX_PAGE_BYTES
    for row, event in zip(rows, found, strict=True):
        sandbox = records.get(event.sandbox_id, Sandbox())
        event.position, event.template_id = row.position, sandbox.template_id
        event.metadata.update(sandbox.spec.metadata)
        response.events.append(event)
        if (room := room - event.ByteSize()) < 0:
            break
    if request.oldest_first and (room < 0 or len(rows) == request.limit):
        response.position = response.events[-1].position
    return response
