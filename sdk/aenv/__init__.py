"""Clients of a cluster for Python programs. They use only the gateway's public API, with the user's key."""

from aenv_core.errors import AenvError


class PlatformFault(AenvError):
    """The platform broke a rollout, so its result says nothing of the policy: run it again."""
