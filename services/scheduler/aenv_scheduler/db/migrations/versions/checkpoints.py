"""Snapshots that only their node has so far."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Index, LargeBinary, Text

revision = "2"
down_revision = "1"


def upgrade() -> None:
    op.create_table(
        "checkpoints",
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
