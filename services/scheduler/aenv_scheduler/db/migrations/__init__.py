"""Alembic's scripts, which each scheduler runs as it starts."""
