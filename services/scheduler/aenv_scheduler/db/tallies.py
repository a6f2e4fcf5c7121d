"""Counts for the overview, by slots of time, so that reading them costs the same however busy the cluster."""

from collections.abc import Mapping

from sqlalchemy import Connection, delete, select

from aenv_scheduler.db.database import upsert
from aenv_scheduler.db.schema import tallies

SLOT_SECONDS = 5
KEPT_SECONDS = 3900
STARTED, ENDED, FAULTED = "started", "ended", "faulted"

# By slot and name.
Tallies = Mapping[tuple[int, str], int]


def slot_of(seconds: float) -> int:
    return int(seconds // SLOT_SECONDS)


def add(connection: Connection, more: Tallies, *, replacing: bool = False) -> None:
    """In order, so that two replicas cannot deadlock."""
    if more:
        insert = upsert(connection, tallies)
        value = insert.excluded.value if replacing else tallies.c.value + insert.excluded.value
        rows = [{"slot": slot, "name": name, "value": count} for (slot, name), count in sorted(more.items())]
        connection.execute(
            insert.on_conflict_do_update(index_elements=["slot", "name"], set_={"value": value}), rows
        )


def since(connection: Connection, slot: int) -> Tallies:
    rows = connection.execute(select(tallies).where(tallies.c.slot >= slot).order_by(tallies.c.slot))
    return {(slot, name): value for slot, name, value in rows}


def forget_old(connection: Connection, now: float) -> None:
    connection.execute(delete(tallies).where(tallies.c.slot < slot_of(now - KEPT_SECONDS)))
