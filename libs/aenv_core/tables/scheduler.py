"""The table `[scheduler]`."""

from pydantic import Field

from aenv_core.settings_types import Address, HostPort, Table


class SchedulerSettings(Table):
    listen: HostPort = Address("127.0.0.1", 9090)
    # Where the other services find it. None: where it listens.
    address: HostPort | None = None
    # An SQLAlchemy URL. Empty: SQLite in `scheduler.db` under the home.
    database: str = ""
    retention_seconds: int = Field(30 * 86400, ge=1, lt=1 << 32)
    node_timeout_seconds: float = Field(30, gt=0)
