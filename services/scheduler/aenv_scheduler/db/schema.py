"""The tables. A change here needs a script in migrations/versions/."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()
# SQLite counts up only in a column of exactly the type INTEGER, which has 64 bits there.
_Serial = BigInteger().with_variant(Integer, "sqlite")

# One `entry.Entry` a row.
sandboxes = Table(
    "sandboxes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("sandbox", LargeBinary, nullable=False),
    Column("epoch", BigInteger, nullable=False),
    Column("unborn", Boolean, nullable=False),
    Column("pending", Boolean, nullable=False),
    Column("claim", Text, nullable=False),
    Column("claim_due", Double, nullable=False),
    Column("holder", Text, nullable=False),
    Column("seen_epoch", BigInteger, nullable=False),
    Column("seen_revision", BigInteger, nullable=False),
    Column("manifest", Text, nullable=False),
    Column("paused_epoch", BigInteger, nullable=False),
    Column("mover", Text, nullable=False),
    Column("move_due", Double),
    # Derived from the rest, to find rows by.
    Column("node_id", Text),
    Column("bound", Boolean, nullable=False),
    Column("due", Double),
    Column("network", Text),
    Index("sandboxes_by_node", "node_id", "bound"),
    Index("sandboxes_by_network", "network"),
    Index("sandboxes_by_due", "due"),
    Index("sandboxes_by_move_due", "move_due"),
)

# A row for each thing that a sandbox can be listed by, in the order of listing.
terms = Table(
    "terms",
    metadata,
    Column("sandbox_id", Text, primary_key=True),
    Column("term", LargeBinary, primary_key=True),
    Column("state", Integer, nullable=False),
    Column("started", BigInteger, nullable=False),
    Index("terms_in_order", "term", "state", "started", "sandbox_id"),
    sqlite_with_rowid=False,
)

nodes = Table(
    "nodes",
    metadata,
    Column("id", Text, primary_key=True),
    # Rises with every change but a heartbeat.
    Column("version", BigInteger, nullable=False),
    Column("info", LargeBinary, nullable=False),
    # Rises while the node reports to any replica.
    Column("beats", BigInteger, nullable=False),
    Column("lost_at", Double),
    # When its present instance's last complete report was settled, or 0.
    Column("complete_at", Double, nullable=False),
    Column("draining", Boolean, nullable=False),
    # Sums over its sandboxes, changed in the same transaction as they are.
    Column("cpu_count", BigInteger, nullable=False),
    Column("memory_mib", BigInteger, nullable=False),
    Column("starting", BigInteger, nullable=False),
    Column("running", BigInteger, nullable=False),
    Column("paused", BigInteger, nullable=False),
)

# For a node's next report: a copy of a sandbox to drop, or with epoch 0 a wish for a complete report.
notices = Table(
    "notices",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("node_id", Text, nullable=False),
    Column("sandbox_id", Text, nullable=False),
    Column("epoch", BigInteger, nullable=False),
    Index("notices_by_node", "node_id"),
)

# Refs under paused/<sandbox id>/ to delete: those below an epoch that name another manifest than `keep`.
# A row also has the sandbox's notices to silent nodes written to the repository.
prunings = Table(
    "prunings",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("sandbox_id", Text, nullable=False),
    Column("below", BigInteger, nullable=False),
    Column("keep", Text, nullable=False),
    sqlite_autoincrement=True,
)

events = Table(
    "events",
    metadata,
    Column("id", _Serial, primary_key=True),
    Column("sandbox_id", Text, nullable=False),
    Column("event", LargeBinary, nullable=False),
    # 0 until `events.sequence` has given it its place in the stream.
    Column("position", BigInteger, nullable=False),
    # As in `event`, to filter by.
    Column("type", Integer, nullable=False, server_default="0"),
    Column("fault", Boolean, nullable=False, server_default="0"),
    Index("events_by_sandbox", "sandbox_id", "id"),
    Index("events_by_position", "position", "id"),
)

# One row: the last position that was given out.
stream = Table("stream", metadata, Column("position", BigInteger, nullable=False))

# A sandbox's commands and log entries, which go when its events do. Times are in nanoseconds.
history = Table(
    "history",
    metadata,
    Column("sandbox_id", Text, primary_key=True),
    Column("kind", Integer, primary_key=True),
    Column("time", BigInteger, primary_key=True),
    # When the node last wrote the item.
    Column("revision", BigInteger, nullable=False),
    Column("item", LargeBinary, nullable=False),
)

# The overview's figures, for each five seconds of the last hour.
tallies = Table(
    "tallies",
    metadata,
    Column("slot", BigInteger, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", BigInteger, nullable=False),
)

# Requests that came with an idempotency key, and their replies.
idempotency_keys = Table(
    "receipts",
    metadata,
    Column("key", Text, primary_key=True),
    Column("fingerprint", LargeBinary, nullable=False),
    Column("subject", Text, nullable=False),
    Column("claim", Text, nullable=False),
    Column("changed", Double, nullable=False),
    Column("reply", LargeBinary),
    Index("receipts_by_age", "changed"),
)

# One `checkpoints.Checkpoint` a row.
checkpoints = Table(
    "checkpoints",
    metadata,
    Column("id", Text, primary_key=True),
    Column("node_id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("ref", LargeBinary, nullable=False),
    Column("runtime", LargeBinary, nullable=False),
    Column("void", Boolean, nullable=False),
    Column("lost", Boolean, nullable=False),
    Column("due", Double, nullable=False),
    Index("checkpoints_by_name", "name"),
    Index("checkpoints_by_due", "due"),
)

# Each scheduler's list of the claims that it is still working under.
replicas = Table(
    "replicas",
    metadata,
    Column("id", Text, primary_key=True),
    Column("seen", Double, nullable=False),
    Column("claims", Text, nullable=False),
)

# A `Build` as it was created, and once it is started, the run that makes it.
builds = Table(
    "builds",
    metadata,
    Column("id", Text, primary_key=True),
    Column("template", Text, nullable=False),
    Column("created", BigInteger, nullable=False),
    Column("build", LargeBinary, nullable=False),
    Column("run_id", Text),
    Column("fingerprint", LargeBinary),
    Index("builds_by_template", "template", "created"),
    Index("builds_by_age", "created"),
    Index("builds_by_run", "run_id"),
)

build_runs = Table(
    "build_runs",
    metadata,
    Column("id", Text, primary_key=True),
    # The hash of the run's order, for as long as other builds may join the run.
    Column("fingerprint", LargeBinary),
    # The run's `BuildOrder`, until the run has ended.
    Column("work", LargeBinary, nullable=False),
    # The fields of `Build` that its builds share.
    Column("progress", LargeBinary, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("claim", Text, nullable=False),
    # When its claim is first in doubt. Null once it has ended.
    Column("due", Double),
    Index("build_runs_by_fingerprint", "fingerprint", unique=True),
    Index("build_runs_by_due", "due"),
)

build_logs = Table(
    "build_logs",
    metadata,
    Column("run_id", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("level", Text, nullable=False),
    Column("entry", LargeBinary, nullable=False),
)
