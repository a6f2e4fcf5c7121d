"""`harbor run --env aenv.harbor:Environment`. A task sees what it would in Harbor's Docker environment."""

from aenv.harbor.environment import Environment

__all__ = ["Environment"]
