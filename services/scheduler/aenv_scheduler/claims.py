"""Claims tell a live operation from an operation whose scheduler has died, with no leader and no lock.

An operation writes a random claim into the rows that it works on. Each replica keeps one row with the
claims that it still holds. A claim that is older than a lease and in no fresh row is abandoned.
"""

import contextlib
import time
from collections.abc import Iterator

from sqlalchemy import Connection, delete, insert, select

from aenv_core.ids import new_id
from aenv_scheduler.db.database import Database
from aenv_scheduler.db.schema import replicas
from aenv_scheduler.timeouts import Timeouts


class Claims:
    def __init__(self, database: Database, timeouts: Timeouts) -> None:
        self._database = database
        self._lease = timeouts.lease
        self._replica = new_id()
        self._held: set[str] = set()

    @contextlib.contextmanager
    def hold(self) -> Iterator[str]:
        self._held.add(claim := new_id())
        try:
            yield claim
        finally:
            self._held.discard(claim)

    def due(self) -> float:
        """When a claim that is written now is first in doubt."""
        return time.time() + self._lease

    def live(self, connection: Connection) -> set[str]:
        fresh = (replicas.c.seen > time.time() - self._lease) & (replicas.c.id != self._replica)
        return self._held.copy().union(
            *map(str.split, connection.scalars(select(replicas.c.claims).where(fresh)))
        )

    async def renew(self) -> None:
        def publish(connection: Connection) -> None:
            outdated = (replicas.c.id == self._replica) | (replicas.c.seen < time.time() - self._lease)
            connection.execute(delete(replicas).where(outdated))
            connection.execute(insert(replicas), {"id": self._replica, "seen": time.time(), "claims": held})

        if held := " ".join(self._held):
            await self._database.write(publish)
