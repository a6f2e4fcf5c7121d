"""Transactions, each a plain function that runs whole on a thread, so the loop pays one hop for it."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import alembic.command
import alembic.config
import alembic.util
from sqlalchemy import URL, Connection, Engine, Table, create_engine, event, exc, make_url
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.pool import ConnectionPoolEntry

from aenv_core.config import Settings
from aenv_core.errors import InvalidArgument, Unavailable, Unsupported

if TYPE_CHECKING:
    import psycopg

T = TypeVar("T")

_READERS = 4
_POSTGRESQL_WRITERS = 8
_ATTEMPTS = 5
# A deadlock, and an insert that another replica made first. Neither has changed anything.
_RACES = ("40P01", "23505")
_MIGRATION_LOCK = int.from_bytes(b"aenv")


class Database:
    """A writer locks the rows that it reads with FOR UPDATE; SQLite ignores that and locks the whole file."""

    def __init__(self, settings: Settings) -> None:
        self._url = _url(settings)
        self._sqlite = self._url.get_backend_name() == "sqlite"
        self.engine = _sqlite(self._url) if self._sqlite else _postgresql(self._url, settings.deadline_scale)
        self._readers = ThreadPoolExecutor(_READERS)
        self._writers = ThreadPoolExecutor(1 if self._sqlite else _POSTGRESQL_WRITERS)

    async def read(self, work: Callable[[Connection], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._readers, self._run, work, False)

    async def look_up(self, work: Callable[[Connection], T]) -> T:
        """Reads one row by an index. On SQLite that waits for no lock, and is quicker than the hop."""
        return self._run(work, False) if self._sqlite else await self.read(work)

    async def write(self, work: Callable[[Connection], T]) -> T:
        """`work` may be run again after a rollback, so it must change nothing but the database."""
        return await asyncio.get_running_loop().run_in_executor(self._writers, self._run, work, True)

    async def migrate(self) -> None:
        def upgrade(connection: Connection) -> None:
            if not self._sqlite:
                connection.exec_driver_sql("SET LOCAL statement_timeout = 0")
                connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_MIGRATION_LOCK})")
            config = alembic.config.Config(attributes={"connection": connection})
            config.set_main_option("script_location", "aenv_scheduler.db:migrations")
            try:
                alembic.command.upgrade(config, "head")
            except alembic.util.CommandError as error:
                raise Unsupported(
                    f"cannot use the database {self._url}, of a newer release: {error}"
                ) from None

        await self.write(upgrade)

    async def flush(self) -> None:
        """SQLite's commits outlive this process at once, and a power cut once this has run."""
        if self._sqlite:
            await self.read(lambda connection: connection.exec_driver_sql("PRAGMA wal_checkpoint").all())

    async def close(self) -> None:
        for threads in (self._readers, self._writers):
            await asyncio.to_thread(threads.shutdown)
        self.engine.dispose()

    def _run(self, work: Callable[[Connection], T], writing: bool) -> T:
        attempts_left = _ATTEMPTS
        while True:
            attempts_left -= 1
            committing = False
            try:
                with self.engine.connect() as connection:
                    if writing and self._sqlite:
                        connection.exec_driver_sql("BEGIN IMMEDIATE")
                    result = work(connection)
                    committing = writing
                    connection.commit()
                    return result
            except exc.DBAPIError as error:
                # A connection that a restart of the server broke is found out by its first statement.
                harmless = error.connection_invalidated and not committing
                if attempts_left and (harmless or getattr(error.orig, "sqlstate", "") in _RACES):
                    continue
                # SQLAlchemy's own message has the statement's parameters, and so tokens.
                cause = str(error.orig).partition("\n")[0]
                raise Unavailable(f"cannot use the scheduler's database: {cause}") from None


def upsert(connection: Connection, table: Table) -> postgresql.Insert | sqlite.Insert:
    """An insert that takes `on_conflict_do_update`."""
    return sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)


def _url(settings: Settings) -> URL:
    if not settings.scheduler.database:
        return URL.create("sqlite", database=str(settings.home / "scheduler.db"))
    try:
        url = make_url(settings.scheduler.database)
    except (exc.ArgumentError, ValueError):
        url = URL.create("unknown")
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
        return url
    raise InvalidArgument(
        "scheduler.database is wrong: expected postgresql://user@host/name or sqlite:///path"
    )


def _sqlite(url: URL) -> Engine:
    path = Path(str(url.database))
    try:
        # The database holds tokens. SQLite gives its other files the same mode.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not path.exists():
            os.close(os.open(path, os.O_CREAT, 0o600))
    except OSError as error:
        raise Unavailable(f"cannot create the database {path}: {error.strerror}") from None
    engine = create_engine(url, pool_size=_READERS + 2, connect_args={"timeout": 30})

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = NORMAL")

    return engine


def _postgresql(url: URL, scale: float) -> Engine:
    """Sends no start-up options of its own, which PgBouncer and RDS Proxy refuse.

    Behind a pooler each transaction may get another session, so nothing may outlast one: no setting, lock or
    prepared statement.
    """
    # A replica that freezes or is cut off must not keep rows locked against the others, nor wait for ever.
    milliseconds = int(10_000 * scale)
    limits = (
        f"SET {{scope}} idle_in_transaction_session_timeout = {milliseconds};"
        f"SET {{scope}} statement_timeout = {3 * milliseconds}"
    )
    arguments = {
        "connect_timeout": int(5 * scale),
        "tcp_user_timeout": milliseconds,
        "keepalives_idle": int(5 * scale),
    }
    engine = create_engine(url, pool_size=_READERS + _POSTGRESQL_WRITERS, connect_args=arguments)

    @event.listens_for(engine, "connect", insert=True)
    def configure(connection: "psycopg.Connection[tuple[int]]", entry: ConnectionPoolEntry) -> None:
        # A pooler makes up the process id that it gives its client.
        session = connection.execute("SELECT pg_backend_pid()").fetchone()
        entry.info["pooled"] = session != (connection.info.backend_pid,)
        if entry.info["pooled"]:
            connection.prepare_threshold = None
        else:
            connection.execute(limits.format(scope="SESSION"))
        connection.commit()

    @event.listens_for(engine, "begin")
    def limit(connection: Connection) -> None:
        if connection.info["pooled"]:
            connection.exec_driver_sql(limits.format(scope="LOCAL"))

    return engine
