"""Which sandbox is where: reading entries, changing them, and waiting for them to change."""

import asyncio
import time
from collections.abc import Callable
from typing import TypeVar
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from aenv_core.errors import NotFound, TimedOut, Unavailable
from aenv_core.tasks import set_or_timeout
from aenv_core.v1.sandbox_pb2 import Sandbox
from aenv_scheduler.db.database import Database
from aenv_scheduler.db.transaction import Transaction, find, members
from aenv_scheduler.entry import STARTING, Entry, existing
from aenv_scheduler.fleet import Fleet
from aenv_scheduler.timeouts import Timeouts

T = TypeVar("T")

_FIRST_POLL_SECONDS = 0.01
_LAST_POLL_SECONDS = 0.25


class Directory:
    def __init__(self, database: Database, fleet: Fleet, timeouts: Timeouts) -> None:
        self._database = database
        self._fleet = fleet
        self._changes: WeakValueDictionary[str, asyncio.Event] = WeakValueDictionary()
        self._timeouts = timeouts
        # Whether the database is known to have lost nothing, and since when that has been as it is.
        self.trusted = False
        self.since = time.time()
        # Set when there are refs to delete.
        self.prunable = asyncio.Event()

    def set_trusted(self, trusted: bool) -> None:
        self.trusted, self.since = trusted, time.time()

    async def until_trusted(self, sandbox_id: str = "") -> None:
        """Given a sandbox, returns as soon as that is known."""
        deadline = time.monotonic() + self._timeouts.verdict
        while not self.trusted and not _is_born(await self.find(sandbox_id)):
            if time.monotonic() > deadline:
                raise Unavailable(
                    "the scheduler is still checking its database against the nodes and the repository"
                )
            await asyncio.sleep(_LAST_POLL_SECONDS)

    async def find(self, sandbox_id: str) -> Entry | None:
        return await self._database.look_up(lambda connection: find(connection, sandbox_id))

    async def members(self, network: str) -> list[Entry]:
        """With those that are starting. None, and at no cost, for a sandbox that is in no network."""
        if not network:
            return []
        await self.until_trusted()
        return await self._database.look_up(lambda connection: members(connection, network))

    async def peek(self, sandbox_id: str) -> Entry:
        """A running or paused sandbox's entry."""
        await self.until_trusted(sandbox_id)
        return existing(await self.find(sandbox_id), sandbox_id)

    async def remembered(self, sandbox_id: str) -> Entry:
        """As `peek`, but also the entry of a sandbox that has ended."""
        await self.until_trusted()
        entry = await self.find(sandbox_id)
        if entry is None or entry.state == STARTING:
            raise NotFound(f"the sandbox {sandbox_id[:64]} was not found, or ended over a day ago")
        return entry

    async def get(self, sandbox_id: str) -> Entry:
        """As `peek`, but waits while a drain is moving the sandbox."""
        if entry := await self.wait(sandbox_id, lambda now: not now.mover, self._timeouts.transfer):
            return entry
        raise TimedOut(f"sandbox {sandbox_id} is still being moved to another node")

    async def write(self, work: Callable[[Transaction], T]) -> T:
        def run(connection: Connection) -> tuple[T, Transaction]:
            transaction = Transaction(connection)
            result = work(transaction)
            transaction.save()
            return result, transaction

        result, transaction = await self._database.write(run)
        self._fleet.update(transaction.node_rows)
        if transaction.prunes:
            self.prunable.set()
        for sandbox_id in transaction.changed:
            if change := self._changes.pop(sandbox_id, None):
                change.set()
        return result

    async def change(self, sandbox_id: str, work: Callable[[Entry], object]) -> Entry:
        """Applies `work` to an entry, which may have ended, and returns the entry as it was saved."""

        def run(transaction: Transaction) -> Entry:
            entry = transaction.lock([sandbox_id]).get(sandbox_id) or existing(None, sandbox_id)
            work(entry)
            return entry

        return await self.write(run)

    async def wait(self, sandbox_id: str, done: Callable[[Entry], bool], seconds: float) -> Entry | None:
        """The entry once `done` holds, or None after that long. NotFound as soon as the sandbox ends.

        A change by this replica wakes the waiter, and one by another is found by polling.
        """
        deadline = time.monotonic() + seconds
        pause = _FIRST_POLL_SECONDS
        while True:
            change = self._changes.setdefault(sandbox_id, asyncio.Event())
            if done(entry := await self.peek(sandbox_id)):
                return entry
            if time.monotonic() >= deadline:
                return None
            await set_or_timeout(change, pause)
            pause = min(2 * pause, _LAST_POLL_SECONDS)

    async def addressed(self, sandbox: Sandbox) -> Sandbox:
        """Fills in its node's addresses, which are not stored, as they change when a nodelet restarts."""
        if sandbox.node_id:
            node = await self._fleet.find(sandbox.node_id)
            sandbox.traffic_address = node.info.traffic_address if node else ""
            sandbox.node_address = node.info.address if node else ""
        return sandbox


def _is_born(entry: Entry | None) -> bool:
    return entry is not None and entry.state != STARTING
