"""The table `[scheduler]`."""

from pydantic import Field

from aenv_core.settings_types import Address, HostPort, Table


class SchedulerSettings(Table):
    listen: HostPort = Address("127.0.0.1", 9090)
    # Where the other services find it. None: where it listens.
    address: HostPort | None = None
    # A postgresql:// or sqlite:/// URL. Empty: SQLite in `scheduler.db` under the home.
    database: str = Field("", repr=False)
    retention_seconds: int = Field(30 * 86400, ge=1, lt=1 << 32)
    node_timeout_seconds: float = Field(30, gt=0)
    # How long a create or resume waits for room in a full cluster.
    queue_seconds: float = Field(10, ge=0, le=3600)
    # How long a template's build may take.
    build_seconds: int = Field(4 * 3600, ge=1, le=86400)
