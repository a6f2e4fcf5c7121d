"""The private network that a sandbox is in."""

from alembic import op
from sqlalchemy import Column, Text

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.add_column("sandboxes", Column("network", Text))
    op.create_index("sandboxes_by_network", "sandboxes", ["network"])
