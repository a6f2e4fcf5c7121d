"""The first tables."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    serial = BigInteger().with_variant(Integer, "sqlite")
    op.create_table(
        "sandboxes",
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
        Column("node_id", Text),
        Column("bound", Boolean, nullable=False),
        Column("due", Double),
        Index("sandboxes_by_node", "node_id", "bound"),
        Index("sandboxes_by_due", "due"),
        Index("sandboxes_by_move_due", "move_due"),
    )
    op.create_table(
        "terms",
        Column("sandbox_id", Text, primary_key=True),
        Column("term", LargeBinary, primary_key=True),
        Column("state", Integer, nullable=False),
        Column("started", BigInteger, nullable=False),
        Index("terms_in_order", "term", "state", "started", "sandbox_id"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "nodes",
        Column("id", Text, primary_key=True),
        Column("version", BigInteger, nullable=False),
        Column("info", LargeBinary, nullable=False),
        Column("beats", BigInteger, nullable=False),
        Column("lost_at", Double),
        Column("complete_at", Double, nullable=False),
        Column("draining", Boolean, nullable=False),
        Column("cpu_count", BigInteger, nullable=False),
        Column("memory_mib", BigInteger, nullable=False),
        Column("starting", BigInteger, nullable=False),
        Column("running", BigInteger, nullable=False),
        Column("paused", BigInteger, nullable=False),
    )
    op.create_table(
        "notices",
        Column("id", serial, primary_key=True),
        Column("node_id", Text, nullable=False),
        Column("sandbox_id", Text, nullable=False),
        Column("epoch", BigInteger, nullable=False),
        Index("notices_by_node", "node_id"),
    )
    op.create_table(
        "prunings",
        Column("id", serial, primary_key=True),
        Column("sandbox_id", Text, nullable=False),
        Column("below", BigInteger, nullable=False),
        Column("keep", Text, nullable=False),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "events",
        Column("id", serial, primary_key=True),
        Column("sandbox_id", Text, nullable=False),
        Column("event", LargeBinary, nullable=False),
        Column("position", BigInteger, nullable=False),
        Index("events_by_sandbox", "sandbox_id", "id"),
        Index("events_by_position", "position", "id"),
    )
    stream = op.create_table("stream", Column("position", BigInteger, nullable=False))
    op.create_table(
        "receipts",
        Column("key", Text, primary_key=True),
        Column("fingerprint", LargeBinary, nullable=False),
        Column("subject", Text, nullable=False),
        Column("claim", Text, nullable=False),
        Column("changed", Double, nullable=False),
        Column("reply", LargeBinary),
        Index("receipts_by_age", "changed"),
    )
    op.create_table(
        "replicas",
        Column("id", Text, primary_key=True),
        Column("seen", Double, nullable=False),
        Column("claims", Text, nullable=False),
    )
    op.create_table(
        "builds",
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
    op.create_table(
        "build_runs",
        Column("id", Text, primary_key=True),
        Column("fingerprint", LargeBinary),
        Column("work", LargeBinary, nullable=False),
        Column("progress", LargeBinary, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("claim", Text, nullable=False),
        Column("due", Double),
        Index("build_runs_by_fingerprint", "fingerprint", unique=True),
        Index("build_runs_by_due", "due"),
    )
    op.create_table(
        "build_logs",
        Column("run_id", Text, primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("level", Text, nullable=False),
        Column("entry", LargeBinary, nullable=False),
    )
    op.bulk_insert(stream, [{"position": 0}])
